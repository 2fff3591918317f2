"""What a method finds in one picture."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from vlmbatch.engine.requests import Completion

Edges = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the upright original


@dataclass(frozen=True, slots=True)
class Box:
    label: str
    edges: Edges
    score: float | None = None


@dataclass(slots=True)
class Found:
    boxes: list[Box] = field(default_factory=list)
    maps: dict[str, np.ndarray] = field(default_factory=dict)  # by phrase, 0 to 1, over the whole original
    pooled: list[np.ndarray] = field(default_factory=list)  # the vision features, if they were asked for


def pooled_in(completion: Completion) -> list[np.ndarray]:
    return [features["pooled"] for features in completion.features if "pooled" in features]
