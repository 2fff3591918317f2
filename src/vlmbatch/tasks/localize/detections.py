"""What a method finds in one image, and how boxes overlap."""

from dataclasses import dataclass, field

import numpy as np

from vlmbatch.models.grounding import Edges


@dataclass(frozen=True, slots=True)
class Detection:
    label: str
    edges: Edges
    score: float | None = None


@dataclass(slots=True)
class Detections:
    boxes: list[Detection] = field(default_factory=list)
    maps: dict[str, np.ndarray] = field(default_factory=dict)  # by phrase, 0 to 1, over the whole original


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def shared_areas(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (np.minimum(box[2:], others[..., 2:]) - np.maximum(box[:2], others[..., :2])).clip(0).prod(axis=-1)
