"""Attention over a cache of keys and values, in MLX arrays.

Prompts go into a pool of slots, which branches share. A sequence that starts to generate gets a lane
among others whose prompts are about as long, so that one long prompt does not widen them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.engine.runner import CacheHandle, Chunk
from vlmbatch.models.groups import end_to_end
from vlmbatch.models.ops import Heads

_SHORT_PROMPT = 256  # all shorter ones share their lanes, and from here on those within a factor of two
_MORE_LANES, _MORE_TOKENS = 8, 128  # it grows by so many at a time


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

    def begin(self, chunks: Sequence[Chunk]) -> None:
        classes: dict[int, list[int]] = {}
        for token, chunk in enumerate(chunks):
            if chunk.tokens is None:
                classes.setdefault((len(chunk.prompt.tokens) // _SHORT_PROMPT).bit_length(), []).append(token)
        self._decoded = [token for tokens in classes.values() for token in tokens]
        self._prefilling, self._decoding = chunks[len(self._decoded) :], []
        self._groups: dict[int | None, tuple[list[_Group], Any]] = {}
        for size, tokens in classes.items():
            lanes = self._lanes[size] = self._lanes.get(size) or Lanes(*self._shape)
            lanes.begin([chunks[token] for token in tokens])
            self._decoding.append((lanes, slice(len(tokens)) if len(classes) == 1 else mx.array(tokens)))
        if self._prefilling:
            slots, size = (
                np.concatenate([chunk.context.slots[chunk.start :] for chunk in self._prefilling]),
                self._pool[0][0].shape[0],
            )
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

    def release(self, context: CacheHandle) -> None:
        for size, lanes in list(self._lanes.items()):
            if lanes.owners.pop(context, None) is not None and not lanes.owners:
                del self._lanes[size]

    def state(self) -> list[Any]:
        pairs = self._pool + [pair for lanes in self._lanes.values() for pair in lanes.arrays]
        return [array for pair in pairs for array in pair]


def _grouped(chunks: Sequence[Chunk], decoded: list[int], window: int | None) -> tuple[list[_Group], Any]:
    """Gives the groups, and where each token is among the results, which start with the `decoded` tokens'."""
    rows: dict[object, list[tuple[Chunk, np.ndarray]]] = {}
    for chunk, tokens in zip(
        chunks, end_to_end([chunk.length for chunk in chunks]) if chunks else (), strict=True
    ):
        rows.setdefault(chunk.row or chunk.context, []).append((chunk, tokens + len(decoded)))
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


def _row_attention(members: list[tuple[Chunk, np.ndarray]], window: int | None) -> tuple[Any, Any, Any]:
    """One row's queries, the slots that any of them sees, and which sees which: None if simply causal."""
    if len(members) == 1:
        ((chunk, tokens),) = members
        first, stop = chunk.prompt.visible_keys(chunk.start, chunk.length, window)
        if not first.any() and (stop - chunk.start == np.arange(1, chunk.length + 1)).all():
            return tokens, chunk.context.slots, None
    every = np.concatenate([chunk.context.slots for chunk, _ in members])
    slots = every[np.sort(np.unique(every, return_index=True)[1])]
    by_number, masks = np.argsort(slots), []
    for chunk, _ in members:
        own, (first, stop) = chunk.context.slots, chunk.prompt.visible_keys(chunk.start, chunk.length, window)
        places = np.full(len(slots), -1)  # of each slot in this chunk's sequence
        places[by_number[np.searchsorted(slots, own, sorter=by_number)]] = np.arange(len(own))
        masks.append((places >= first[:, None]) & (places < stop[:, None]))
    return np.concatenate([tokens for _, tokens in members]), slots, np.concatenate(masks)


class Lanes:
    """A sequence is copied in once. From then on each step writes one entry in place, and reads a view."""

    def __init__(self, layers: int, heads: Heads, dtype: Any) -> None:
        self.arrays = [[mx.zeros((0, heads.keys, 0, heads.dim), dtype) for _ in "kv"] for _ in range(layers)]
        self.owners: dict[CacheHandle, int] = {}

    def begin(self, chunks: Sequence[Chunk]) -> None:
        newcomers = [chunk for chunk in chunks if chunk.context not in self.owners]
        unused = sorted(set(range(len(self.owners) + len(newcomers))) - set(self.owners.values()))
        self.owners.update(zip((chunk.context for chunk in newcomers), unused, strict=False))
        seats = np.array([self.owners[chunk.context] for chunk in chunks])
        starts = np.array([chunk.start for chunk in chunks])
        length = self._resize(max(self.owners.values()) + 1, int(starts.max()) + 1)
        # An idle lane borrows the first query and sees one key, and its result is not read.
        order, self._stops = np.zeros(seats.max() + 1, int), np.ones(seats.max() + 1, int)
        order[seats], self._stops[seats] = np.arange(len(seats)), starts + 1
        self._seats, self._starts, self._order = mx.array(seats), mx.array(starts), mx.array(order)
        self._masks: dict[int | None, Any] = {}
        self._arriving = None
        if newcomers:
            # The whole lane is written, as a NaN left by another row would pass through any mask.
            slots = [
                np.pad(chunk.context.slots[:-1], (0, length - chunk.start), "edge") for chunk in newcomers
            ]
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


def attention(queries: Any, keys: Any, values: Any, heads: Heads, mask: Any) -> Any:
    if not heads.softcap:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=heads.scale, mask=mask)
    # The queries of a key head are stacked, so that no keys are copied.
    stacked = queries.shape[0], heads.keys, -1
    scores = queries.reshape(*stacked, heads.dim) @ keys.swapaxes(2, 3) * (heads.scale / heads.softcap)
    scores = mx.tanh(scores.reshape(*queries.shape[:3], -1)) * heads.softcap
    if isinstance(mask, str):
        mask = mx.tri(*scores.shape[2:], scores.shape[3] - scores.shape[2], dtype=mx.bool_)
    weights = mx.softmax(mx.where(mask, scores, -mx.inf), axis=-1, precise=True)
    return (weights.reshape(*stacked, keys.shape[2]) @ values).reshape(queries.shape)


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    """`x` is [token, head, dim], and the others [token, pair]."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    low, high = x[..., :pairs], x[..., pairs : 2 * pairs]
    return mx.concatenate([low * cos - high * sin, high * cos + low * sin, x[..., 2 * pairs :]], axis=-1)
