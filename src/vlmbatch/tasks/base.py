"""What every task is. A task knows no model family, and imports no MLX."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from vlmbatch.engine.requests import Branch, Completion, Request, Visual
from vlmbatch.errors import RowError, UsageError
from vlmbatch.options.declare import Options
from vlmbatch.rows import Record, Row

if TYPE_CHECKING:
    from vlmbatch.media.decoded import Clip, Picture, Size, Sound
    from vlmbatch.models.prompter import PreparedMedia, Prompter

_T = TypeVar("_T")
# Work that needs the engine: it yields a request, and is sent its completion or thrown its RowError.
Steps = Generator[Request, Completion, _T]


@dataclass(slots=True)
class Sample:
    """One row, or one stretch of its video, ready for the model."""

    row: Row
    media: list[Any]  # for each of the row's media, what `Task.preprocess` made of it
    prepared: Any = None  # what `Task.prepare` gave
    record: Record = field(default_factory=dict)  # the columns so far; they are kept if the row then fails
    on_text: Callable[[int, str], None] | None = None  # is given a branch's number and its text so far


class Task(Options, ABC):
    """A task derives from its group of options too, so its fields and its settings are those options."""

    name: ClassVar[str]
    embeddings: bool = False
    truth_column: str | None = None
    folders_written: tuple[Path, ...] = ()

    @abstractmethod
    def columns(self, model: Prompter) -> list[pa.Field]: ...

    @abstractmethod
    def work(self, sample: Sample, model: Prompter) -> Steps[None]:
        """Fills in `sample.record`, or raises a RowError. It runs on worker threads."""

    def used_cells(self, row: Row) -> dict[str, Any]:
        """The cells that a row's result depends on."""
        return {}

    def check_columns(self, names: Iterable[str]) -> None:
        """Raises a UsageError if a column that was asked for is not among `names`."""

    def prepare(self, model: Prompter) -> Steps[Any]:
        """Work that is done once for a model, before any row."""
        yield from ()

    def min_size(self, model: Prompter, width: int, height: int) -> Size:
        return model.min_size(width, height)

    def preprocess(self, model: Prompter, media: Picture | Clip | Sound) -> Any:
        """The decoded pixels are dropped afterwards, unless the result keeps them."""
        return model.preprocess(media)

    def fields(self, model: Prompter) -> list[pa.Field]:
        if not self.embeddings:
            return self.columns(model)
        if model.vision_width is None:
            raise UsageError(f"This model ({model.model_type}) gives no embeddings.")
        return [*self.columns(model), pa.field("embedding", pa.list_(pa.float32(), model.vision_width))]

    def run(self, sample: Sample, shown: Iterable[PreparedMedia], branches: list[Branch]) -> Steps[list[Any]]:
        """The branches' results, from one look at the media. The embedding is noted if it is wanted."""
        visuals = visuals_of(shown)
        completion = yield Request(branches, visuals, ("pooled",) if self.embeddings else ())
        if pooled := [features["pooled"] for features in completion.features if "pooled" in features]:
            sample.record["embedding"] = unit_vector(np.mean(pooled, axis=0))
        return completion.results


def visuals_of(shown: Iterable[PreparedMedia]) -> tuple[Visual, ...]:
    return tuple(visual for one in shown for visual in one.visuals)


def unit_vector(vector: np.ndarray) -> list[float]:
    length = np.linalg.norm(vector.astype(np.float64))
    if not 0 < length < np.inf:
        raise RowError("model", "The model's numbers turned to NaN on this row; another --dtype may help.")
    return list((vector / length).astype(np.float32).tolist())
