"""Two-way attention in integers, for vision towers that run in int8.

It has the shape of the float kernel, with four bytes in each word where the processor sums their
products exactly, and else two 16-bit numbers. A first launch rounds each head's keys and values;
the second rounds its queries, and its weights block by block.
"""

import math
from collections.abc import Callable

import numpy as np

from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.functions import HIDDEN, ROUNDER, exp, polynomial
from vlmbatch.kernels.kernel import KernelCode, kernel, stride
from vlmbatch.kernels.language import F32, I32, Pointer, Value, Variable
from vlmbatch.kernels.rounded_heads import KEYS, Head, round_heads, words_of_head
from vlmbatch.kernels.target import Target, host

_HEIGHT = 6  # keys or channels in registers at once
# By numbers in a word: the largest weight, which for a byte leaves room for the series' error,
_LARGEST_WEIGHT = {4: 254.0, 2: 4096.0}
# and 2**x for |x| <= 1/2, within 2e-3 and 1e-4.
_POWER = {4: [1.0004431, 0.7034480, 0.2384289], 2: [0.9999280735, 0.6932609903, 0.2426111222, 0.0551716691]}


def attend_in_integers(
    qkv: np.ndarray, sequences: int, scale: float, target: Target | None = None
) -> np.ndarray:
    """From [token, 3 * head, dim], in equally long sequences, to [token, head * dim]. `dim` is even."""
    target = target or host()
    tokens, heads, dim = len(qkv), qkv.shape[1] // 3, qkv.shape[2]
    length, per_word = tokens // sequences, 4 if target.int8 == "vpdpbusd" and dim % 4 == 0 else 2
    padded, panels = -(-length // KEYS) * KEYS, -(-length // target.panel)
    rounded, out = empty(sequences * heads, words_of_head(padded, dim, per_word)), empty(tokens, heads * dim)
    arguments = qkv, stride(qkv), length, padded, rounded, stride(rounded)
    round_heads(target, heads, dim, per_word)(sequences * heads, *arguments)
    _attend(target, heads, dim, per_word, scale)(sequences * heads * panels, *arguments, out)
    return out


class _Task(Head):
    """One head, and as many queries as lie across a panel."""

    def __init__(self, code: KernelCode, heads: int, dim: int, per_word: int) -> None:
        super().__init__(code, heads, dim, per_word, splits=True)
        self.width, self.columns = code.target.panel, range(0, code.target.panel, code.lanes)
        self.across = code.stack(I32, self.depth * self.width)
        self.scores, self.totals = code.stack(F32, KEYS * self.width), code.stack(F32, dim * self.width)
        self.weights = self.scores.of(I32)  # each word takes the place of a score that has been read
        self.step, self.peak, self.mass, self.fade, self.gain = (
            code.stack(F32, self.width) for _ in range(5)
        )

    def write(self, heads: int, scale: float) -> None:
        code, first = self.code, self.part * self.width
        out = code.pointer() + ((self.first_token + first) * heads + self.head) * self.dim
        self.load_queries(first, scale, out, heads)
        with code.loop(0, self.padded, KEYS) as block:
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
                self.across[lane + index * self.width] = words[index]
        with code.loop(0, self.dim * self.width, code.lanes) as offset:
            self.totals.store(offset, code.vector(0.0))
        for column in self.columns:
            self.peak.store(column, code.vector(HIDDEN))
            self.mass.store(column, code.vector(0.0))

    def multiply(
        self, starts: list[Value], depth: int, word: Callable[[int, Value], Value], panel: Pointer
    ) -> list[list[Value]]:
        """For each start, its row of words times the panel, as floats."""
        code = self.code
        totals = [[Variable(start.spread(code.lanes)) for _ in self.columns] for start in starts]
        with code.loop(0, depth) as step:
            vectors = [panel.load(step * self.width + column) for column in self.columns]
            for row, own in enumerate(totals):
                spread = word(row, step).spread(code.lanes)
                for total, vector in zip(own, vectors, strict=True):
                    total.set(self.arithmetic.multiply_add(code, total.get(), vector, spread))
        return [[total.get().convert("sitofp", F32) for total in row] for row in totals]

    def score(self, block: Value) -> None:
        code, depth = self.code, self.depth
        with code.loop(0, KEYS, _HEIGHT) as first:
            key = block + first
            words, starts = self.key_words + key * depth, [self.key_starts[key + n] for n in range(_HEIGHT)]
            scores = self.multiply(starts, depth, lambda row, step: words[step + row * depth], self.across)
            for row, vectors in enumerate(scores):
                step, bias = self.key_steps[key + row], self.key_biases[key + row]
                for column, vector in zip(self.columns, vectors, strict=True):
                    self.scores.store((first + row) * self.width + column, code.fma(vector, step, bias))

    def weigh(self, column: Value) -> None:
        """Weights are rounded against the block's own peak, so a far higher one elsewhere drowns none."""
        code, scores, step = self.code, self.scores + column, self.step.load(column)
        rows = [scores.load(row * self.width) for row in range(KEYS)]
        while len(rows) > 1:
            rows = [*rows[2:], code.maximum(*rows[:2])]
        own_peak, slope, top = rows[0] * step, step / math.log(2), math.log2(_LARGEST_WEIGHT[self.per_word])
        shifts = range(0, 32, 32 // self.per_word)
        ones, mass = code.vector(sum(1 << shift for shift in shifts), I32), Variable(code.vector(0, I32))
        rounder = code.vector(ROUNDER).bits_as(I32)
        with code.loop(0, KEYS // self.per_word) as index:
            word = code.vector(0, I32)
            for place, shift in enumerate(shifts):
                below = scores.load((index * self.per_word + place) * self.width) - rows[0]
                weight = self.power(code.fma(below, slope, top))
                word += (weight + ROUNDER).bits_as(I32) << shift
            word -= sum(rounder << shift for shift in shifts)
            self.weights.store(index * self.width + column, word)
            mass.set(self.arithmetic.multiply_add(code, mass.get(), word, ones))
        peak = code.maximum(own_peak, self.peak.load(column))
        fade, gain = exp(code, self.peak.load(column) - peak), exp(code, own_peak - peak)
        self.mass.store(
            column, code.fma(self.mass.load(column), fade, mass.get().convert("sitofp", F32) * gain)
        )
        for pointer, value in ((self.peak, peak), (self.fade, fade), (self.gain, gain)):
            pointer.store(column, value)

    def power(self, x: Value) -> Value:
        """2**x, but never so small that the exponent wraps around."""
        x = self.code.maximum(x, -2.0)
        shifted = x + ROUNDER
        series: Value = polynomial(self.code, x - (shifted - ROUNDER), _POWER[self.per_word])
        return (series.bits_as(I32) + (shifted.bits_as(I32) << 23)).bits_as(F32)

    def gather(self, block: Value) -> None:
        code, words = self.code, self.value_words + block * self.depth
        steps = self.value_steps + block // KEYS * self.dim

        def add(first: Value | int, height: int) -> None:
            sums = self.multiply(
                [code.value(0, I32)] * height,
                KEYS // self.per_word,
                lambda row, step: words[step * self.dim + first + row],
                self.weights,
            )
            for row, vectors in enumerate(sums):
                totals, step = self.totals + (first + row) * self.width, steps[first + row]
                for column, vector in zip(self.columns, vectors, strict=True):
                    before = totals.load(column) * self.fade.load(column)
                    totals.store(column, code.fma(vector * step, self.gain.load(column), before))

        whole = self.dim - self.dim % _HEIGHT
        with code.loop(0, whole, _HEIGHT) as first:
            add(first, _HEIGHT)
        if whole < self.dim:
            add(whole, self.dim - whole)


@kernel
def _attend(code: KernelCode, heads: int, dim: int, per_word: int, scale: float) -> None:
    _Task(code, heads, dim, per_word).write(heads, scale)
