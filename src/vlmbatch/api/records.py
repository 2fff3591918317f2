"""What a caller gets back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vlmbatch.errors import ErrorKind
from vlmbatch.results.crops import CropsKind
from vlmbatch.results.steps import JobColumns
from vlmbatch.rows import Outcome, Record


@dataclass(frozen=True, slots=True)
class Answer:
    """The answer to one question."""

    question: str
    answer: str
    finish_reason: str
    confidence: float | None = None


@dataclass(frozen=True, slots=True)
class Box:
    """Where a phrase was found, in pixels of the upright original. `time` is the frame's, in a video."""

    label: str
    x1: float
    y1: float
    x2: float
    y2: float
    score: float | None = None
    time: float | None = None


@dataclass(frozen=True, slots=True)
class TextLine:
    """A line of text, in pixels of the original. `time` is that of the first frame to show it, in a video."""

    text: str
    x1: float
    y1: float
    x2: float
    y2: float
    score: float
    time: float | None = None


@dataclass(slots=True)
class CallColumns:
    """What is known of a call's columns before its first row."""

    fields: list[pa.Field]
    carried: dict[str, pa.DataType | None]  # None where only the values can tell
    extra: bool
    encoder: Record | None = None  # the settings that made its `embedding` column


@dataclass(frozen=True, slots=True)
class Written:
    """A result as the command line would write it."""

    columns: CallColumns
    record: Record
    cells: Record
    extra: str | None


@dataclass(frozen=True, slots=True, kw_only=True, repr=False, eq=False)
class Result:
    """What became of one input, or of one segment of its video. Fields of other tasks are None."""

    index: int  # of the input, from 0
    id: str
    source: str | None = None
    query: str | None = None
    group: int | None = None
    keep: bool | None = None  # true for the one of a group of copies that is the original
    caption: str | None = None
    text: str | None = None
    lines: list[TextLine] | None = None
    method: str | None = None  # how `text` was read
    fallback: str | None = None  # why `text` is plain, where Markdown was asked for
    label: str | None = None
    score: float | None = None
    scores: dict[str, float] | None = None  # best first
    labels: list[str] | None = None
    answers: list[Answer] | None = None
    data: Any = None
    confidence: dict[str, float | None] | float | None = None  # of `data`'s fields, or of a lone value
    boxes: list[Box] | None = None
    width: int | None = None
    height: int | None = None
    bytes: int | None = None
    name: str | None = None  # of the file
    folder: str | None = None
    taken: datetime | None = None
    camera: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    place: str | None = None
    sharpness: float | None = None
    brightness: float | None = None
    duration: float | None = None
    embedding: NDArray[np.float32] | None = None
    start: float | None = None
    end: float | None = None
    frame_times: list[float] | None = None
    page: int | None = None
    raw: str | None = None
    logprobs: list[tuple[str, float]] | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    corrected: bool = False  # by `vlmbatch correct`
    original: dict[str, Any] | None = None  # the model's values of the corrected columns
    error: str | None = None
    error_kind: ErrorKind | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # the input's other columns, by their own names
    steps: dict[str, Result] | None = None  # of `run`, by name
    crops: list[Result] | None = None  # of a step with `crops`, one for each box
    _written: Written | None = None

    @property
    def ok(self) -> bool:
        """Whether the row succeeded."""
        return self.error is None

    def __repr__(self) -> str:
        shown = (f"{name}={_brief(value)}" for name in _SHOWN if (value := getattr(self, name)) is not None)
        return f"Result({', '.join(shown)})"


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """New text of one answer, which is now `so_far[:offset] + text`.

    A row's last delta has no text, and carries its `result`.
    """

    index: int  # of the input, from 0
    id: str
    part: int  # which of the row's questions it answers
    offset: int
    text: str
    result: Result | None = None


_FROM_RECORD = {one.name for one in fields(Result)} - {
    "index",
    "id",
    "source",
    "columns",
    "steps",
    "crops",
    "_written",
}
_SHOWN = (
    *(
        "query",
        "group",
        "keep",
        "id",
        "start",
        "end",
        "page",
        "caption",
        "text",
        "label",
        "score",
        "labels",
        "answers",
        "data",
    ),
    *("taken", "place", "sharpness", "brightness"),
    *("boxes", "embedding", "steps", "crops", "error_kind", "error"),
)


def results_from(outcome: Outcome, call: CallColumns, steps: JobColumns) -> Iterator[Result]:
    row = outcome.row
    # A column of mixed types is text in a table, but `cell` still knows what the manifest held.
    shared: Record = {
        "index": outcome.position,
        "id": row.id,
        "source": row.source,
        "columns": {name: row.cell(name) for name in row.cells},
    }
    for part, record in zip(outcome.parts, outcome.records, strict=True):
        written = Written(call, record, row.cells, row.extra)
        if not steps.steps[0].name:
            yield Result(**shared, **_values(record), _written=written)
            continue
        own = {}
        for step, one in zip(steps.steps, steps.shown(part).values(), strict=True):
            items = step.kind.items(one) if isinstance(step.kind, CropsKind) and "crops" in one else None
            crops = (
                None if items is None else [Result(**shared, **_values(part.place | item)) for item in items]
            )
            own[step.name] = Result(**shared, **_values(part.place | one), crops=crops)
        common = {
            name: record.get(name) for name in (*part.place, "corrected", "original", "error", "error_kind")
        }
        yield Result(**shared, **_values(common), steps=own, _written=written)


def _values(record: Record) -> Record:
    if record.get("embedding") is not None:  # an eighth of the memory of a list
        record["embedding"] = np.asarray(record["embedding"], np.float32)
    values = {name: value for name, value in record.items() if name in _FROM_RECORD and value is not None}
    if isinstance(values.get("original"), str):
        values["original"] = json.loads(values["original"])
    if "taken" in values:
        values["taken"] = datetime.fromisoformat(values["taken"])
    if "scores" in values:
        values["scores"] = {one["label"]: one["score"] for one in values["scores"]}
    if "logprobs" in values:
        values["logprobs"] = [(one["token"], one["logprob"]) for one in values["logprobs"]]
    for name, kind in (("answers", Answer), ("boxes", Box), ("lines", TextLine)):
        if name in values:
            values[name] = [kind(**one) for one in values[name]]
    return values


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{value.size} floats>"
    return repr(round(value, 4) if isinstance(value, float) else value)
