"""The task: which method, which pictures, and the row's columns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.grounding import Convention, convention_of, why_no_boxes
from vlmbatch.options.tasks import LocalizeOptions
from vlmbatch.rows import Record, Row
from vlmbatch.tasks.base import Sample, Steps, Task, unit_vector
from vlmbatch.tasks.generating import Writer
from vlmbatch.tasks.localize.album import Album, Canvas
from vlmbatch.tasks.localize.by_attention import ByAttention
from vlmbatch.tasks.localize.by_crops import ByCrops
from vlmbatch.tasks.localize.found import Box, Found
from vlmbatch.tasks.localize.native import Transcript
from vlmbatch.tasks.localize.phrases import Phrases
from vlmbatch.tasks.localize.relevance import Relevance, View

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia, Prompter

_CORNERS = ("x1", "y1", "x2", "y2")
_BOX = pa.struct([("label", pa.string()), *((name, pa.float64()) for name in (*_CORNERS, "score", "time"))])


@dataclass(frozen=True, slots=True)
class _Frame:
    """An image, or one frame of a video, in the forms that the run needs."""

    size: Size
    time: float | None
    shown: PreparedMedia | None  # for the native method
    view: View | None
    canvas: Canvas | None


class Localize(LocalizeOptions, Task):
    name = "localize"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._phrases = Phrases(self.queries, self.columns_win)
        self._drawings, self._heatmaps = (Album(to) if to else None for to in (self.draw, self.heatmaps))
        self.folders_written = tuple(folder for folder in (self.draw, self.heatmaps) if folder)

    def settings(self) -> dict[str, Any]:
        # Finished rows are not drawn again, so a run that adds pictures is another run.
        pictures = {"draw": self.draw is not None, "heatmaps": self.heatmaps is not None}
        return super().settings() | {"queries": self._phrases.given, **pictures}

    def used_cells(self, row: Row) -> dict[str, Any]:
        return self._phrases.used_cells(row)

    def check_columns(self, names: Iterable[str]) -> None:
        self._phrases.check_columns(names)

    def columns(self, model: Prompter) -> list[pa.Field]:
        fields = [
            pa.field("boxes", pa.list_(_BOX)),
            *(pa.field(name, pa.int64()) for name in ("width", "height")),
        ]
        if self._convention(model):
            fields += [pa.field("raw", pa.string()), *Writer(self, 1).columns()]
        return fields

    def prepare(self, model: Prompter) -> Steps[Relevance | None]:
        if not self._makes_maps(model):
            return None
        relevance = _relevance(model)(model, maps_absent=self._heatmaps is not None)
        yield from relevance.prepare()
        return relevance

    def min_size(self, model: Prompter, width: int, height: int) -> Size:
        if self._drawings or self._heatmaps:
            return width, height
        if self._convention(model):
            return model.min_size(width, height)
        return _relevance(model).min_size(model, width, height)

    def preprocess(self, model: Prompter, media: Picture | Clip | Sound) -> list[_Frame]:
        if isinstance(media, Sound):
            raise RowError("unsupported", "Boxes are found in an image or a video, and the row has audio.")
        if isinstance(media, Picture):
            return [self._frame(model, media, None)]
        return [self._frame(model, *timed) for timed in zip(media.frames, media.times, strict=True)]

    def work(self, sample: Sample, model: Prompter) -> Steps[None]:
        if len(sample.media) != 1:
            raise RowError(
                "unsupported", f"Boxes are found in one image or video, and the row has {len(sample.media)}."
            )
        phrases, frames, record = self._phrases.of(sample.row), sample.media.pop(), sample.record
        record["width"], record["height"] = frames[0].size
        transcript = None
        if convention := self._convention(model):
            transcript = Transcript(sample, model, convention, Writer(self, convention.max_tokens))
        boxes, pooled = [], []
        while frames:
            frame = frames.pop(0)  # its pixels and features go when it is done
            found = yield from self._find(sample, frame, phrases, transcript)
            boxes += [_as_record(box, frame) for box in found.boxes]
            pooled += found.pooled
            if frame.canvas:
                self._draw(sample, frame.canvas, phrases, found)
        record["boxes"] = sorted(boxes, key=lambda box: -(box["score"] or 0))
        if pooled:
            record["embedding"] = unit_vector(np.mean(pooled, axis=0))
        if transcript:
            transcript.note()
            transcript.check()

    def _convention(self, model: Prompter) -> Convention | None:
        """None where the boxes come from relevance maps."""
        convention, name = convention_of(model.model_type), f"This model ({model.model_type})"
        if self.method == "native" and convention is None:
            raise UsageError(
                f"{name} {why_no_boxes(model.model_type)}; use {option_name('method', 'relevance')}."
            )
        if convention and not convention.takes_questions and (self.method == "relevance" or self._heatmaps):
            advice = f"use {option_name('method', 'native')}, without {option_name('heatmaps')}"
            raise UsageError(f"{name} gives no relevance maps; {advice}.")
        return None if self.method == "relevance" else convention

    def _makes_maps(self, model: Prompter) -> bool:
        return self._convention(model) is None or self._heatmaps is not None

    def _frame(self, model: Prompter, picture: Picture, time: float | None) -> _Frame:
        return _Frame(
            (picture.width, picture.height),
            time,
            model.preprocess(picture) if self._convention(model) else None,
            _relevance(model).view(model, picture) if self._makes_maps(model) else None,
            Canvas(picture, time) if self._drawings or self._heatmaps else None,
        )

    def _find(
        self,
        sample: Sample,
        frame: _Frame,
        phrases: list[str],
        transcript: Transcript | None,
    ) -> Steps[Found]:
        found, features = Found(), ("pooled",) if self.embeddings else ()
        if frame.view:
            found = yield from sample.prepared.find(frame.view, phrases, features)
        if frame.shown and transcript:
            written = yield from transcript.find(frame.shown, phrases, frame.time, features)
            found = replace(written, maps=found.maps)
        return found

    def _draw(self, sample: Sample, canvas: Canvas, phrases: list[str], found: Found) -> None:
        if self._drawings:
            self._drawings.add_boxes(sample, canvas, phrases, found.boxes)
        if self._heatmaps:
            for phrase, heat in found.maps.items():
                self._heatmaps.add_heat(sample, canvas, phrase, heat)


def _relevance(model: Prompter) -> type[Relevance]:
    return ByAttention if model.gives_attention else ByCrops


def _as_record(box: Box, frame: _Frame) -> Record:
    pixels = (round(float(edge) * side, 2) for edge, side in zip(box.edges, frame.size * 2, strict=True))
    score = None if box.score is None else round(box.score, 4)
    return {
        "label": box.label,
        **dict(zip(_CORNERS, pixels, strict=True)),
        "score": score,
        "time": frame.time,
    }
