"""The keys and values of generating sequences, side by side, so that one call attends for them all."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.engine.runner import Span
from vlmbatch.models.ops import Heads
from vlmbatch.models.ops.native_attention import attention
from vlmbatch.models.ops.slots import Slots

_MORE_LANES, _MORE_TOKENS = 8, 128  # it grows by so many at a time


class Lanes:
    """A sequence is copied in once. From then on each step writes one entry in place, and reads a view."""

    def __init__(self, layers: int, heads: Heads, dtype: Any) -> None:
        self.arrays = [[mx.zeros((0, heads.keys, 0, heads.dim), dtype) for _ in "kv"] for _ in range(layers)]
        self.owners: dict[Slots, int] = {}

    def begin(self, spans: Sequence[Span]) -> None:
        newcomers = [span for span in spans if span.context not in self.owners]
        unused = sorted(set(range(len(self.owners) + len(newcomers))) - set(self.owners.values()))
        self.owners.update(zip((span.context for span in newcomers), unused, strict=False))
        seats = np.array([self.owners[span.context] for span in spans])
        starts = np.array([span.start for span in spans])
        length = self._resize(max(self.owners.values()) + 1, int(starts.max()) + 1)
        # An idle lane borrows the first query and sees one key, and its result is not read.
        order, self._stops = np.zeros(seats.max() + 1, int), np.ones(seats.max() + 1, int)
        order[seats], self._stops[seats] = np.arange(len(seats)), starts + 1
        self._seats, self._starts, self._order = mx.array(seats), mx.array(starts), mx.array(order)
        self._masks: dict[int | None, Any] = {}
        self._arriving = None
        if newcomers:
            # The whole lane is written, as a NaN left by another row would pass through any mask.
            slots = [np.pad(span.context.slots[:-1], (0, length - span.start), "edge") for span in newcomers]
            self._arriving = mx.array(unused[: len(newcomers)]), mx.array(np.stack(slots))

    def attend(self, layer: int, heads: Heads, queries: Any, fresh: list[Any], pool: list[Any]) -> Any:
        """`fresh` are this step's keys and values, and `pool` holds those of the prompts."""
        for lanes, entries, prompts in zip(self.arrays[layer], fresh, pool, strict=True):
            if self._arriving:
                lanes[self._arriving[0]] = prompts[self._arriving[1]].swapaxes(1, 2)
            lanes[self._seats, :, self._starts] = entries
        longest = int(self._stops.max())
        if heads.window not in self._masks:
            behind = mx.array(self._stops)[:, None, None, None] - mx.arange(longest)
            self._masks[heads.window] = (behind > 0) & (behind <= (heads.window or longest))
        keys, values = (lanes[: len(self._stops), :, :longest] for lanes in self.arrays[layer])
        attended = attention(queries[self._order][:, :, None], keys, values, heads, self._masks[heads.window])
        return attended[self._seats, :, 0]

    def _resize(self, used: int, longest: int) -> int:
        """Gives the lanes' length."""
        count, _, length, _ = self.arrays[0][0].shape
        wanted = used + -used % _MORE_LANES
        if 4 * wanted <= count:
            self.arrays, count = [[one[mx.arange(wanted)] for one in pair] for pair in self.arrays], wanted
        more = max(0, wanted - count), max(0, longest + -longest % _MORE_TOKENS - length)
        if any(more):
            widths = [(0, more[0]), (0, 0), (0, more[1]), (0, 0)]
            self.arrays = [[mx.pad(one, widths) for one in pair] for pair in self.arrays]
        return int(length + more[1])
