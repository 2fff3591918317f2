"""The cache of keys and values in MLX arrays.

Prompts go into a pool of slots, which branches share. A sequence that starts to generate gets a lane
among others whose prompts are about as long, so that one long prompt does not widen them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.engine.runner import Span
from vlmbatch.models.groups import end_to_end
from vlmbatch.models.ops import Heads
from vlmbatch.models.ops.native_attention import attention, rotated
from vlmbatch.models.ops.native_lanes import Lanes
from vlmbatch.models.ops.slots import Slots, new_slots, seen_keys

_SHORT_PROMPT = 256  # all shorter ones share their lanes, and from here on those within a factor of two


@dataclass(frozen=True)
class _Group:
    """Rows whose prefill has the same shape, so that one call attends for them all with no padding."""

    queries: Any  # [row, query]: indices of the step's tokens
    slots: Any  # [row, key]
    mask: Any  # [row, 1, query, key], or "causal"


class NativeCache:
    def __init__(self, layers: int, heads: Heads, dtype: Any, slots: int) -> None:
        self._pool = [[mx.zeros((0, heads.keys, heads.dim), dtype) for _ in "kv"] for _ in range(layers)]
        self._lanes: dict[int, Lanes] = {}
        self._shape, self._most_slots = (layers, heads, dtype), slots

    def begin(self, spans: Sequence[Span]) -> None:
        classes: dict[int, list[int]] = {}
        for token, span in enumerate(spans):
            if span.tokens is None:
                classes.setdefault((len(span.prompt.tokens) // _SHORT_PROMPT).bit_length(), []).append(token)
        self._decoded = [token for tokens in classes.values() for token in tokens]
        self._prefilling, self._decoding = spans[len(self._decoded) :], []
        self._groups: dict[int | None, tuple[list[_Group], Any]] = {}
        for size, tokens in classes.items():
            lanes = self._lanes[size] = self._lanes.get(size) or Lanes(*self._shape)
            lanes.begin([spans[token] for token in tokens])
            self._decoding.append((lanes, slice(len(tokens)) if len(classes) == 1 else mx.array(tokens)))
        if self._prefilling:
            slots, size = new_slots(self._prefilling), self._pool[0][0].shape[0]
            self._new = mx.array(slots)
            if slots.max() >= size:
                more = min(max(int(slots.max()) + 1, size * 3 // 2), self._most_slots) - size
                self._pool = [
                    [mx.pad(one, [(0, more), (0, 0), (0, 0)]) for one in pair] for pair in self._pool
                ]

    def attend(self, layer: int, heads: Heads, qkv: Any, cos: Any, sin: Any) -> Any:
        turned, pool = rotated(qkv[:, : -heads.keys], cos, sin), self._pool[layer]
        queries, fresh = turned[:, : heads.queries], (turned[:, heads.queries :], qkv[:, -heads.keys :])
        # The pool is written before it is read: with a read pending, MLX would write to a copy.
        for array, entries in zip(pool, fresh, strict=True) if self._prefilling else ():
            array[self._new] = entries[len(self._decoded) :]
        parts = [
            lanes.attend(layer, heads, queries[own], [entries[own] for entries in fresh], pool)
            for lanes, own in self._decoding
        ]
        if heads.window not in self._groups:
            self._groups[heads.window] = _grouped(self._prefilling, self._decoded, heads.window)
        (groups, order), self._queries = self._groups[heads.window], queries
        for group in groups:
            keys, values = (array[group.slots].swapaxes(1, 2) for array in pool)
            attended = attention(queries[group.queries].swapaxes(1, 2), keys, values, heads, group.mask)
            parts.append(attended.swapaxes(1, 2).reshape(-1, heads.queries, heads.dim))
        return mx.concatenate(parts)[order].reshape(qkv.shape[0], -1)

    def probe(self, layer: int, token: int, slots: np.ndarray) -> tuple[Any, Any]:
        query, keys = self._queries[token], self._pool[layer][0][mx.array(slots)].swapaxes(0, 1)
        return query.astype(mx.float32), keys.astype(mx.float32)

    def release(self, context: Slots) -> None:
        for size, lanes in list(self._lanes.items()):
            if lanes.owners.pop(context, None) is not None and not lanes.owners:
                del self._lanes[size]

    def state(self) -> list[Any]:
        pairs = self._pool + [pair for lanes in self._lanes.values() for pair in lanes.arrays]
        return [array for pair in pairs for array in pair]


def _grouped(spans: Sequence[Span], decoded: list[int], window: int | None) -> tuple[list[_Group], Any]:
    """The groups, and where each token is among the results, which start with the `decoded` tokens'."""
    rows: dict[object, list[tuple[Span, np.ndarray]]] = {}
    for span, tokens in zip(spans, end_to_end([len(span) for span in spans]) if spans else (), strict=True):
        rows.setdefault(span.row or span.context, []).append((span, tokens + len(decoded)))
    shapes: dict[tuple[int, ...], list[tuple[Any, ...]]] = {}
    for members in rows.values():
        queries, slots, mask = _row_attention(members, window)
        shapes.setdefault((len(queries), len(slots), mask is None), []).append((queries, slots, mask))
    groups, order = [], [np.array(decoded, int)]
    for (*_, is_causal), alike in shapes.items():
        queries, slots, masks = map(np.stack, zip(*alike, strict=True))
        mask = "causal" if is_causal else mx.array(masks[:, None])
        groups.append(_Group(mx.array(queries), mx.array(slots), mask))
        order.append(queries.ravel())
    back = np.argsort(np.concatenate(order))
    return groups, slice(None) if (np.diff(back) == 1).all() else mx.array(back)


def _row_attention(members: list[tuple[Span, np.ndarray]], window: int | None) -> tuple[Any, Any, Any]:
    """One row's queries, the slots that any of them sees, and which sees which: None if simply causal."""
    if len(members) == 1:
        ((span, tokens),) = members
        first, stop = seen_keys(span, window)
        if not first.any() and (stop - span.start == np.arange(1, len(span) + 1)).all():
            return tokens, span.context.slots, None
    every = np.concatenate([span.context.slots for span, _ in members])
    slots = every[np.sort(np.unique(every, return_index=True)[1])]
    by_number, masks = np.argsort(slots), []
    for span, _ in members:
        own, (first, stop) = span.context.slots, seen_keys(span, window)
        places = np.full(len(slots), -1)  # of each slot in this span's sequence
        places[by_number[np.searchsorted(slots, own, sorter=by_number)]] = np.arange(len(own))
        masks.append((places >= first[:, None]) & (places < stop[:, None]))
    return np.concatenate([tokens for _, tokens in members]), slots, np.concatenate(masks)
