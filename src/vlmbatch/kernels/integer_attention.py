"""Two-way attention in integers, for vision towers that run in int8.

It has the shape of the float kernel, with four bytes in each word where the processor sums their
products exactly, and else two 16-bit numbers. A first launch rounds each head's keys and values;
the second rounds its queries, and its weights block by block.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from vlmbatch.kernels.arithmetic import Int8, Int16, peak_of
from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.functions import MASKED, ROUNDER, exp, polynomial, tile_product
from vlmbatch.kernels.kernel import KernelCode, kernel, stride
from vlmbatch.kernels.language import F32, I32, Pointer, Value, Variable
from vlmbatch.kernels.target import Target, host

_KEYS = 48  # in a block
_LENGTH = 32000.0  # of a query or a key in 16 bits: their product fits in 32
_LARGEST_VALUE = {4: 127.0, 2: 8191.0}  # by numbers in a word; a block's weighted values fit too
_HEIGHT = 6  # keys or channels in registers at once
# By numbers in a word: the largest weight, which for a byte leaves room for the series' error,
_LARGEST_WEIGHT = {4: 254.0, 2: 4096.0}
# and 2**x for |x| <= 1/2, within 2e-3 and 1e-4.
_POWER = {4: [1.0004431, 0.7034480, 0.2384289], 2: [0.9999280735, 0.6932609903, 0.2426111222, 0.0551716691]}


def attend_in_integers(
    qkv: np.ndarray, sequences: int, scale: float, target: Target | None = None
) -> np.ndarray:
    """Does the work of `attend_within` in integers. The heads' size must be even."""
    target = target or host()
    tokens, heads, dim = len(qkv), qkv.shape[1] // 3, qkv.shape[2]
    length, per_word = tokens // sequences, 4 if target.int8 == "vpdpbusd" and dim % 4 == 0 else 2
    padded, panels = -(-length // _KEYS) * _KEYS, -(-length // target.panel)
    words = 2 * padded * dim // per_word + 3 * padded + (padded // _KEYS + 1) * dim  # of one rounded head
    rounded, out = empty(sequences * heads, words), empty(tokens, heads * dim)
    arguments = qkv, stride(qkv), length, padded, rounded, stride(rounded)
    _round_heads(target, heads, dim, per_word)(sequences * heads, *arguments)
    _attend(target, heads, dim, per_word, scale)(sequences * heads * panels, *arguments, out)
    return out


class _RoundedHead:
    """Unpacks the arguments of both kernels. With `splits`, a task is one panel of a head's queries."""

    def __init__(self, code: KernelCode, heads: int, dim: int, per_word: int, splits: bool) -> None:
        self.code, self.dim, self.per_word, self.depth = code, dim, per_word, dim // per_word
        self.pieces = code.pieces(dim)
        self.arithmetic = Int8() if per_word == 4 else Int16()
        self.query_offset = self.arithmetic.input_offset(code.target)
        qkv, self.stride, self.length, self.padded = code.pointer(), *(code.integer() for _ in range(3))
        parts = (self.length + (code.target.panel - 1)) // code.target.panel if splits else code.value(1)
        index, self.part = code.task // parts, code.task % parts
        self.first_token, self.head = index // heads * self.length, index % heads
        self.queries, self.keys, self.values = (
            qkv + (self.first_token * self.stride + (self.head + part * heads) * dim) for part in range(3)
        )
        self.key_words = (code.pointer() + index * code.integer()).of(I32)  # [key, word of dims]
        self.value_words = self.key_words + self.padded * self.depth  # [word of keys, dim]
        self.key_starts = self.value_words + self.padded * self.depth  # they undo the queries' offset
        self.key_steps = (self.key_starts + self.padded).of(F32)
        self.key_biases = self.key_steps + self.padded  # they hide the keys past the last
        self.value_means = self.key_biases + self.padded
        self.value_steps = self.value_means + dim  # [block, dim]

    def store_rounded(self, vectors: list[Value], words: Pointer, offset: int = 0) -> tuple[Value, Value]:
        """Rounds a query or a key. Returns its step and the sum of its integers, in vectors of one lane."""
        code, element = self.code, self.arithmetic.element
        if self.per_word == 4:
            step = self.arithmetic.input_step(code, vectors)
        else:
            squares = reduce(lambda total, x: code.fma(x, x, total), vectors, code.vector(1e-30))
            step = code.math("sqrt", code.reduce(squares, Value.__add__)) / _LENGTH
        inverse, total = 1.0 / step, code.vector(0, I32)
        for vector, (at, mask) in zip(vectors, self.pieces, strict=True):
            rounded = code.fma(vector, inverse, ROUNDER + offset).bits_as(I32).convert("trunc", element)
            words.of(element).store(at, rounded, mask)
            total += rounded.convert("sext", I32)
        return step.shuffle([0]), code.reduce(total, Value.__add__).shuffle([0])


class _KeyValueRounding(_RoundedHead):
    """Emits the first kernel. Each key has a scale, as has each channel of the values in each block.

    Both lose their mean over the sequence first. The keys' changes no weight; the values' is added back.
    """

    def write(self) -> None:
        key_means, value_means = self.means(self.keys), self.means(self.values)
        for mean, (at, mask) in zip(value_means, self.pieces, strict=True):
            self.value_means.store(at, mean, mask)
        with self.code.loop(0, self.padded) as key:
            centred = self.centred(self.keys, key, key_means)
            step, total = self.store_rounded(centred, self.key_words + key * self.depth)
            self.key_steps.store(key, step)
            self.key_starts.store(key, total * -self.query_offset)
            self.key_biases[key] = self.code.select(key < self.length, self.code.value(0.0, F32), -math.inf)
        with self.code.loop(0, self.padded, _KEYS) as block:
            self.round_values(block, value_means)

    def means(self, rows: Pointer) -> list[Value]:
        totals = [Variable(self.code.vector(0.0)) for _ in self.pieces]
        with self.code.loop(0, self.length * self.stride, self.stride) as row:
            for total, (at, mask) in zip(totals, self.pieces, strict=True):
                rows.prefetch(row + self.stride * 16 + at)
                total.set(total.get() + rows.load(row + at, mask))
        return [total.get() / self.length.convert("sitofp", F32) for total in totals]

    def centred(self, rows: Pointer, index: Value, means: list[Value]) -> list[Value]:
        """Loads a row less the means. Rows past the end repeat the last one."""
        row = rows + self.code.minimum(index, self.length - 1) * self.stride
        return [vector - mean for vector, mean in zip(row.load_pieces(self.pieces), means, strict=True)]

    def round_values(self, block: Value, means: list[Value]) -> None:
        code, bits, largest = self.code, 32 // self.per_word, _LARGEST_VALUE[self.per_word]
        peaks = [Variable(code.vector(1e-20)) for _ in means]
        with code.loop(block, block + _KEYS) as key:
            for peak, vector in zip(peaks, self.centred(self.values, key, means), strict=True):
                peak.set(peak_of(code, [peak.get(), vector]))
        for peak, (at, mask) in zip(peaks, self.pieces, strict=True):
            self.value_steps.store(block // _KEYS * self.dim + at, peak.get() / largest, mask)
        factors = [largest / peak.get() for peak in peaks]
        with code.loop(block, block + _KEYS, self.per_word) as key:
            rows = [self.centred(self.values, key + place, means) for place in range(self.per_word)]
            for chunk, (at, mask) in enumerate(self.pieces):
                word = code.vector(0, I32)
                for place, row in enumerate(rows):
                    rounded = code.fma(row[chunk], factors[chunk], ROUNDER).bits_as(I32)
                    word += (rounded & 2**bits - 1) << bits * place
                self.value_words.store(key // self.per_word * self.dim + at, word, mask)


class _RoundedAttention(_RoundedHead):
    """Emits the second kernel. A task is one head, and as many queries as fill a panel."""

    def __init__(self, code: KernelCode, heads: int, dim: int, per_word: int) -> None:
        super().__init__(code, heads, dim, per_word, splits=True)
        self.width, self.columns = code.target.panel, range(0, code.target.panel, code.lanes)
        self.transposed = code.stack(I32, self.depth * self.width)
        self.scores, self.totals = code.stack(F32, _KEYS * self.width), code.stack(F32, dim * self.width)
        self.weights = self.scores.of(I32)  # each word takes the place of a score that has been read
        self.step, self.peak, self.mass, self.rescale, self.gain = (
            code.stack(F32, self.width) for _ in range(5)
        )

    def write(self, heads: int, scale: float) -> None:
        code, first = self.code, self.part * self.width
        out = code.pointer() + ((self.first_token + first) * heads + self.head) * self.dim
        self.load_queries(first, scale, out, heads)
        with code.loop(0, self.padded, _KEYS) as block:
            self.score(block)
            with code.loop(0, self.width, code.lanes) as offset:
                self.weigh(offset)
            self.gather(block)
        inverses = [1.0 / self.mass.load(column) for column in self.columns]
        with code.loop(0, self.dim) as channel:
            for column, inverse in zip(self.columns, inverses, strict=True):
                totals = self.totals + (channel * self.width + column)
                totals.store(0, code.fma(totals.load(), inverse, self.value_means[channel]))
        with code.loop(0, code.minimum(self.length - first, self.width)) as lane:
            for index in range(self.dim):
                out[lane * (heads * self.dim) + index] = self.totals[lane + index * self.width]

    def load_queries(self, first: Value, scale: float, out: Pointer, heads: int) -> None:
        code, words = self.code, self.code.stack(I32, self.depth)
        with code.loop(0, self.width) as lane:
            query = self.queries + code.minimum(first + lane, self.length - 1) * self.stride
            for at, _ in self.pieces:
                query.prefetch(self.stride * 8 + at)
                out.prefetch(lane * (heads * self.dim) + at)
            step, _ = self.store_rounded(query.load_pieces(self.pieces), words, self.query_offset)
            self.step.store(lane, step * scale)
            for index in range(self.depth):
                self.transposed[lane + index * self.width] = words[index]
        with code.loop(0, self.dim * self.width, code.lanes) as offset:
            self.totals.store(offset, code.vector(0.0))
        for column in self.columns:
            self.peak.store(column, code.vector(MASKED))
            self.mass.store(column, code.vector(0.0))

    def multiply(
        self, starts: list[Value], depth: int, words: Callable[[Value], list[Value]], panel: Pointer
    ) -> list[list[Value]]:
        """Multiplies a row of words for each start by the panel, and returns the sums as floats."""
        code = self.code

        def multiply_add(word: Value, vector: Value, total: Value) -> Value:
            return self.arithmetic.multiply_add(code, total, vector, word)

        tile = [[start.broadcast(code.lanes)] * len(self.columns) for start in starts]
        totals = tile_product(tile, depth, words, panel, multiply_add)
        return [[total.convert("sitofp", F32) for total in row] for row in totals]

    def score(self, block: Value) -> None:
        code, depth = self.code, self.depth
        with code.loop(0, _KEYS, _HEIGHT) as first:
            key = block + first
            words, starts = self.key_words + key * depth, [self.key_starts[key + n] for n in range(_HEIGHT)]
            scores = self.multiply(starts, depth, partial(_column, words, 1, depth, _HEIGHT), self.transposed)
            for row, vectors in enumerate(scores):
                step, bias = self.key_steps[key + row], self.key_biases[key + row]
                for column, vector in zip(self.columns, vectors, strict=True):
                    self.scores.store((first + row) * self.width + column, code.fma(vector, step, bias))

    def weigh(self, column: Value) -> None:
        """Rounds the weights against the block's own peak, so that a higher one elsewhere zeroes none."""
        code, scores, step = self.code, self.scores + column, self.step.load(column)
        rows = [scores.load(row * self.width) for row in range(_KEYS)]
        while len(rows) > 1:
            rows = [*rows[2:], code.maximum(*rows[:2])]
        own_peak, slope, top = rows[0] * step, step / math.log(2), math.log2(_LARGEST_WEIGHT[self.per_word])
        shifts = range(0, 32, 32 // self.per_word)
        ones, mass = code.vector(sum(1 << shift for shift in shifts), I32), Variable(code.vector(0, I32))
        rounder = code.vector(ROUNDER).bits_as(I32)
        with code.loop(0, _KEYS // self.per_word) as index:
            word = code.vector(0, I32)
            for place, shift in enumerate(shifts):
                below = scores.load((index * self.per_word + place) * self.width) - rows[0]
                weight = self.power(code.fma(below, slope, top))
                word += (weight + ROUNDER).bits_as(I32) << shift
            word -= sum(rounder << shift for shift in shifts)
            self.weights.store(index * self.width + column, word)
            mass.set(self.arithmetic.multiply_add(code, mass.get(), word, ones))
        peak = code.maximum(own_peak, self.peak.load(column))
        rescale, gain = exp(code, self.peak.load(column) - peak), exp(code, own_peak - peak)
        self.mass.store(
            column, code.fma(self.mass.load(column), rescale, mass.get().convert("sitofp", F32) * gain)
        )
        for pointer, value in ((self.peak, peak), (self.rescale, rescale), (self.gain, gain)):
            pointer.store(column, value)

    def power(self, x: Value) -> Value:
        """Computes 2**x, but never so small that the exponent wraps around."""
        x = self.code.maximum(x, -2.0)
        shifted = x + ROUNDER
        series: Value = polynomial(self.code, x - (shifted - ROUNDER), _POWER[self.per_word])
        return (series.bits_as(I32) + (shifted.bits_as(I32) << 23)).bits_as(F32)

    def gather(self, block: Value) -> None:
        code, words = self.code, self.value_words + block * self.depth
        steps = self.value_steps + block // _KEYS * self.dim
        for first, height in code.strips(self.dim, _HEIGHT):
            channels = partial(_column, words + first, self.dim, 1, height)
            sums = self.multiply(
                [code.value(0, I32)] * height, _KEYS // self.per_word, channels, self.weights
            )
            for row, vectors in enumerate(sums):
                totals, step = self.totals + (first + row) * self.width, steps[first + row]
                for column, vector in zip(self.columns, vectors, strict=True):
                    before = totals.load(column) * self.rescale.load(column)
                    totals.store(column, code.fma(vector * step, self.gain.load(column), before))


def _column(words: Pointer, step_stride: int, row_stride: int, height: int, step: Value) -> list[Value]:
    return [words[step * step_stride + row * row_stride] for row in range(height)]


@kernel
def _round_heads(code: KernelCode, heads: int, dim: int, per_word: int) -> None:
    _KeyValueRounding(code, heads, dim, per_word, splits=False).write()


@kernel
def _attend(code: KernelCode, heads: int, dim: int, per_word: int, scale: float) -> None:
    _RoundedAttention(code, heads, dim, per_word).write(heads, scale)
