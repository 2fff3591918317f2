"""Two-way attention in integers, for vision towers that run in int8.

It has the shape of the float kernel, with four bytes in each word, or two 16-bit numbers where a head's size
does not allow bytes. A first launch rounds each head's keys and values; the second rounds its queries, and
its weights block by block. Without dot products, bytes are summed in 16 bits, so the lengths of the rounded
vectors are bounded as in the matmul.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from vlmbatch.kernels.arithmetic import Int8, Int8InShorts, Int16, levels_within, peak_of, sum_by_half
from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.functions import (
    MASKED,
    ROUNDER,
    exp,
    exp2_in_bytes,
    rough_exp2,
    scalars_of,
    tile_product,
    transposed,
)
from vlmbatch.kernels.kernel import KernelCode, kernel, stride
from vlmbatch.kernels.language import F32, I32, Pointer, Value, Variable
from vlmbatch.kernels.target import Target, host

_KEYS = 48  # in a block
_KEY_MULTIPLE = 12  # the last block is padded only to whole strips and words
_LENGTH = 32000.0  # of a query or a key in 16 bits: their product fits in 32
_LARGEST_VALUE = {4: 127.0, 2: 8191.0}  # by numbers in a word; a block's weighted values fit too
# For sums in 16 bits, the lengths of half a block's weights and of one channel's values.
_WEIGHT_LENGTH, _VALUE_LENGTH = 200.0, 159.0
_WIDEST_IN_SHORTS = 72  # rounding could lengthen a wider head's vectors past their bounds
_HEADROOM = 20.0  # how far a score may be above the base that the sums are kept against
_HEIGHT = 6  # keys or channels in registers at once
# By numbers in a word: the largest weight, which for a byte leaves room for the series' error.
_LARGEST_WEIGHT = {4: 254.0, 2: 4096.0}
_Words = Callable[[list[Value]], Value]


def attend_in_integers(
    qkv: np.ndarray, sequences: int, scale: float, target: Target | None = None
) -> np.ndarray:
    """Does the work of `attend_within` in integers. The heads' size must be even."""
    target = target or host()
    tokens, heads, dim = len(qkv), qkv.shape[1] // 3, qkv.shape[2]
    length = tokens // sequences
    # Sums in 16 bits are the coarser, and gain little on a sequence of less than a block.
    fits_shorts = target.int8 == "vpmaddubsw" and dim <= _WIDEST_IN_SHORTS and length >= _KEYS
    per_word = 4 if dim % 4 == 0 and (target.int8 == "vpdpbusd" or fits_shorts) else 2
    padded = -(-length // _KEYS) * _KEYS
    words = 2 * padded * dim // per_word + 3 * padded + (padded // _KEYS + 1) * dim  # of one rounded head
    rounded, out = empty(sequences * heads, words), empty(tokens, heads * dim)
    arguments = qkv, stride(qkv), length, padded, rounded, stride(rounded)
    _round_heads(target, heads, dim, per_word)(sequences * heads, 1, *arguments)
    # A few queries past the last whole panel, such as a class token, take one vector and not a panel.
    panels = -(-max(0, length - target.lanes) // target.panel)
    for vectors, first, parts in ((target.vectors, 0, panels), (1, panels * target.panel, 1)):
        if parts and first < length:
            run = _attend(target, heads, dim, per_word, scale, vectors)
            run(sequences * heads * parts, parts, *arguments, first, out)
    return out


class _Int16ByLength(Int16):
    """Scales a query or a key by its length, and not by its peak."""

    def measure(self, code: KernelCode, values: list[Value]) -> list[Value]:
        squares = reduce(lambda total, x: code.fma(x, x, total), values, code.vector(1e-30))
        return [code.math("sqrt", code.reduce(squares, Value.__add__))]

    def levels(self, code: KernelCode, measures: list[Value], as_weights: bool) -> float:
        return _LENGTH


class _RoundedHead:
    """Unpacks the arguments of both kernels. The first is the number of tasks for each head."""

    def __init__(self, code: KernelCode, heads: int, dim: int, per_word: int) -> None:
        self.code, self.dim, self.per_word, self.depth = code, dim, per_word, dim // per_word
        self.pieces = code.pieces(dim)
        self.in_shorts = per_word == 4 and code.target.int8 == "vpmaddubsw"
        self.arithmetic = Int8InShorts() if self.in_shorts else Int8() if per_word == 4 else _Int16ByLength()
        self.query_offset = self.arithmetic.input_offset(code.target)
        self.parts = parts = code.integer()
        qkv, self.stride, self.length, self.padded = code.pointer(), *(code.integer() for _ in range(3))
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

    def round_vectors(
        self, count: int, read: Callable[[Value], list[Value]], are_keys: bool
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Loops over `count` queries or keys, giving each one's number, its step and its narrow integers."""
        code, element = self.code, self.arithmetic.element
        blocks = ((code.value(index), read(code.value(index))) for index, _ in code.strips(count, 1))
        offset = 0 if are_keys else self.query_offset
        for index, step, rounded in self.arithmetic.round_inputs(code, count, blocks, offset, are_keys):
            yield index, step, [vector.convert("trunc", element) for vector in rounded]

    def prefetch(self, vector: Pointer, to_write: bool = False) -> None:
        for line in range(0, self.dim, 16):
            vector.prefetch(line, to_write)

    def store_words(self, words: Pointer, vectors: list[Value]) -> None:
        for vector, (at, mask) in zip(vectors, self.pieces, strict=True):
            words.of(self.arithmetic.element).store(at, vector, mask)


class _KeyValueRounding(_RoundedHead):
    """Emits the first kernel. Each key has a scale, as has each channel of the values in each block.

    Both lose their mean over the sequence first. The keys' changes no weight; the values' is added back.
    """

    def write(self) -> None:
        key_means, value_means = self.means(self.keys), self.means(self.values)
        for mean, (at, mask) in zip(value_means, self.pieces, strict=True):
            self.value_means.store(at, mean, mask)
        with self.code.loop(0, self.padded, _KEYS) as block:
            self.round_keys(block, key_means)
            self.round_values(block, value_means)

    def round_keys(self, block: Value, means: list[Value]) -> None:
        def read(key: Value) -> list[Value]:
            self.prefetch(self.row(self.keys, block + key) + self.dim)  # for the next head's task
            return self.centred(self.keys, block + key, means)

        for index, step, vectors in self.round_vectors(_KEYS, read, are_keys=True):
            self.prefetch(self.row(self.values, block + index) + self.dim)
            key, total = block + index, reduce(Value.__add__, [one.convert("sext", I32) for one in vectors])
            self.store_words(self.key_words + key * self.depth, vectors)
            self.key_steps[key] = step
            self.key_starts.store(key, self.start_of(total * -self.query_offset))
            self.key_biases[key] = self.code.select(key < self.length, self.code.value(0.0, F32), -math.inf)

    def start_of(self, sums: Value) -> Value:
        """Adds up the lanes into one word. For sums in 16 bits, each half of the word has its own."""
        if not self.in_shorts:
            return self.code.reduce(sums, Value.__add__).shuffle([0])
        halves = sum_by_half(self.code, sums)
        return (halves.shuffle([0]) & 0xFFFF) + (halves.shuffle([2]) << 16)

    def means(self, rows: Pointer) -> list[Value]:
        totals = [Variable(self.code.vector(0.0)) for _ in self.pieces]
        with self.code.loop(0, self.length * self.stride, self.stride) as row:
            for total, (at, mask) in zip(totals, self.pieces, strict=True):
                rows.prefetch(row + self.stride * 16 + at)
                total.set(total.get() + rows.load(row + at, mask))
        return [total.get() / self.length.convert("sitofp", F32) for total in totals]

    def row(self, rows: Pointer, index: Value) -> Pointer:
        """Rows past the end repeat the last one."""
        return rows + self.code.minimum(index, self.length - 1) * self.stride

    def centred(self, rows: Pointer, index: Value, means: list[Value]) -> list[Value]:
        vectors = self.row(rows, index).load_pieces(self.pieces)
        return [vector - mean for vector, mean in zip(vectors, means, strict=True)]

    def round_values(self, block: Value, means: list[Value]) -> None:
        code, bits, factors = self.code, 32 // self.per_word, []
        for mean, (at, mask) in zip(means, self.pieces, strict=True):
            peak, squares = Variable(code.vector(1e-20)), [Variable(code.vector(1e-36)) for _ in range(2)]
            with code.loop(block, block + _KEYS, 4) as key:
                for place in range(4):
                    vector = self.row(self.values, key + place).load(at, mask) - mean
                    peak.set(peak_of(code, [peak.get(), vector]))
                    squares[place // 2].set(code.fma(vector, vector, squares[place // 2].get()))
            levels = code.vector(_LARGEST_VALUE[self.per_word])
            if self.in_shorts:
                length = code.math("sqrt", code.maximum(squares[0].get(), squares[1].get()))
                levels = levels_within(code, length, peak.get(), _VALUE_LENGTH, _LARGEST_VALUE[4])
            self.value_steps.store(block // _KEYS * self.dim + at, peak.get() / levels, mask)
            factors.append(levels / peak.get())
        with code.loop(block, block + _KEYS, self.per_word) as key:
            rows = [self.centred(self.values, key + place, means) for place in range(self.per_word)]
            for chunk, (at, mask) in enumerate(self.pieces):
                word = code.vector(0, I32)
                for place, row in enumerate(rows):
                    rounded = code.fma(row[chunk], factors[chunk], ROUNDER).bits_as(I32)
                    word += (rounded & 2**bits - 1) << bits * place
                self.value_words.store(key // self.per_word * self.dim + at, word, mask)


class _RoundedAttention(_RoundedHead):
    """Emits the second kernel. A task is one head, and as many queries as fill `vectors`."""

    def __init__(self, code: KernelCode, heads: int, dim: int, per_word: int, vectors: int) -> None:
        super().__init__(code, heads, dim, per_word)
        self.width, self.columns = vectors * code.lanes, range(0, vectors * code.lanes, code.lanes)
        self.transposed = code.stack(I32, self.depth * self.width)
        self.scores = code.stack(F32, _KEYS * self.width)
        self.totals = code.stack(F32, len(self.pieces) * code.lanes * self.width)
        self.weights = self.scores.of(I32)  # each word takes the place of a score that has been read
        self.step, self.base, self.mass, self.gain = (code.stack(F32, self.width) for _ in range(4))

    def write(self, heads: int, scale: float) -> None:
        code, first = self.code, self.code.integer() + self.part * self.width
        out = code.pointer() + ((self.first_token + first) * heads + self.head) * self.dim
        is_last, onward = self.part + 1 >= self.parts, self.width * self.stride  # of its head's tasks
        queries = self.queries + first * self.stride
        next_queries = queries + code.select(is_last, self.dim - self.part * onward, onward)

        def prefetch(key: Value) -> None:
            """The first strips of keys prefetch the rows of results, and the next task's queries."""
            with code.when((rows := key // _HEIGHT * 2) < self.width):
                for row in (rows, rows + 1):
                    self.prefetch(out + row * (heads * self.dim), to_write=True)
                    self.prefetch(next_queries + row * self.stride)

        self.load_queries(first, scale)
        with code.loop(0, self.padded, _KEYS) as block:
            left = (self.length - block + (_KEY_MULTIPLE - 1)) // _KEY_MULTIPLE * _KEY_MULTIPLE
            count = code.minimum(left, _KEYS)
            self.weigh(count, self.score(block, count, prefetch))
            self.gather(block, count)
        self.store_results(out, heads * self.dim, code.minimum(self.length - first, self.width))

    def store_results(self, out: Pointer, stride: int, count: Value) -> None:
        """Rows past the `count` queries are stored first, where the last one then replaces them."""
        code = self.code
        with code.loop(0, count, code.lanes) as first:
            inverse = 1.0 / self.mass.load(first)
            for at, mask in code.chunks(self.dim):
                totals, means = self.totals + (at * self.width + first), self.value_means.load(at, mask)
                rows = transposed([totals.load(row * self.width) * inverse for row in range(code.lanes)])
                for index, row in reversed(list(enumerate(rows))):
                    out.store(code.minimum(first + index, count - 1) * stride + at, row + means, mask)

    def load_queries(self, first: Value, scale: float) -> None:
        code, words = self.code, self.code.stack(I32, self.depth)

        def read(lane: Value) -> list[Value]:
            query = self.queries + code.minimum(first + lane, self.length - 1) * self.stride
            self.prefetch(query + self.stride * 8)
            return query.load_pieces(self.pieces)

        for lane, step, vectors in self.round_vectors(self.width, read, are_keys=False):
            self.store_words(words, vectors)
            self.step[lane] = step * scale
            for index in range(self.depth):
                self.transposed[lane + index * self.width] = words[index]
        with code.loop(0, len(self.pieces) * code.lanes * self.width, code.lanes) as offset:
            self.totals.store(offset, code.vector(0.0))
        for column in self.columns:
            self.base.store(column, code.vector(MASKED))
            self.mass.store(column, code.vector(0.0))

    def multiply(
        self, starts: list[Value], depth: Value | int, words: Callable[[Value], list[Value]], panel: Pointer
    ) -> list[list[Value]]:
        """Multiplies a row of words for each start by the panel, and returns the sums as floats."""
        code, arithmetic = self.code, self.arithmetic

        def multiply_add(word: Value, vector: Value, total: Value) -> Value:
            return arithmetic.multiply_add(code, total, vector, word)

        tile = [[arithmetic.as_sums(start.broadcast(code.lanes))] * len(self.columns) for start in starts]
        totals = tile_product(tile, depth, words, panel, multiply_add)
        return [[arithmetic.as_floats(code, total) for total in row] for row in totals]

    def score(self, block: Value, count: Value, prefetch: Callable[[Value], None]) -> list[Value]:
        """Stores the block's scores, less the queries' steps, and returns each query's highest."""
        code, depth = self.code, self.depth
        peaks = [Variable(code.vector(-math.inf)) for _ in self.columns]
        with code.loop(0, count, _HEIGHT) as first:
            prefetch(key := block + first)
            starts = [self.key_starts[key + row] for row in range(_HEIGHT)]
            words = partial(scalars_of, self.key_words + key * depth, 1, depth, _HEIGHT)
            for row, vectors in enumerate(self.multiply(starts, depth, words, self.transposed)):
                step, bias = self.key_steps[key + row], self.key_biases[key + row]
                for column, vector, peak in zip(self.columns, vectors, peaks, strict=True):
                    self.scores.store(
                        (first + row) * self.width + column, own := code.fma(vector, step, bias)
                    )
                    peak.set(code.maximum(peak.get(), own))
        return [peak.get() for peak in peaks]

    def weigh(self, count: Value, peaks: list[Value]) -> None:
        """Rounds the weights against the block's own peak, so that a higher one elsewhere zeroes none."""
        code = self.code
        ways = [self.weights_of(count, *each) for each in zip(self.columns, peaks, strict=True)]
        for column, highest, (words, level) in zip(self.columns, peaks, ways, strict=True):
            self.follow(column, peak := highest * self.step.load(column))
            self.gain.store(column, gain := exp(code, peak - self.base.load(column)) * level)
            mass = self.store_weights(count, column, words)
            self.mass.store(column, code.fma(mass, gain, self.mass.load(column)))

    def follow(self, column: int, peak: Value) -> None:
        """Floats have room, so the sums move to a higher base only once a peak is far above theirs."""
        code, before = self.code, self.base.load(column)
        with code.when((is_far := peak > before + _HEADROOM).any()):
            self.base.store(column, base := code.select(is_far, peak, before))
            rescale = exp(code, before - base)
            self.mass.store(column, self.mass.load(column) * rescale)
            with code.loop(column, self.dim * self.width, self.width) as at:
                self.totals.store(at, self.totals.load(at) * rescale)

    def weights_of(self, count: Value, column: int, peak: Value) -> tuple[_Words, Value | float]:
        """Gives what makes a word of weights from its keys' stored numbers, and their relative step."""
        code, slope = self.code, self.step.load(column) * (1 / math.log(2))
        shift = peak * slope * -1.0
        if self.per_word == 4 and not self.in_shorts and code.lanes == 16:
            return exp2_in_bytes(code, slope, shift), 1.0

        def weight(score: Value) -> Value:
            return rough_exp2(code, code.fma(score, slope, shift), 2 if self.per_word == 4 else 3)

        if not self.in_shorts:
            return lambda scores: _word_of(list(map(weight, scores)), _LARGEST_WEIGHT[self.per_word]), 1.0
        # For sums in 16 bits, the weights' length sets the integer that stands for one.
        squares = [Variable(code.vector(0.0)) for _ in range(2)]
        with code.loop(column, count * self.width, 4 * self.width) as first:
            for place in range(4):
                self.scores.store(at := first + place * self.width, own := weight(self.scores.load(at)))
                squares[place // 2].set(code.fma(own, own, squares[place // 2].get()))
        length = code.math("sqrt", code.maximum(squares[0].get(), squares[1].get()))
        return partial(_word_of, level=_WEIGHT_LENGTH / length), length

    def store_weights(self, count: Value, column: int, words: _Words) -> Value:
        """Stores the weights as words, and returns their sum."""
        code = self.code
        ones = code.vector(sum(1 << shift for shift in range(0, 32, 32 // self.per_word)), I32)
        mass = Variable(self.arithmetic.as_sums(code.vector(0, I32)))
        with code.loop(0, count // self.per_word) as index:
            stored = self.scores + (index * (self.per_word * self.width) + column)
            word = words([stored.load(place * self.width) for place in range(self.per_word)])
            self.weights.store(index * self.width + column, word)
            mass.set(self.arithmetic.multiply_add(code, mass.get(), word, ones))
        return self.arithmetic.as_floats(code, mass.get())

    def gather(self, block: Value, count: Value) -> None:
        code, words = self.code, self.value_words + block * self.depth
        steps = self.value_steps + block // _KEYS * self.dim
        for first, height in code.strips(self.dim, _HEIGHT):
            channels = partial(scalars_of, words + first, self.dim, 1, height)
            sums = self.multiply(
                [code.value(0, I32)] * height, count // self.per_word, channels, self.weights
            )
            for row, vectors in enumerate(sums):
                totals, step = self.totals + (first + row) * self.width, steps[first + row]
                for column, vector in zip(self.columns, vectors, strict=True):
                    totals.store(column, code.fma(vector * step, self.gain.load(column), totals.load(column)))


def _word_of(weights: list[Value], level: Value | float) -> Value:
    """Rounds weights of at most one to multiples of `1 / level`, and packs them."""
    code, shifts = weights[0].code, range(0, 32, 32 // len(weights))
    rounder = code.vector(ROUNDER).bits_as(I32)
    word = code.vector(0, I32) - sum(rounder << shift for shift in shifts)
    for weight, shift in zip(weights, shifts, strict=True):
        word += code.fma(weight, level, ROUNDER).bits_as(I32) << shift
    return word


@kernel
def _round_heads(code: KernelCode, heads: int, dim: int, per_word: int) -> None:
    _KeyValueRounding(code, heads, dim, per_word).write()


@kernel
def _attend(code: KernelCode, heads: int, dim: int, per_word: int, scale: float, vectors: int) -> None:
    _RoundedAttention(code, heads, dim, per_word, vectors).write(heads, scale)
