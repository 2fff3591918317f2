"""Attention in one pass, with a running softmax and no matrix of scores.

Keys and values are read from wherever their slots are, so sequences of any length share a launch,
and share cached prefixes. There is one kernel for prefill and one for decode.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.functions import MASKED, exp, scalars_of, soft_capped, tile_product
from vlmbatch.kernels.integer_attention import attend_in_integers
from vlmbatch.kernels.kernel import KernelCode, kernel, stride
from vlmbatch.kernels.language import F16, F32, I32, I64, Pointer, Value, Variable
from vlmbatch.kernels.matmul import is_fast
from vlmbatch.kernels.target import Target, host

_KEYS = 48  # in a block; blocks start at the sequence's first key, so chunking changes no sum
_DECODE_KEYS = 64  # in a block of the decode kernel


class AttentionPlan:
    """Says which keys each query sees, and splits the work into tasks.

    Sequence n has the next `counts[n]` queries, and its keys are at `slots[n]`. Of those, query q
    sees the ones from `first[q]` up to `stop[q]`. `group` query heads share a key head.

    The first `generating` queries use the decode kernel, whether drafted or not. A prompt's chunk
    of one token does not: that kernel rounds differently, and chunks depend on the other rows.
    """

    def __init__(
        self,
        counts: Sequence[int],
        slots: Sequence[np.ndarray],
        first: np.ndarray,
        stop: np.ndarray,
        group: int,
        target: Target | None = None,
        generating: int = 0,
    ) -> None:
        self.target, self.group = target or host(), group
        self.slots = np.concatenate(slots).astype(np.int64, copy=False)
        self.first, self.stop = first.astype(np.int32), stop.astype(np.int32)
        tasks: dict[int, list[tuple[int, ...]]] = {}  # by the vectors that queries fill; 0 if generating
        query = slot = 0
        for count, own in zip(counts, slots, strict=True):
            start, end = query * group, (query + count) * group
            while start < end:
                if query < generating:
                    vectors, width = 0, _decoded_together(group)
                else:
                    vectors = 1 if end - start <= 2 * self.target.lanes else self.target.vectors
                    width = min(vectors * self.target.lanes, end - start)
                tasks.setdefault(vectors, []).append((start, width, slot))
                start += width
            query, slot = query + count, slot + len(own)
        self.tasks = {vectors: np.array(rows, np.int64) for vectors, rows in tasks.items()}


def _decoded_together(group: int) -> int:
    """Gives the number of query heads that share each load of a key. More would not fit in the registers."""
    return next(count for count in (4, 3, 2, 1) if group % count == 0)


def attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    plan: AttentionPlan,
    scale: float,
    softcap: float = 0.0,
) -> np.ndarray:
    """Takes queries [token, head, dim], keys and values [head, slot, dim]. Returns [token, head * dim].

    The keys and values may be halves.
    """
    tokens, heads, dim = queries.shape
    out = empty(tokens, heads * dim)
    arrays = [part for array in (queries, keys, values) for part in (array, stride(array), stride(array, 1))]
    for vectors, tasks in plan.tasks.items():
        run = _attend(plan.target, vectors, dim, heads, plan.group, keys.itemsize == 2, scale, softcap)
        run(len(tasks) * len(keys), tasks, len(tasks), plan.slots, plan.first, plan.stop, *arrays, out)
    return out


def attend_within(qkv: np.ndarray, sequences: int, scale: float, arithmetic: str) -> np.ndarray:
    """Attends both ways within equally long sequences, from [token, 3 * head, dim] to [token, head * dim]."""
    if arithmetic == "int8" and qkv.shape[2] % 2 == 0 and is_fast("int16"):
        return attend_in_integers(qkv, sequences, scale)
    tokens, length = len(qkv), len(qkv) // sequences
    slots = list(np.arange(tokens).reshape(sequences, length))
    plan = AttentionPlan([length] * sequences, slots, np.zeros(tokens), np.full(tokens, length), 1)
    queries, keys, values = np.split(qkv, 3, axis=1)
    return attend(queries, keys.swapaxes(0, 1), values.swapaxes(0, 1), plan, scale)


class _FloatAttention:
    """Unpacks `attend`'s launch arguments. A task is one key head and some (query, head) pairs."""

    def __init__(self, code: KernelCode, dim: int, heads: int, group: int, in_halves: bool) -> None:
        self.code, self.dim, self.heads, self.group = code, dim, heads, group
        self.pieces, self.line, element = code.pieces(dim), *((32, F16) if in_halves else (16, F32))
        tasks, count, slots = code.pointer(I64), code.integer(), code.pointer(I64)
        self.first, self.stop = code.pointer(I32), code.pointer(I32)
        self.head, task = code.task // count, tasks + code.task % count * 3
        self.start, self.used, self.slots = task[0], task[1], slots + task[2]
        self.queries, self.token_stride, self.head_stride = code.pointer(), code.integer(), code.integer()
        self.keys, self.key_stride = code.pointer(element) + self.head * code.integer(), code.integer()
        self.values, self.value_stride = code.pointer(element) + self.head * code.integer(), code.integer()
        self.out = code.pointer()

    def locate(self, index: Value | int) -> tuple[Value, Pointer, Pointer]:
        """Returns the token, the query and the output of one of the task's pairs."""
        pair = self.start + index
        token, head = pair // self.group, self.head * self.group + pair % self.group
        query = self.queries + (token * self.token_stride + head * self.head_stride)
        return token, query, self.out + (token * self.heads + head) * self.dim

    def prefetch(self, vector: Pointer) -> None:
        for at in range(0, self.dim, self.line):
            vector.prefetch(at)


class _PrefillAttention(_FloatAttention):
    """Emits the prefill kernel, in which each vector lane holds a query."""

    def __init__(
        self, code: KernelCode, vectors: int, dim: int, heads: int, group: int, in_halves: bool
    ) -> None:
        super().__init__(code, dim, heads, group, in_halves)
        self.width = vectors * code.lanes
        self.columns = range(0, self.width, code.lanes)
        self.height = 8 if vectors == 1 else 6
        self.transposed, self.totals = code.stack(F32, dim * self.width), code.stack(F32, dim * self.width)
        self.scores = code.stack(F32, _KEYS * self.width)
        self.block_keys, self.block_values = (code.stack(F32, _KEYS * dim) for _ in range(2))
        self.peak, self.mass, self.rescale = (code.stack(F32, self.width) for _ in range(3))
        self.lane_first, self.lane_stop = code.stack(I32, self.width), code.stack(I32, self.width)

    def write(self, scale: float, softcap: float) -> None:
        code = self.code
        first, stop, all_first, all_stop = self.load_queries(scale)
        with code.loop(first // _KEYS * _KEYS, stop, _KEYS) as block:
            count = code.minimum(stop - block, _KEYS)
            self.score(block, count, stop, softcap)
            with code.when(code.select(block < all_first, code.value(0), all_stop) < block + count):
                self.mask(block, count)
            self.weigh(count)
            self.gather(count)
        with code.loop(0, self.used) as lane:
            out, inverse = self.locate(lane)[2], 1.0 / self.mass[lane]
            with code.loop(0, self.dim) as index:
                out[index] = self.totals[index * self.width + lane] * inverse

    def load_queries(self, scale: float) -> list[Value]:
        """Transposes the queries. Returns the range of keys that any of them sees, and that all see."""
        code = self.code
        bounds = [Variable(code.value(start)) for start in (2**31, 0, 0, 2**31)]
        with code.loop(0, self.dim * self.width, code.lanes) as at:
            self.transposed.store(at, code.vector(0.0))
            self.totals.store(at, code.vector(0.0))
        for column in self.columns:
            self.peak.store(column, code.vector(MASKED / 2))
            self.mass.store(column, code.vector(0.0))
            self.lane_first.store(column, code.vector(0, I32))
            self.lane_stop.store(column, code.vector(0, I32))
        with code.loop(0, self.used) as lane:
            token, query, _ = self.locate(lane)
            self.lane_first[lane], self.lane_stop[lane] = self.first[token], self.stop[token]
            seen = [edge[token].convert("sext", I64) for edge in (self.first, self.stop)] * 2
            picks = (code.minimum, code.maximum, code.maximum, code.minimum)
            for bound, pick, edge in zip(bounds, picks, seen, strict=True):
                bound.set(pick(bound.get(), edge))
            with code.loop(0, self.dim) as index:
                self.transposed[index * self.width + lane] = query[index] * scale
        return [bound.get() for bound in bounds]

    def multiply(
        self, height: int, depth: Value | int, numbers: Callable[[Value], list[Value]], panel: Pointer
    ) -> list[list[Value]]:
        zeros = [[self.code.vector(0.0)] * len(self.columns)] * height
        return tile_product(zeros, depth, numbers, panel, self.code.fma)

    def fetch(self, block: Value, key: Value, count: Value, stop: Value) -> None:
        """Copies one of the block's keys, and its value, as floats. Those past the end repeat the last."""
        code = self.code
        slot = self.slots[block + code.minimum(key, count - 1)]
        later = self.slots[code.minimum(block + key + 2 * self.height, stop - 1)]
        for cache, step, copies in (
            (self.keys, self.key_stride, self.block_keys),
            (self.values, self.value_stride, self.block_values),
        ):
            self.prefetch(cache + later * step)
            for at, mask in self.pieces:
                copies.store(key * self.dim + at, cache.load_floats(slot * step + at, mask), mask)

    def score(self, block: Value, count: Value, stop: Value, softcap: float) -> None:
        code = self.code
        with code.loop(0, count, self.height) as first:
            with code.loop(first, first + self.height) as key:
                self.fetch(block, key, count, stop)
            keys = self.block_keys + first * self.dim
            scores = self.multiply(
                self.height, self.dim, partial(scalars_of, keys, 1, self.dim, self.height), self.transposed
            )
            for row, vectors in enumerate(scores):
                for column, vector in zip(self.columns, vectors, strict=True):
                    self.scores.store((first + row) * self.width + column, soft_capped(code, vector, softcap))

    def mask(self, block: Value, count: Value) -> None:
        code = self.code
        with code.loop(0, count) as row:
            key, scores = (block + row).convert("trunc", I32), self.scores + row * self.width
            for column in self.columns:
                seen = (self.lane_first.load(column) <= key) & (self.lane_stop.load(column) > key)
                scores.store(column, code.select(seen, scores.load(column), MASKED))

    def weigh(self, count: Value) -> None:
        """Turns the block's scores into weights, and stores the factor that rescales the earlier blocks."""
        code = self.code
        peaks = [Variable(self.peak.load(column)) for column in self.columns]
        with code.loop(0, count * self.width, self.width) as row:
            for peak, column in zip(peaks, self.columns, strict=True):
                peak.set(code.maximum(peak.get(), self.scores.load(row + column)))
        masses = []
        for peak, column in zip(peaks, self.columns, strict=True):
            rescale = exp(code, self.peak.load(column) - peak.get())
            self.rescale.store(column, rescale)
            self.peak.store(column, peak.get())
            masses.append(Variable(self.mass.load(column) * rescale))
        with code.loop(0, count * self.width, self.width) as row:
            for peak, mass, column in zip(peaks, masses, self.columns, strict=True):
                weight = exp(code, self.scores.load(row + column) - peak.get())
                self.scores.store(row + column, weight)
                mass.set(mass.get() + weight)
        for mass, column in zip(masses, self.columns, strict=True):
            self.mass.store(column, mass.get())

    def gather(self, count: Value) -> None:
        code = self.code
        for first, height in code.strips(self.dim, self.height):
            channels = partial(scalars_of, self.block_values + first, self.dim, 1, height)
            for row, vectors in enumerate(self.multiply(height, count, channels, self.scores)):
                totals = self.totals + (first + row) * self.width
                for column, vector in zip(self.columns, vectors, strict=True):
                    totals.store(column, code.fma(totals.load(column), self.rescale.load(column), vector))


class _DecodeAttention(_FloatAttention):
    """Emits the decode kernel. A token's queries would fill few lanes, so the lanes hold a head's channels.

    Memory stays busy: scoring a key prefetches its value, and gathering a value the next block's key.
    """

    def __init__(self, code: KernelCode, dim: int, heads: int, group: int, in_halves: bool) -> None:
        super().__init__(code, dim, heads, group, in_halves)
        token, self.queries, self.out = self.locate(0)
        self.first_key, self.stop_key = (edge[token].convert("sext", I64) for edge in (self.first, self.stop))
        self.count = _decoded_together(group)
        self.peaks, self.masses, self.rescales = (code.stack(F32, self.count * code.lanes) for _ in range(3))
        self.scores = code.stack(F32, self.count * _DECODE_KEYS)  # [query, key], and then their weights

    def write(self, scale: float, softcap: float) -> None:
        code, lanes = self.code, self.code.lanes
        with code.loop(self.first_key, code.minimum(self.first_key + _DECODE_KEYS, self.stop_key)) as key:
            self.prefetch(self.keys + self.slots[key] * self.key_stride)
        with code.loop(0, self.count) as query:
            self.peaks.store(query * lanes, code.vector(MASKED / 2))
            self.masses.store(query * lanes, code.vector(0.0))
            for at, mask in self.pieces:
                self.out.store(query * self.dim + at, code.vector(0.0), mask)
        with code.loop(self.first_key, self.stop_key, _DECODE_KEYS) as block:
            keys = code.minimum(self.stop_key - block, _DECODE_KEYS)
            self.score(block, keys, scale, softcap)
            with code.loop(0, self.count) as query:
                self.weigh(query, keys)
            for first in range(0, len(self.pieces), code.target.vectors):
                self.gather(block, keys, self.pieces[first : first + code.target.vectors])
        with code.loop(0, self.count) as query:
            out = self.out + query * self.dim
            inverse = 1.0 / code.reduce(self.masses.load(query * lanes), Value.__add__)
            for at, mask in self.pieces:
                out.store(at, out.load(at, mask) * inverse, mask)

    def slot(self, key: Value) -> Value:
        """Returns a key's slot. Keys past the end repeat the last one."""
        return self.slots[self.code.minimum(key, self.stop_key - 1)]

    def score(self, block: Value, keys: Value, scale: float, softcap: float) -> None:
        """Adds up the lanes of four keys' products as they come, and the rest for a vector of keys."""
        code, lanes = self.code, self.code.lanes
        queries = [(self.queries + self.head_stride * n).load_pieces(self.pieces) for n in range(self.count)]
        partly = code.stack(F32, self.count * _DECODE_KEYS // 4 * lanes)  # [query, four keys, lane]
        with code.loop(0, (keys + (lanes - 1)) // lanes * lanes, 4) as first:
            products = [self.products(self.slot(block + first + key), queries) for key in range(4)]
            for head, own in enumerate(zip(*products, strict=True)):
                partly.store((first + head * _DECODE_KEYS) // 4 * lanes, _folded(list(own), 1))
        with code.loop(0, keys, lanes) as first, code.loop(0, self.count) as query:
            place = query * _DECODE_KEYS + first
            sums = _folded([partly.load((place // 4 + n) * lanes) for n in range(lanes // 4)], 4)
            scores = soft_capped(code, sums * scale, softcap)
            self.scores.store(place, code.select(code.first_lanes(keys - first), scores, MASKED))

    def products(self, slot: Value, queries: list[list[Value]]) -> list[Value]:
        self.prefetch(self.values + slot * self.value_stride)
        key = (self.keys + slot * self.key_stride).load_pieces(self.pieces)
        totals = [own[0] * key[0] for own in queries]
        for at in range(1, len(key)):
            totals = [
                self.code.fma(own[at], key[at], total) for own, total in zip(queries, totals, strict=True)
            ]
        return totals

    def weigh(self, query: Value, keys: Value) -> None:
        """Turns a query's scores into weights, and stores the factor that rescales the earlier blocks."""
        code, place, scores = self.code, query * self.code.lanes, self.scores + query * _DECODE_KEYS
        peaks = Variable(self.peaks.load(place))
        with code.loop(0, keys, code.lanes) as first:
            peaks.set(code.maximum(peaks.get(), scores.load(first)))
        peak = code.reduce(peaks.get(), code.maximum)
        rescale = exp(code, self.peaks.load(place) - peak)
        mass = Variable(self.masses.load(place) * rescale)
        with code.loop(0, keys, code.lanes) as first:
            scores.store(first, weights := exp(code, scores.load(first) - peak))
            mass.set(mass.get() + weights)
        for pointer, value in ((self.peaks, peak), (self.rescales, rescale), (self.masses, mass.get())):
            pointer.store(place, value)

    def gather(self, block: Value, keys: Value, pieces: list[tuple[int, Value | None]]) -> None:
        code, outs = self.code, [self.out + query * self.dim for query in range(self.count)]
        totals = [
            [Variable(total * self.rescales[query * code.lanes]) for total in out.load_pieces(pieces)]
            for query, out in enumerate(outs)
        ]
        with code.loop(0, keys) as key:
            if pieces[0][0] == 0:
                self.prefetch(self.keys + self.slot(block + key + _DECODE_KEYS) * self.key_stride)
            value = (self.values + self.slots[block + key] * self.value_stride).load_pieces(pieces)
            for query, own in enumerate(totals):
                weight = self.scores[key + query * _DECODE_KEYS]
                for total, vector in zip(own, value, strict=True):
                    total.set(code.fma(vector, weight, total.get()))
        for out, own in zip(outs, totals, strict=True):
            for total, (at, mask) in zip(own, pieces, strict=True):
                out.store(at, total.get(), mask)


def _folded(vectors: list[Value], unit: int) -> Value:
    """Adds up neighbouring runs of `unit` lanes, so that two vectors fit in one, until one is left.

    Single lanes stay within their four, as that is the quicker shuffle.
    """
    lanes = vectors[0].lanes
    span = 4 if unit == 1 else lanes
    both = [[*range(at, at + span), *range(lanes + at, lanes + at + span)] for at in range(0, lanes, span)]
    even, odd = ([lane for own in both for lane in own if lane // unit % 2 == half] for half in range(2))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(even, right) + left.shuffle(odd, right) for left, right in pairs]
    return vectors[0]


@kernel
def _attend(
    code: KernelCode,
    vectors: int,
    dim: int,
    heads: int,
    group: int,
    in_halves: bool,
    scale: float,
    softcap: float,
) -> None:
    if vectors:
        _PrefillAttention(code, vectors, dim, heads, group, in_halves).write(scale, softcap)
    else:
        _DecodeAttention(code, dim, heads, group, in_halves).write(scale, softcap)
