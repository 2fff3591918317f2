"""What a method finds in one image."""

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
