"""Where each sequence's tokens are in the cache. A branch shares its prefix's slots, and copies nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vlmbatch.engine.runner import Span


@dataclass(eq=False, slots=True)
class Slots:
    slots: np.ndarray
    inherited: int
    states: dict[object, Any] = field(default_factory=dict)  # of recurrent layers, never changed in place


class SlotPool:
    """Hands out used slots before fresh ones, so that only as much memory is touched as was ever needed."""

    def __init__(self, size: int) -> None:
        self._size, self._fresh = size, 0
        self._free: list[int] = []

    def fork(self, parent: Slots | None) -> Slots:
        return (
            Slots(parent.slots, len(parent.slots), dict(parent.states))
            if parent
            else Slots(np.zeros(0, int), 0)
        )

    def extend(self, context: Slots, count: int) -> None:
        reused = min(count, len(self._free))
        fresh = range(self._fresh, self._fresh + count - reused)
        if fresh.stop > self._size:
            raise MemoryError("the cache of keys and values is full")
        taken = sorted(self._free[len(self._free) - reused :])
        del self._free[len(self._free) - reused :]
        context.slots, self._fresh = np.concatenate([context.slots, [*taken, *fresh]]), fresh.stop

    def release(self, context: Slots) -> None:
        self._free += context.slots[context.inherited :].tolist()


def new_slots(spans: Sequence[Span]) -> np.ndarray:
    return np.concatenate([span.context.slots[span.start :] for span in spans])


def seen_keys(span: Span, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """For each token of a span, the first key of its sequence that it sees, and the end."""
    stop = np.arange(span.start + 1, span.start + len(span) + 1)
    first = np.zeros_like(stop) if window is None else np.maximum(stop - window, 0)
    sees = span.prompt.sees
    if sees is None or span.start >= len(sees):
        return first, stop
    # No window hides a token's own block of two-way attention.
    return np.minimum(first, np.searchsorted(sees, sees[stop - 1])), sees[stop - 1]
