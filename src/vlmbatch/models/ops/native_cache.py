"""The cache of keys and values in MLX arrays.

Prompts go into a pool of slots, which branches share. A sequence that starts to generate is copied
once into a lane of its own; from then on each step writes one entry in place and reads the lanes
through a view.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.engine.runner import Span
from vlmbatch.models.ops import Heads
from vlmbatch.models.ops.slots import Slots, new_slots, seen_keys

_GROWTH = 128  # lanes grow by so many tokens at a time


@dataclass(frozen=True)
class _Group:
    """Rows whose prefill has the same shape, so that one call attends for them all with no padding."""

    queries: Any  # [row, query]: indices of the step's prefill tokens
    slots: Any  # [row, key]
    mask: Any  # [row, 1, query, key], or "causal"


class NativeCache:
    def __init__(self, layers: int, heads: Heads, dtype: Any) -> None:
        self._pool = [[mx.zeros((0, heads.keys, heads.dim), dtype) for _ in "kv"] for _ in range(layers)]
        self._lanes = [[mx.zeros((0, heads.keys, 0, heads.dim), dtype) for _ in "kv"] for _ in range(layers)]
        self._owners: dict[Slots, int] = {}

    def begin(self, spans: Sequence[Span]) -> None:
        self._decoding = [span for span in spans if span.tokens is None]
        self._prefilling = spans[len(self._decoding) :]
        self._lane_masks: dict[int | None, Any] = {}
        self._groups: dict[int | None, tuple[list[_Group], Any]] = {}
        if self._prefilling:
            slots = new_slots(self._prefilling)
            self._new = mx.array(slots)
            if (missing := int(slots.max()) + 1 - self._pool[0][0].shape[0]) > 0:
                _pad_all(self._pool, [(0, max(missing, self._pool[0][0].shape[0] // 2)), (0, 0), (0, 0)])
        if self._decoding:
            self._seat()

    def attend(self, layer: int, heads: Heads, qkv: Any, cos: Any, sin: Any) -> Any:
        rotated = _rotate(qkv[:, : -heads.keys], cos[:, None], sin[:, None])
        queries, fresh = rotated[:, : heads.queries], (rotated[:, heads.queries :], qkv[:, -heads.keys :])
        self._queries, count, parts = queries, len(self._decoding), []
        if self._decoding:
            parts.append(self._decode(layer, heads, queries[:count], [part[:count] for part in fresh]))
        if self._prefilling:
            parts.append(self._prefill(layer, heads, queries[count:], [part[count:] for part in fresh]))
        return mx.concatenate(parts).reshape(qkv.shape[0], -1)

    def probe(self, layer: int, token: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        query, keys = self._queries[token], self._pool[layer][0][mx.array(slots)].swapaxes(0, 1)
        return np.array(query.astype(mx.float32)), np.array(keys.astype(mx.float32))

    def release(self, context: Slots) -> None:
        if self._owners.pop(context, None) is not None and not self._owners:
            self._lanes = [
                [mx.zeros((0, one.shape[1], 0, one.shape[3]), one.dtype) for one in pair]
                for pair in self._lanes
            ]

    def state(self) -> list[Any]:
        return [array for pair in self._pool + self._lanes for array in pair]

    def _seat(self) -> None:
        """Gives a lane to each sequence that is new to generating."""
        newcomers = [span for span in self._decoding if span.context not in self._owners]
        unused = sorted(set(range(len(self._owners) + len(newcomers))) - set(self._owners.values()))
        self._owners.update(zip((span.context for span in newcomers), unused, strict=False))
        self._seats = np.array([self._owners[span.context] for span in self._decoding])
        starts = np.array([span.start for span in self._decoding])
        self._used, self._longest = int(self._seats.max()) + 1, int(starts.max()) + 1
        self._entries = mx.array(self._seats), mx.array(starts)
        # Each lane's query among the step's; an idle lane borrows the first, and is not read.
        order = np.zeros(self._used, int)
        order[self._seats] = np.arange(len(self._seats))
        self._order = mx.array(order)
        lanes, _, length, _ = self._lanes[0][0].shape
        more_lanes, more_length = (
            max(0, -(-n // unit) * unit)
            for n, unit in ((self._used - lanes, 8), (self._longest - length, _GROWTH))
        )
        if more_lanes or more_length:
            _pad_all(self._lanes, [(0, more_lanes), (0, 0), (0, more_length), (0, 0)])
        if newcomers:
            self._move_in(newcomers, length + more_length)

    def _move_in(self, spans: list[Span], length: int) -> None:
        # The whole lane is written, as a NaN left by another row would pass through any mask.
        slots = mx.array(
            np.stack([np.pad(span.context.slots[:-1], (0, length - span.start), "edge") for span in spans])
        )
        seats = mx.array([self._owners[span.context] for span in spans])
        for lanes, pool in zip(self._lanes, self._pool, strict=True):
            for lane, source in zip(lanes, pool, strict=True):
                lane[seats] = source[slots].swapaxes(1, 2)

    def _decode(self, layer: int, heads: Heads, queries: Any, fresh: list[Any]) -> Any:
        seats, starts = self._entries
        for lane, entry in zip(self._lanes[layer], fresh, strict=True):
            lane[seats, :, starts] = entry
        if heads.window not in self._lane_masks:
            seen = np.zeros((self._used, 1, 1, self._longest), bool)
            seen[..., 0] = True
            for seat, span in zip(self._seats, self._decoding, strict=True):
                seen[seat, 0] = _mask(span, heads.window, self._longest)
            self._lane_masks[heads.window] = mx.array(seen)
        keys, values = (lane[: self._used, :, : self._longest] for lane in self._lanes[layer])
        return _attention(
            queries[self._order][:, :, None], keys, values, heads, self._lane_masks[heads.window]
        )[seats, :, 0]

    def _prefill(self, layer: int, heads: Heads, queries: Any, fresh: list[Any]) -> Any:
        for pool, entries in zip(self._pool[layer], fresh, strict=True):
            pool[self._new] = entries
        if heads.window not in self._groups:
            self._groups[heads.window] = _grouped(self._prefilling, heads.window)
        groups, order = self._groups[heads.window]
        parts = []
        for group in groups:
            keys, values = (pool[group.slots].swapaxes(1, 2) for pool in self._pool[layer])
            attended = _attention(queries[group.queries].swapaxes(1, 2), keys, values, heads, group.mask)
            parts.append(attended.swapaxes(1, 2).reshape(-1, heads.queries, heads.dim))
        return mx.concatenate(parts)[order]


def _grouped(spans: Sequence[Span], window: int | None) -> tuple[list[_Group], Any]:
    """The groups, and where each token is among their results."""
    rows: dict[object, list[tuple[Span, np.ndarray]]] = {}
    start = 0
    for span in spans:
        rows.setdefault(span.row or span.context, []).append((span, np.arange(start, start + len(span))))
        start += len(span)
    shapes: dict[tuple[int, ...], list[tuple[np.ndarray, ...]]] = {}
    for members in rows.values():
        queries, slots, mask = _row_attention(members, window)
        shapes.setdefault(mask.shape, []).append((queries, slots, mask))
    groups, order = [], []
    for (count, length), alike in shapes.items():
        queries, slots, masks = map(np.stack, zip(*alike, strict=True))
        is_causal = (masks == np.tri(count, length, length - count, dtype=bool)).all()
        groups.append(
            _Group(mx.array(queries), mx.array(slots), "causal" if is_causal else mx.array(masks[:, None]))
        )
        order.append(queries.ravel())
    return groups, mx.array(np.argsort(np.concatenate(order)))


def _row_attention(members: list[tuple[Span, np.ndarray]], window: int | None) -> tuple[np.ndarray, ...]:
    """One row's queries, the slots that any of them sees, and which sees which."""
    every = np.concatenate([span.context.slots for span, _ in members])
    slots = every[np.sort(np.unique(every, return_index=True)[1])]
    by_number, masks = np.argsort(slots), []
    for span, _ in members:
        own = span.context.slots
        mask = np.zeros((len(span), len(slots)), bool)
        mask[:, by_number[np.searchsorted(slots, own, sorter=by_number)]] = _mask(span, window, len(own))
        masks.append(mask)
    return np.concatenate([tokens for _, tokens in members]), slots, np.concatenate(masks)


def _mask(span: Span, window: int | None, length: int) -> np.ndarray:
    (first, stop), keys = seen_keys(span, window), np.arange(length)
    return (keys >= first[:, None]) & (keys < stop[:, None])


def _attention(queries: Any, keys: Any, values: Any, heads: Heads, mask: Any) -> Any:
    if not heads.softcap:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=heads.scale, mask=mask)
    keys, values = (mx.repeat(part, heads.queries // heads.keys, axis=1) for part in (keys, values))
    scores = mx.tanh(queries @ keys.swapaxes(2, 3) * (heads.scale / heads.softcap)) * heads.softcap
    if isinstance(mask, str):
        mask = mx.tri(*scores.shape[2:], scores.shape[3] - scores.shape[2], dtype=mx.bool_)
    return mx.softmax(mx.where(mask, scores, -mx.inf), axis=-1, precise=True) @ values


def _rotate(x: Any, cos: Any, sin: Any) -> Any:
    pairs = cos.shape[-1]
    low, high = x[..., :pairs], x[..., pairs : 2 * pairs]
    return mx.concatenate([low * cos - high * sin, high * cos + low * sin, x[..., 2 * pairs :]], axis=-1)


def _pad_all(layers: list[list[Any]], widths: list[tuple[int, int]]) -> None:
    for pair in layers:
        pair[:] = [mx.pad(array, widths) for array in pair]
