"""The task: it picks the phrases and the method, and fills a row's columns."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, cast

import pyarrow as pa

from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.encoders import Detector
from vlmbatch.models.grounding import Convention, convention_of
from vlmbatch.models.prompter import PreparedMedia, Preprocessor, Prompter
from vlmbatch.options.run import Purpose
from vlmbatch.options.tasks import LocalizeOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.results.schema import BOXES
from vlmbatch.rows import Record, Row, column_key
from vlmbatch.tasks.base import GeneratingTask, Sample, Work
from vlmbatch.tasks.localize import relevance
from vlmbatch.tasks.localize.detections import Detection, Detections
from vlmbatch.tasks.localize.detector import DetectorBoxes
from vlmbatch.tasks.localize.drawing import Canvas, DrawingFolder
from vlmbatch.tasks.localize.native import NativeBoxes
from vlmbatch.tasks.localize.relevance import Relevance, RelevanceInput
from vlmbatch.tasks.templates import cell_items, cell_text, message, named_cells

BoxModel = Prompter | Detector
BoxFinder = DetectorBoxes | Relevance | None  # None where the model only writes its own boxes
_QUERY_COLUMNS = ("query", "queries")
_FOR_WRITING = ("max_tokens", "temperature", "top_p", "system", "stop", "repetition_penalty", "logprobs")
_CORNERS = ("x1", "y1", "x2", "y2")


@dataclass(frozen=True, slots=True)
class _PreparedFrame:
    """An image, or one frame of a video, in the forms that the run needs."""

    size: Size
    time: float | None
    media: PreparedMedia | None  # for a detector, or the native method
    view: RelevanceInput | None
    canvas: Canvas | None


class Localize(LocalizeOptions, GeneratingTask[BoxModel, list[_PreparedFrame], BoxFinder]):
    name = "localize"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(phrase.strip() for phrase in self.queries):
            raise UsageError("A phrase to look for must be text, and cannot be empty.")
        if self.method in ("detector", "relevance"):
            self.refuse_unused(
                *_FOR_WRITING,
                "box_format",
                why=f"with {option_name('method', self.method)}, which writes no text",
            )
        self._drawings = DrawingFolder(self.draw) if self.draw else None
        self._heatmaps = DrawingFolder(self.heatmaps) if self.heatmaps else None
        self.folders_written = tuple(folder for folder in (self.draw, self.heatmaps) if folder)

    def settings(self) -> dict[str, Any]:
        # Finished rows are not drawn again, so a run that adds pictures is another run.
        pictures = {"draw": self.draw is not None, "heatmaps": self.heatmaps is not None}
        return super().settings() | {"queries": _distinct(self.queries), **pictures}

    @property
    def why_local(self) -> str | None:
        if self.method in ("detector", "relevance"):
            return option_name("method", self.method)
        return option_name("heatmaps") if self.heatmaps else super().why_local

    @property
    def capabilities(self) -> tuple[type[Preprocessor], ...]:
        if self.method == "detector":
            return (Detector,)
        return (Prompter, Detector) if self.method == "auto" and not self.given("box_format") else (Prompter,)

    def default_model(self, on_gpu: bool) -> Purpose:
        if self.method == "detector":
            return "detector"
        has_own_boxes = on_gpu and self.min_score is None  # which have no scores
        return "generative" if has_own_boxes or Detector not in self.capabilities else "detector"

    def sees_one_tile(self, model: BoxModel) -> bool:
        return self._convention(model) is None

    @property
    def template(self) -> str:
        return "\n".join(self.queries)

    def kind(self, is_named: bool) -> Kind:
        return KINDS["boxes"]

    def used_cells(self, row: Row) -> dict[str, Any]:
        return {"query": own} if (own := self._row_phrases(row)) else super().used_cells(row)

    def check_columns(self, names: Collection[str]) -> None:
        super().check_columns(names)
        if not self.queries and not any(column_key(name) in _QUERY_COLUMNS for name in names):
            raise UsageError("Say what to look for: give -q PHRASE, or a manifest with a `query` column.")

    def columns(self, model: BoxModel | None) -> list[pa.Field]:
        columns = pa.schema({"boxes": BOXES, "width": pa.int64(), "height": pa.int64()})
        if model and self._convention(model):
            return [*columns, pa.field("raw", pa.string()), *self.generation_columns()]
        if model:
            why = f"here, as {model.model_type} does not write its boxes as text"
            self.refuse_unused(*_FOR_WRITING, why=why)
        return list(columns)

    def prepare(self, model: BoxModel) -> Work[BoxFinder]:
        if isinstance(model, Detector):
            finder = DetectorBoxes(model, self.min_score, makes_maps=self._heatmaps is not None)
            try:
                yield from finder.vectors([phrase for phrase in _distinct(self.queries) if "{" not in phrase])
            except RowError as error:
                raise UsageError(error.message) if error.kind == "too_large" else error from None
            return finder
        if not self._makes_maps(model):
            return None
        mapper = Relevance(model, maps_absent=self._heatmaps is not None)
        yield from mapper.prepare()
        return mapper

    def min_size(self, model: BoxModel, width: int, height: int) -> Size:
        if self._drawings or self._heatmaps:
            return width, height
        if isinstance(model, Detector) or self._convention(model):
            return model.min_size(width, height)
        return relevance.min_size(model, width, height)

    def preprocess(self, model: BoxModel, media: Picture | Clip | Sound) -> list[_PreparedFrame]:
        if isinstance(media, Sound):
            raise RowError("unsupported", "Boxes are found in an image or a video, and the row has audio.")
        if isinstance(media, Picture):
            return [self._frame(model, media, None)]
        return [self._frame(model, *timed) for timed in zip(media.frames, media.times, strict=True)]

    def work(self, sample: Sample[list[_PreparedFrame], BoxFinder], model: BoxModel) -> Work[None]:
        if len(sample.media) != 1:
            raise RowError(
                "unsupported", f"Boxes are found in one image or video, and the row has {len(sample.media)}."
            )
        phrases, frames, record = self._phrases(sample.row), sample.media.pop(), sample.record
        record["width"], record["height"] = frames[0].size
        finder, convention, boxes = sample.prepared, self._convention(model), []
        native = NativeBoxes(self, sample, cast(Prompter, model), convention) if convention else None
        while frames:
            frame, found = frames.pop(0), Detections()  # its pixels and features go when it is done
            if frame.media and isinstance(finder, DetectorBoxes):
                detecting = finder.find(frame.media, frame.size, phrases)
                found = yield from self.run(sample, [frame.media], detecting)
            if frame.view and isinstance(finder, Relevance):
                # Beside native boxes, only the maps are kept of this method, and not its embedding.
                mapping = finder.find(frame.view, phrases)
                found = yield from mapping if native else self.run(sample, [frame.view.media], mapping)
            if frame.media and native:
                writing = native.find(frame.media, phrases, frame.time)
                found.boxes = yield from self.run(sample, [frame.media], writing)
            found.boxes = [box for box in found.boxes if (box.score or 0) >= (self.min_score or 0)]
            boxes += [_as_record(box, frame) for box in found.boxes]
            if frame.canvas:
                frame.canvas.page = sample.record.get("page")
                if self._drawings:
                    self._drawings.add_boxes(sample.row, frame.canvas, phrases, found.boxes)
                if self._heatmaps:
                    self._heatmaps.add_maps(sample.row, frame.canvas, found.maps)
        record["boxes"] = sorted(boxes, key=lambda box: -(box["score"] or 0))
        if native:
            native.finish()

    def _phrases(self, row: Row) -> list[str]:
        own = self._row_phrases(row)
        if any(isinstance(phrase, dict | list | bytes) for phrase in own):
            raise RowError("manifest", "The row's `query` must be a phrase or a list of phrases.")
        phrases = _distinct(
            own or (message(one, [], named_cells(one, row))[-1] for one in _distinct(self.queries))
        )
        if not phrases:
            raise RowError("manifest", "The row has no phrase to look for: its `query` is empty.")
        return phrases

    def _row_phrases(self, row: Row) -> list[Any]:
        for name in _QUERY_COLUMNS if row.cells and (self.columns_win or not self.queries) else ():
            if values := [value for value in cell_items(row.cell(name)) if cell_text(value).strip()]:
                return values
        return []

    def _convention(self, model: BoxModel) -> Convention | None:
        """Gives None where the model does not write the boxes."""
        if isinstance(model, Detector):
            return None
        convention = convention_of(self.box_format) if self.box_format else model.box_convention
        name = f"This model ({model.model_type})"
        if model.is_remote and convention is None:
            raise UsageError(
                f"{name} {model.why_no_boxes}; name its family with {option_name('box_format')}."
            )
        if self.method == "native" and convention is None:
            raise UsageError(f"{name} {model.why_no_boxes}; use {option_name('method', 'relevance')}.")
        if convention and not convention.takes_questions and (self.method == "relevance" or self._heatmaps):
            advice = f"use {option_name('method', 'native')}, without {option_name('heatmaps')}"
            raise UsageError(f"{name} gives no relevance maps; {advice}.")
        if convention and self.method != "relevance" and self.min_score:
            advice = f"leave out {option_name('min_score')}, or use a detector"
            raise UsageError(f"{name} writes boxes that have no score; {advice}.")
        return None if self.method == "relevance" else convention

    def _makes_maps(self, model: BoxModel) -> bool:
        return self._convention(model) is None or self._heatmaps is not None

    def _frame(self, model: BoxModel, picture: Picture, time: float | None) -> _PreparedFrame:
        size = picture.width, picture.height
        canvas = Canvas(picture, time) if self.folders_written else None
        if isinstance(model, Detector):
            return _PreparedFrame(size, time, model.preprocess(picture), None, canvas)
        convention = self._convention(model)
        media = model.preprocess_for_boxes(picture, convention) if convention else None
        view = relevance.preprocess(model, picture) if self._makes_maps(model) else None
        return _PreparedFrame(size, time, media, view, canvas)


def _as_record(box: Detection, frame: _PreparedFrame) -> Record:
    pixels = (round(float(edge) * side, 2) for edge, side in zip(box.edges, frame.size * 2, strict=True))
    score = None if box.score is None else round(box.score, 4)
    return {
        "label": box.label,
        **dict(zip(_CORNERS, pixels, strict=True)),
        "score": score,
        "time": frame.time,
    }


def _distinct(values: Iterable[Any]) -> list[str]:
    texts = (cell_text(value).strip() for value in values)
    return list(dict.fromkeys(filter(None, texts)))
