"""Two-way attention in 16-bit integers, for vision towers that run in int8.

It has the shape of the float kernel, with two numbers in each word. A first launch rounds each
head's keys and values; the second rounds its queries, and its weights block by block.
"""

import math
from collections.abc import Callable

import numpy as np

from vlmbatch.kernels.arithmetic import Int16
from vlmbatch.kernels.functions import ROUNDER, exp
from vlmbatch.kernels.kernel import KernelCode, empty, kernel, stride
from vlmbatch.kernels.language import F32, I16, I32, Pointer, Value, Variable
from vlmbatch.kernels.target import Target, host

_KEYS, _HEIGHT = 48, 6  # in a block, and in registers at once
_LENGTH = 32000.0  # of a query, and of the longest key: their product fits in 32 bits
_WEIGHT_BITS, _LARGEST_VALUE = 12, 8191.0  # and so do a block's weighted values
_POWER = (0.9999280735, 0.6932609903, 0.2426111222, 0.0551716691)  # 2**x within 1e-4, for |x| <= 1/2


def attend_in_integers(
    qkv: np.ndarray, sequences: int, scale: float, target: Target | None = None
) -> np.ndarray:
    """From [token, 3 * head, dim], in equally long sequences, to [token, head * dim]. `dim` is even."""
    target = target or host()
    (tokens, heads, dim), width = (len(qkv), qkv.shape[1] // 3, qkv.shape[2]), target.panel
    length = tokens // sequences
    padded = -(-length // _KEYS) * _KEYS
    # For each head: its keys' words, its values' words, its values' scales, its keys' scale.
    rounded, out = empty(sequences * heads, padded * dim + dim + 16), empty(tokens, heads * dim)
    arguments = qkv, stride(qkv), length, padded, rounded, stride(rounded)
    _round(target, heads, dim)(sequences * heads, *arguments)
    _attend(target, heads, dim, scale)(sequences * heads * -(-length // width), *arguments, out)
    return out


class _Head:
    """The arguments that both kernels take."""

    def __init__(self, code: KernelCode, heads: int, dim: int, splits: bool) -> None:
        self.code, self.dim = code, dim
        qkv, self.stride, self.length, self.padded = code.pointer(), *(code.integer() for _ in range(3))
        parts = (self.length + (code.target.panel - 1)) // code.target.panel if splits else code.value(1)
        index, self.part = code.task // parts, code.task % parts
        self.first_token, self.head = index // heads * self.length, index % heads
        self.queries, self.keys, self.values = (
            qkv + (self.first_token * self.stride + (self.head + part * heads) * dim) for part in range(3)
        )
        self.key_words = (code.pointer() + index * code.integer()).of(I32)  # [key, pair of dims]
        self.value_words = self.key_words + self.padded * (dim // 2)  # [pair of keys, dim]
        self.scales = (self.key_words + self.padded * dim).of(F32)

    def chunks(self) -> list[tuple[int, Value | None]]:
        lanes = self.code.lanes
        starts = range(0, self.dim, lanes)
        return [
            (at, None if at + lanes <= self.dim else self.code.first_lanes(self.dim - at)) for at in starts
        ]

    def square_length(self, row: Pointer) -> Value:
        total = self.code.vector(1e-30)
        for at, mask in self.chunks():
            total = self.code.fma(row.load(at, mask), row.load(at, mask), total)
        return self.code.reduce(total, Value.__add__)

    def store_rounded(self, row: Pointer, factor: Value, words: Pointer) -> None:
        for at, mask in self.chunks():
            words.of(I16).store(at, _integers(row.load(at, mask), factor).convert("trunc", I16), mask)


def _integers(values: Value, factor: Value) -> Value:
    """The rounded products, in the low 16 bits."""
    return values.code.fma(values, factor, ROUNDER).bits_as(I32)


def _larger(code: KernelCode, known: Variable, value: Value) -> None:
    """Of magnitudes, compared as integers so that a NaN wins and reaches the output."""
    known.set(code.maximum(known.get().bits_as(I32), value.bits_as(I32) & 0x7FFFFFFF).bits_as(F32))


@kernel
def _round(code: KernelCode, heads: int, dim: int) -> None:
    head = _Head(code, heads, dim, splits=False)
    longest, peaks = Variable(code.vector(0.0)), [Variable(code.vector(1e-20)) for _ in head.chunks()]
    with code.loop(0, head.length * head.stride, head.stride) as row:
        _larger(code, longest, head.square_length(head.keys + row))
        for peak, (at, mask) in zip(peaks, head.chunks(), strict=True):
            head.keys.prefetch(row + head.stride * 8 + at)
            head.values.prefetch(row + head.stride * 8 + at)
            _larger(code, peak, head.values.load(row + at, mask))
    key_step = code.math("sqrt", longest.get()) / _LENGTH
    for peak, (at, mask) in zip(peaks, head.chunks(), strict=True):
        head.scales.store(at, peak.get() / _LARGEST_VALUE, mask)
    head.scales.store(dim, key_step)
    key_factor, factors = 1.0 / key_step, [_LARGEST_VALUE / peak.get() for peak in peaks]
    # Keys past the last repeat it, and are given no weight.
    with code.loop(0, head.padded, 2) as key:
        rows = [code.minimum(key + half, head.length - 1) * head.stride for half in range(2)]
        for half, row in enumerate(rows):
            head.store_rounded(head.keys + row, key_factor, head.key_words + (key + half) * (dim // 2))
        for factor, (at, mask) in zip(factors, head.chunks(), strict=True):
            low, high = (_integers(head.values.load(row + at, mask), factor) for row in rows)
            head.value_words.store(key // 2 * dim + at, (low & 0xFFFF) + (high << 16), mask)


class _Task(_Head):
    """One head, and as many queries as lie across a panel."""

    def __init__(self, code: KernelCode, heads: int, dim: int) -> None:
        super().__init__(code, heads, dim, splits=True)
        self.width, self.columns = code.target.panel, range(0, code.target.panel, code.lanes)
        self.across, self.scores = code.stack(I32, dim // 2 * self.width), code.stack(I32, _KEYS * self.width)
        self.totals = code.stack(F32, dim * self.width)
        self.step, self.peak, self.mass, self.fade, self.gain = (
            code.stack(F32, self.width) for _ in range(5)
        )

    def write(self, heads: int, scale: float) -> None:
        code, first = self.code, self.part * self.width
        self.load_queries(first, scale)
        with code.loop(0, self.padded, _KEYS) as block:
            self.score(block)
            with code.loop(0, self.width, code.lanes) as offset:
                self.weigh(code.minimum(self.length - block, _KEYS), offset)
            self.gather(block)
        with code.loop(0, self.dim) as channel:
            for column in self.columns:
                totals = self.totals + (channel * self.width + column)
                totals.store(0, totals.load() * self.scales[channel] * (1.0 / self.mass.load(column)))
        out = code.pointer() + ((self.first_token + first) * heads + self.head) * self.dim
        with code.loop(0, code.minimum(self.length - first, self.width)) as lane:
            for index in range(self.dim):
                out[lane * (heads * self.dim) + index] = self.totals[lane + index * self.width]

    def load_queries(self, first: Value, scale: float) -> None:
        code, words = self.code, self.code.stack(I32, self.dim // 2)
        with code.loop(0, self.width) as lane:
            query = self.queries + code.minimum(first + lane, self.length - 1) * self.stride
            for at, _ in self.chunks():
                query.prefetch(self.stride * 8 + at)
            step = code.math("sqrt", self.square_length(query)) / _LENGTH
            self.store_rounded(query, 1.0 / step, words)
            (self.step + lane).store(0, (step * self.scales[self.dim] * scale).shuffle([0]))
            for index in range(self.dim // 2):
                self.across[lane + index * self.width] = words[index]
        with code.loop(0, self.dim * self.width, code.lanes) as offset:
            self.totals.store(offset, code.vector(0.0))
        for column in self.columns:
            self.peak.store(column, code.vector(-1e30))
            self.mass.store(column, code.vector(0.0))

    def multiply(
        self, height: int, depth: int, word: Callable[[int, Value], Value], panel: Pointer
    ) -> list[list[Value]]:
        code = self.code
        totals = [[Variable(code.vector(0, I32)) for _ in self.columns] for _ in range(height)]
        with code.loop(0, depth) as step:
            vectors = [panel.load(step * self.width + column) for column in self.columns]
            for row, own in enumerate(totals):
                spread = word(row, step).spread(code.lanes)
                for total, vector in zip(own, vectors, strict=True):
                    total.set(Int16().multiply_add(code, total.get(), vector, spread))
        return [[total.get() for total in row] for row in totals]

    def score(self, block: Value) -> None:
        pairs = self.dim // 2
        with self.code.loop(0, _KEYS, _HEIGHT) as first:
            keys = self.key_words + (block + first) * pairs
            scores = self.multiply(_HEIGHT, pairs, lambda row, step: keys[step + row * pairs], self.across)
            for row, vectors in enumerate(scores):
                for column, vector in zip(self.columns, vectors, strict=True):
                    self.scores.store((first + row) * self.width + column, vector)

    def weigh(self, count: Value, column: Value) -> None:
        """Weights are rounded against the block's own peak, so a far higher one elsewhere drowns none."""
        code, scores, step = self.code, self.scores + column, self.step.load(column)
        rows = [scores.load(row * self.width) for row in range(_KEYS)]
        while len(rows) > 1:
            rows = [*rows[2:], code.maximum(*rows[:2])]
        own_peak = rows[0].convert("sitofp", F32) * step
        slope, offset = step / math.log(2), _WEIGHT_BITS - own_peak / math.log(2)
        mass = Variable(code.vector(0, I32))
        with code.loop(0, (count + 1) // 2) as pair:
            low, high = (
                _power(
                    code.fma(
                        scores.load((pair * 2 + half) * self.width).convert("sitofp", F32), slope, offset
                    )
                )
                for half in range(2)
            )
            high = code.select(pair * 2 + 1 < count, high, 0)
            scores.store(pair * self.width, low + (high << 16))
            mass.set(mass.get() + low + high)
        with code.loop((count + 1) // 2, _KEYS // 2) as pair:
            scores.store(pair * self.width, code.vector(0, I32))
        peak = code.maximum(own_peak, self.peak.load(column))
        fade, gain = exp(code, self.peak.load(column) - peak), exp(code, own_peak - peak)
        self.mass.store(
            column, code.fma(self.mass.load(column), fade, mass.get().convert("sitofp", F32) * gain)
        )
        for place, value in ((self.peak, peak), (self.fade, fade), (self.gain, gain)):
            place.store(column, value)

    def gather(self, block: Value) -> None:
        code, values = self.code, self.value_words + block // 2 * self.dim

        def add(first: Value | int, height: int) -> None:
            sums = self.multiply(
                height, _KEYS // 2, lambda row, step: values[step * self.dim + first + row], self.scores
            )
            for row, vectors in enumerate(sums):
                totals = self.totals + (first + row) * self.width
                for column, vector in zip(self.columns, vectors, strict=True):
                    before = totals.load(column) * self.fade.load(column)
                    totals.store(
                        column, code.fma(vector.convert("sitofp", F32), self.gain.load(column), before)
                    )

        whole = self.dim - self.dim % _HEIGHT
        with code.loop(0, whole, _HEIGHT) as first:
            add(first, _HEIGHT)
        if whole < self.dim:
            add(whole, self.dim - whole)


def _power(x: Value) -> Value:
    """2**x, as the nearest integer."""
    code = x.code
    x = code.maximum(x, -2.0)
    shifted = x + ROUNDER
    rest = x - (shifted - ROUNDER)
    series = code.fma(code.fma(code.fma(rest, _POWER[3], _POWER[2]), rest, _POWER[1]), rest, _POWER[0])
    return ((series.bits_as(I32) + (shifted.bits_as(I32) << 23)).bits_as(F32) + ROUNDER).bits_as(I32) & 0xFFFF


@kernel
def _attend(code: KernelCode, heads: int, dim: int, scale: float) -> None:
    _Task(code, heads, dim).write(heads, scale)
