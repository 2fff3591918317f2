"""An attention head's keys and values as integers, in the layout that `integer_attention` reads.

Each loses its mean over the sequence first: the keys' changes no weight, and the values' is added back.
A key has its own scale, and so has each channel of the values in each block of keys.
"""

import functools
import math

from vlmbatch.kernels.arithmetic import Int8, Int16, peak_of
from vlmbatch.kernels.functions import ROUNDER
from vlmbatch.kernels.kernel import KernelCode, kernel
from vlmbatch.kernels.language import F32, I32, Pointer, Value, Variable

KEYS = 48  # in a block
_LENGTH = 32000.0  # of a query or a key in 16 bits: their product fits in 32
_LARGEST_VALUE = {4: 127.0, 2: 8191.0}  # by numbers in a word; a block's weighted values fit too


def words_of_head(padded: int, dim: int, per_word: int) -> int:
    return 2 * padded * dim // per_word + 3 * padded + (padded // KEYS + 1) * dim


class Head:
    """The arguments that both kernels take. With `splits`, a task is one panel of a head's queries."""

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
        """Rounds a query or a key. Gives its step and the sum of its integers, in vectors of one lane."""
        code, element = self.code, self.arithmetic.element
        if self.per_word == 4:
            step = self.arithmetic.input_step(code, vectors)
        else:
            squares = functools.reduce(lambda total, x: code.fma(x, x, total), vectors, code.vector(1e-30))
            step = code.math("sqrt", code.reduce(squares, Value.__add__)) / _LENGTH
        inverse, total = 1.0 / step, code.vector(0, I32)
        for vector, (at, mask) in zip(vectors, self.pieces, strict=True):
            rounded = code.fma(vector, inverse, ROUNDER + offset).bits_as(I32).convert("trunc", element)
            words.of(element).store(at, rounded, mask)
            total += rounded.convert("sext", I32)
        return step.shuffle([0]), code.reduce(total, Value.__add__).shuffle([0])


class _Rounding(Head):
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
        with self.code.loop(0, self.padded, KEYS) as block:
            self.round_values(block, value_means)

    def means(self, rows: Pointer) -> list[Value]:
        totals = [Variable(self.code.vector(0.0)) for _ in self.pieces]
        with self.code.loop(0, self.length * self.stride, self.stride) as row:
            for total, (at, mask) in zip(totals, self.pieces, strict=True):
                rows.prefetch(row + self.stride * 16 + at)
                total.set(total.get() + rows.load(row + at, mask))
        return [total.get() / self.length.convert("sitofp", F32) for total in totals]

    def centred(self, rows: Pointer, index: Value, means: list[Value]) -> list[Value]:
        """Rows past the last repeat it."""
        row = rows + self.code.minimum(index, self.length - 1) * self.stride
        return [vector - mean for vector, mean in zip(row.load_pieces(self.pieces), means, strict=True)]

    def round_values(self, block: Value, means: list[Value]) -> None:
        code, bits, largest = self.code, 32 // self.per_word, _LARGEST_VALUE[self.per_word]
        peaks = [Variable(code.vector(1e-20)) for _ in means]
        with code.loop(block, block + KEYS) as key:
            for peak, vector in zip(peaks, self.centred(self.values, key, means), strict=True):
                peak.set(peak_of(code, [peak.get(), vector]))
        for peak, (at, mask) in zip(peaks, self.pieces, strict=True):
            self.value_steps.store(block // KEYS * self.dim + at, peak.get() / largest, mask)
        factors = [largest / peak.get() for peak in peaks]
        with code.loop(block, block + KEYS, self.per_word) as key:
            rows = [self.centred(self.values, key + place, means) for place in range(self.per_word)]
            for chunk, (at, mask) in enumerate(self.pieces):
                word = code.vector(0, I32)
                for place, row in enumerate(rows):
                    rounded = code.fma(row[chunk], factors[chunk], ROUNDER).bits_as(I32)
                    word += (rounded & 2**bits - 1) << bits * place
                self.value_words.store(key // self.per_word * self.dim + at, word, mask)


@kernel
def round_heads(code: KernelCode, heads: int, dim: int, per_word: int) -> None:
    _Rounding(code, heads, dim, per_word, splits=False).write()
