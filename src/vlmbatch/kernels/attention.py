"""Attention in one pass, with a running softmax and no matrix of scores.

Queries lie across the vector lanes, and keys and values are read one number at a time from
wherever their slots are. So sequences of any length share a launch, and share cached prefixes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.decode_attention import attend_to_generate
from vlmbatch.kernels.functions import HIDDEN, capped, exp
from vlmbatch.kernels.integer_attention import attend_in_integers
from vlmbatch.kernels.kernel import KernelCode, kernel, stride
from vlmbatch.kernels.language import F32, I32, I64, Pointer, Value, Variable
from vlmbatch.kernels.target import Target, host
from vlmbatch.kernels.trial import is_fast

_KEYS = 48  # in a block; blocks start at the sequence's first key, so chunking changes no sum


class Layout:
    """Which keys each query sees.

    Sequence n has the next `counts[n]` queries, and its keys are at `slots[n]`. Of those, query q
    sees the ones from `first[q]` up to `stop[q]`. `group` query heads share a key head.

    The first `generating` sequences have one query each, and a kernel of their own. A prompt's chunk
    of one token does not count: that kernel rounds otherwise, and chunks depend on the other rows.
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
                    vectors, width = 0, group
                else:
                    vectors = 1 if end - start <= 2 * self.target.lanes else self.target.vectors
                    width = min(vectors * self.target.lanes, end - start)
                tasks.setdefault(vectors, []).append((start, width, slot))
                start += width
            query, slot = query + count, slot + len(own)
        self.tasks = {vectors: np.array(rows, np.int64) for vectors, rows in tasks.items()}


def attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    layout: Layout,
    scale: float,
    softcap: float = 0.0,
) -> np.ndarray:
    """Queries are [token, head, dim], keys and values [head, slot, dim]; gives [token, head * dim]."""
    tokens, heads, dim = queries.shape
    out = empty(tokens, heads * dim)
    arrays = [part for array in (queries, keys, values) for part in (array, stride(array), stride(array, 1))]
    target, shape = layout.target, (dim, heads, layout.group, scale, softcap)
    for vectors, tasks in layout.tasks.items():
        run = _attend(target, vectors, *shape) if vectors else attend_to_generate(target, *shape)
        run(len(tasks) * len(keys), tasks, len(tasks), layout.slots, layout.first, layout.stop, *arrays, out)
    return out


def attend_within(qkv: np.ndarray, sequences: int, scale: float, arithmetic: str) -> np.ndarray:
    """Two-way attention inside equally long sequences, from [token, 3 * head, dim] to [token, head * dim]."""
    if arithmetic == "int8" and qkv.shape[2] % 2 == 0 and is_fast("int16"):
        return attend_in_integers(qkv, sequences, scale)
    tokens, length = len(qkv), len(qkv) // sequences
    slots = list(np.arange(tokens).reshape(sequences, length))
    layout = Layout([length] * sequences, slots, np.zeros(tokens), np.full(tokens, length), 1)
    queries, keys, values = np.split(qkv, 3, axis=1)
    return attend(queries, keys.swapaxes(0, 1), values.swapaxes(0, 1), layout, scale)


class _Task:
    """Writes the kernel. A task is one key head and up to `width` (query, head) pairs of one sequence."""

    def __init__(self, code: KernelCode, vectors: int, dim: int, group: int) -> None:
        self.code, self.dim, self.group = code, dim, group
        self.width = vectors * code.lanes
        self.columns = range(0, self.width, code.lanes)
        self.height = 8 if vectors == 1 else 6
        tasks, count, slots = code.pointer(I64), code.integer(), code.pointer(I64)
        self.first, self.stop = code.pointer(I32), code.pointer(I32)
        self.head, task = code.task // count, tasks + code.task % count * 3
        self.start, self.used, self.slots = task[0], task[1], slots + task[2]
        self.queries, self.token_stride, self.head_stride = code.pointer(), code.integer(), code.integer()
        self.keys, self.key_stride = code.pointer() + self.head * code.integer(), code.integer()
        self.values, self.value_stride = code.pointer() + self.head * code.integer(), code.integer()
        self.out = code.pointer()
        self.across, self.totals = code.stack(F32, dim * self.width), code.stack(F32, dim * self.width)
        self.scores = code.stack(F32, _KEYS * self.width)
        self.peak, self.mass, self.fade = (code.stack(F32, self.width) for _ in range(3))
        self.lane_first, self.lane_stop = code.stack(I32, self.width), code.stack(I32, self.width)

    def write(self, heads: int, scale: float, softcap: float) -> None:
        code = self.code
        first, stop, all_first, all_stop = self.load_queries(scale)
        with code.loop(first // _KEYS * _KEYS, stop, _KEYS) as block:
            count = code.minimum(stop - block, _KEYS)
            self.score(block, count, stop, softcap)
            with code.when(code.select(block < all_first, code.value(0), all_stop) < block + count):
                self.hide(block, count)
            self.weigh(count)
            self.gather(block, count)
        with code.loop(0, self.used) as lane:
            token, head = self.place(lane)
            out, inverse = self.out + (token * heads + head) * self.dim, 1.0 / self.mass[lane]
            with code.loop(0, self.dim) as index:
                out[index] = self.totals[index * self.width + lane] * inverse

    def place(self, lane: Value) -> tuple[Value, Value]:
        pair = self.start + lane
        return pair // self.group, self.head * self.group + pair % self.group

    def load_queries(self, scale: float) -> list[Value]:
        """Lays the queries across the lanes; gives the keys that any of them sees, and that all do."""
        code = self.code
        bounds = [Variable(code.value(start)) for start in (2**31, 0, 0, 2**31)]
        with code.loop(0, self.dim * self.width, code.lanes) as at:
            self.across.store(at, code.vector(0.0))
            self.totals.store(at, code.vector(0.0))
        for column in self.columns:
            self.peak.store(column, code.vector(HIDDEN / 2))
            self.mass.store(column, code.vector(0.0))
            self.lane_first.store(column, code.vector(0, I32))
            self.lane_stop.store(column, code.vector(0, I32))
        with code.loop(0, self.used) as lane:
            token, head = self.place(lane)
            self.lane_first[lane], self.lane_stop[lane] = self.first[token], self.stop[token]
            seen = [edge[token].convert("sext", I64) for edge in (self.first, self.stop)] * 2
            picks = (code.minimum, code.maximum, code.maximum, code.minimum)
            for bound, pick, edge in zip(bounds, picks, seen, strict=True):
                bound.set(pick(bound.get(), edge))
            query = self.queries + (token * self.token_stride + head * self.head_stride)
            with code.loop(0, self.dim) as index:
                self.across[index * self.width + lane] = query[index] * scale
        return [bound.get() for bound in bounds]

    def multiply(
        self, height: int, depth: Value | int, numbers: Callable[[Value], list[Value]], panel: Pointer
    ) -> list[list[Value]]:
        """The sum over `depth` steps of `height` numbers times a row of the panel."""
        code = self.code
        totals = [[Variable(code.vector(0.0)) for _ in self.columns] for _ in range(height)]
        with code.loop(0, depth) as step:
            vectors = [panel.load(step * self.width + column) for column in self.columns]
            for row, number in zip(totals, numbers(step), strict=True):
                spread = number.spread(code.lanes)
                for total, vector in zip(row, vectors, strict=True):
                    total.set(code.fma(spread, vector, total.get()))
        return [[total.get() for total in row] for row in totals]

    def score(self, block: Value, count: Value, stop: Value, softcap: float) -> None:
        code = self.code
        with code.loop(0, count, self.height) as first:
            slots = [self.slots[block + code.minimum(first + row, count - 1)] for row in range(self.height)]
            keys = [self.keys + slot * self.key_stride for slot in slots]
            for slot in slots:
                for line in range(0, self.dim, 16):
                    self.values.prefetch(slot * self.value_stride + line)
            for row in range(self.height):
                later = self.slots[code.minimum(block + first + (row + 2 * self.height), stop - 1)]
                for line in range(0, self.dim, 16):
                    self.keys.prefetch(later * self.key_stride + line)
            scores = self.multiply(
                self.height, self.dim, lambda index: [key[index] for key in keys], self.across
            )
            for row, vectors in enumerate(scores):
                for column, vector in zip(self.columns, vectors, strict=True):
                    self.scores.store((first + row) * self.width + column, capped(code, vector, softcap))

    def hide(self, block: Value, count: Value) -> None:
        code = self.code
        with code.loop(0, count) as row:
            key, scores = (block + row).convert("trunc", I32), self.scores + row * self.width
            for column in self.columns:
                seen = (self.lane_first.load(column) <= key) & (self.lane_stop.load(column) > key)
                scores.store(column, code.select(seen, scores.load(column), HIDDEN))

    def weigh(self, count: Value) -> None:
        """Turns the block's scores into weights, and notes how much the earlier blocks' fade."""
        code = self.code
        peaks = [Variable(self.peak.load(column)) for column in self.columns]
        with code.loop(0, count * self.width, self.width) as row:
            for peak, column in zip(peaks, self.columns, strict=True):
                peak.set(code.maximum(peak.get(), self.scores.load(row + column)))
        masses = []
        for peak, column in zip(peaks, self.columns, strict=True):
            fade = exp(code, self.peak.load(column) - peak.get())
            self.fade.store(column, fade)
            self.peak.store(column, peak.get())
            masses.append(Variable(self.mass.load(column) * fade))
        with code.loop(0, count * self.width, self.width) as row:
            for peak, mass, column in zip(peaks, masses, self.columns, strict=True):
                weight = exp(code, self.scores.load(row + column) - peak.get())
                self.scores.store(row + column, weight)
                mass.set(mass.get() + weight)
        for mass, column in zip(masses, self.columns, strict=True):
            self.mass.store(column, mass.get())

    def gather(self, block: Value, count: Value) -> None:
        code = self.code

        def add(first: Value | int, height: int) -> None:
            def numbers(key: Value) -> list[Value]:
                value = self.values + first + self.slots[block + key] * self.value_stride
                return [value[row] for row in range(height)]

            for row, vectors in enumerate(self.multiply(height, count, numbers, self.scores)):
                totals = self.totals + (first + row) * self.width
                for column, vector in zip(self.columns, vectors, strict=True):
                    totals.store(column, code.fma(totals.load(column), self.fade.load(column), vector))

        whole = self.dim - self.dim % self.height
        with code.loop(0, whole, self.height) as first:
            add(first, self.height)
        if whole < self.dim:
            add(whole, self.dim - whole)


@kernel
def _attend(
    code: KernelCode, vectors: int, dim: int, heads: int, group: int, scale: float, softcap: float
) -> None:
    _Task(code, vectors, dim, group).write(heads, scale, softcap)
