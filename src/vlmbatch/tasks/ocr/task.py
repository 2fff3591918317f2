"""Plain text needs no vision-language model. Markdown comes from a document model, and is held against it."""

import logging
from typing import Any

import pyarrow as pa

from vlmbatch import ocr
from vlmbatch.engine.requests import Branch, Generate
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.ocr.networks import NAME
from vlmbatch.options.run import Purpose
from vlmbatch.options.tasks import OcrOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.tasks.base import Note, Sample, Task, Work, result_of
from vlmbatch.tasks.ocr import fidelity, markdown

_Decoded = Picture | Clip | Sound
_Sample = Sample[_Decoded, None]
_NUMBERS = ("x1", "y1", "x2", "y2", "score", "time")
_LINES = pa.list_(pa.struct([("text", pa.string()), *((name, pa.float64()) for name in _NUMBERS)]))
_TEMPERATURES = {"markdown": 0.0, "markdown-retry": 0.4}  # by method; chance may lead past a loop


class Ocr(OcrOptions, Task[Prompter, _Decoded, None]):
    name = "ocr"
    takes_pages = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_without("markdown", "max_tokens")

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self.markdown else {"max_tokens": None})

    @property
    def uses_model(self) -> bool:
        return self.markdown

    @property
    def needs_all_detail(self) -> bool:
        return True

    def default_model(self, on_gpu: bool) -> Purpose:
        return "document"

    def kind(self, is_named: bool) -> Kind:
        return KINDS["text"]

    def columns(self, model: Prompter | None) -> list[pa.Field]:
        text, number = pa.string(), pa.int64()
        own = {"text": text, "lines": _LINES, "width": number, "height": number, "method": text}
        written = {"fallback": text, "prompt_tokens": number, "output_tokens": number}
        return list(pa.schema(own | (written if self.markdown else {})))

    def notes(self, prepared: None) -> list[Note]:
        return [] if self.markdown else [(logging.INFO, f"Model: {NAME}.")]

    def min_size(self, model: Prompter, width: int, height: int) -> Size:
        return max(ocr.min_size(width, height), min(model.min_size(width, height), (width, height)))

    def preprocess(self, model: Prompter, media: _Decoded) -> _Decoded:
        """The page is read first, which tells whether it has text and which way up it is."""
        return media

    def work(self, sample: _Sample, model: Prompter) -> Work[None]:
        if len(sample.sources) != 1:
            raise RowError(
                "unsupported", f"Text is read in one image or video, and the row has {len(sample.sources)}."
            )
        reading = ocr.read(sample.sources[0])
        lines = [line | {"time": line.get("time")} for line in reading.lines]
        sample.record.update(width=reading.width, height=reading.height, method=reading.method)
        sample.record.update(text=reading.text, lines=lines)
        if self.markdown:
            sample.record.update(fallback=None, prompt_tokens=0, output_tokens=0)
            if lines and (page := _upright(sample.media.pop(), reading, model)):
                yield from self._write_markdown(sample, model, page, reading)
            elif lines:
                sample.record["fallback"] = "video"

    def _write_markdown(
        self, sample: _Sample, model: Prompter, page: PreparedMedia, reading: ocr.Reading
    ) -> Work[None]:
        """Leaves the plain text, and says why in `fallback`, unless the model writes the page faithfully."""
        style = model.document_style
        prompt, has_tags = model.prompt([page, style.prompt]), style.form == "doctags"
        # No page needs so many, so this ends a loop that varies too much to be noticed.
        limit = self.max_tokens or 500 + len(reading.text.encode()) + 30 * len(reading.lines)
        for method, temperature in _TEMPERATURES.items():
            goal = Generate(limit, temperature, keep_special=has_tags, known_text=reading.text)
            goal = model.fitted(prompt, goal)
            answer = yield from self.run(sample, [page], result_of(Branch(prompt, goal)))
            sample.record["prompt_tokens"] = sample.prompt_tokens
            sample.record["output_tokens"] += answer.output_tokens
            if answer.finish_reason == "stop":
                text = (markdown.from_doctags if has_tags else markdown.from_markdown)(answer.text)
                mended = fidelity.faithful(text, reading)
                found = {"text": mended, "method": method, "fallback": None}
                return sample.record.update(found if mended else {"fallback": "mismatch"})
            sample.record["fallback"] = answer.finish_reason
            if answer.finish_reason == "length" and goal.max_tokens < len(reading.text) / 4:
                return  # the page cannot fit


def _upright(media: _Decoded, reading: ocr.Reading, model: Prompter) -> PreparedMedia | None:
    if not isinstance(media, Picture):
        return None
    if reading.quarters:
        size = (media.height, media.width) if reading.quarters % 2 else (media.width, media.height)
        media = Picture.of(media.image.rotate(90 * reading.quarters, expand=True), size)
    return model.preprocess(media)
