"""Rotary positions: how far each pair of a head's values turns at each position."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmbatch.models.ops import Ops

_KINDS = ("default", "mrope", "linear", "llama3", "proportional")


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: np.ndarray  # float32, one for each pair
    axes: np.ndarray | None = None  # for each pair, the axis of the positions that it follows

    @classmethod
    def of(cls, dim: int, rope: dict[str, Any], axes: np.ndarray | None = None) -> "Rotary":
        """`rope` is in the form of transformers' `rope_parameters`."""
        frequencies = float(rope["rope_theta"]) ** -(np.arange(0, dim, 2) / dim)
        if _kind(rope) == "linear":
            frequencies /= rope["factor"]
        elif _kind(rope) == "llama3":
            # Only the pairs that turn a few times over the original context are slowed down.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            limits = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies *= np.interp(turns, limits, (1 / rope["factor"], 1))
        elif _kind(rope) == "proportional":  # the slower pairs do not turn at all
            frequencies[int(rope.get("partial_rotary_factor", 1) * dim // 2) :] = 0
            frequencies /= rope.get("factor", 1)
        return cls(frequencies.astype(np.float32), axes)

    @classmethod
    def of_patches(cls, dim: int, rope: dict[str, Any], axes: tuple[int, int]) -> "Rotary":
        """Half of the pairs follow the first of the `axes`, and half the second."""
        frequencies = cls.of(dim // 2, rope).frequencies
        return cls(np.tile(frequencies, 2), np.repeat(axes, len(frequencies)))

    def turns(self, positions: np.ndarray, ops: Ops) -> tuple[Any, Any]:
        """Maps [axis, token] to the cosines and the sines, each [token, pair]."""
        along = positions[:1] if self.axes is None or len(positions) == 1 else positions[self.axes]
        angles = np.ascontiguousarray(along.T.astype(np.float32) * self.frequencies)
        return ops.tensor(np.cos(angles)), ops.tensor(np.sin(angles))


def rope_of(settings: dict[str, Any], base: float = 10_000) -> dict[str, Any]:
    """Gives a language model's rotary settings, whether they are written in the older way or the newer."""
    written = (settings.get("rope_scaling") or {}) | (settings.get("rope_parameters") or {})
    return {"rope_theta": settings.get("rope_theta") or base} | written


def is_known(rope: dict[str, Any]) -> bool:
    return _kind(rope) in _KINDS and all(is_known(part) for part in rope.values() if isinstance(part, dict))


def is_scaled(rope: dict[str, Any]) -> bool:
    return _kind(rope) not in ("default", "mrope")


def _kind(rope: dict[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")
