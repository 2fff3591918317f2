"""The precisions of the matmul. They differ only in what a 32-bit word holds and how words multiply."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir

from vlmbatch.kernels.functions import ROUNDER
from vlmbatch.kernels.kernel import KernelCode
from vlmbatch.kernels.language import BF16, F16, F32, I8, I16, I32, Pointer, Value
from vlmbatch.kernels.target import Target
from vlmbatch.kernels.weights import Weights, inputs_per_word, stacked

_MOST_MULTIPLE = 2**15 - 1
_ODD_BLOCK = 192  # it suits the widths of small language models, such as 576 and 960
_PART = 64  # inputs whose products are summed in 16 bits
Row = list[Value]  # the vectors across a tile
Blocks = Iterable[tuple[Value, list[Value]]]  # emits a loop, and gives each block's number and vectors
Places = Callable[[Value], tuple[Pointer, Pointer]]  # where a block's words and its scale belong


class Float32:
    block = 64  # inputs summed at a time: their weights stay in the first-level cache
    per_word = 1
    parts = 1  # of a block, each summed in registers on its own

    def prepare(self, weights: Weights, target: Target) -> Weights:
        return weights

    def pack(self, code: KernelCode, count: int, blocks: Blocks, places: Places) -> None:
        """Stores the `count` blocks of one row's inputs as words."""
        for block, values in blocks:
            words, _ = places(block)
            for index, value in enumerate(values):
                self.store(words, index * code.lanes, value)

    def store(self, words: Pointer, at: int, value: Value) -> None:
        words.store(at, value)

    def start(self, code: KernelCode, steps: Pointer) -> Value:
        return code.vector(0.0)

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        return code.fma(inputs.bits_as(F32), weights.bits_as(F32), total)

    def multiply_row(self, code: KernelCode, totals: Row, inputs: Value, weights: Row) -> Row:
        pairs = zip(totals, weights, strict=True)
        return [self.multiply_add(code, total, inputs, vector) for total, vector in pairs]

    def end_part(self, code: KernelCode, total: Value, steps: Value) -> Value:
        """Gives a part's sums in the form in which a block's parts are added up."""
        return total

    def finish(self, code: KernelCode, total: Value, before: Value, scale: Value, steps: Value) -> Value:
        return before + total


class BFloat16(Float32):
    block = 128
    per_word = 2

    def prepare(self, weights: Weights, target: Target) -> Weights:
        return weights.as_bfloat16()

    def store(self, words: Pointer, at: int, value: Value) -> None:
        bits = value.bits_as(I32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        words.of(I16).store(at, rounded.convert("trunc", I16))

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        name = {
            "vdpbf16ps": "llvm.x86.avx512bf16.dpbf16ps.512",
            "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
        }.get(code.target.bfloat16 or "")
        if name:
            pairs = [word.bits_as(BF16, 2 * code.lanes) for word in (inputs, weights)]
            return code.call(name, total.raw.type, total, *pairs)
        halves = [widen(code, "bfloat16", word) for word in (inputs, weights)]
        for left, right in zip(*halves, strict=True):
            total = code.fma(left, right, total)
        return total


class Int8(Float32):
    """Multiplies bytes, with a scale for each block of each row and of each output. Rows never share a scale.

    Before they are rounded, inputs and weights are rotated by the same Hadamard transform. That keeps
    their products, and spreads an outlier over several numbers, so that the scale can be finer.
    """

    per_word = 4
    form, element, largest = "int8", I8, 127

    def __init__(self, inputs: int = 0, lanes: int = 0) -> None:
        # Scaling a block's sums takes a tenth of the time even at 256 inputs. They never add padding.
        self.block = 256 if lanes == 16 and inputs and -inputs % 256 == -inputs % 128 else 128
        if inputs % 128 and not inputs % _ODD_BLOCK:
            self.block = _ODD_BLOCK

    def prepare(self, weights: Weights, target: Target) -> Weights:
        return stacked([self.rounded(part, target) for part in weights.parts()])

    def rounded(self, weights: Weights, target: Target) -> Weights:
        blocks = self.rotated(weights, target)
        steps = np.maximum(np.abs(blocks).max(axis=-1) / np.float32(self.largest), 1e-24)
        codes = np.rint(blocks / steps[..., None]).astype(self.form)
        # The offsets, kept as integers' bits, undo that of the inputs.
        offsets = (-self.input_offset(target) * codes.sum(axis=2, dtype=np.int32)).view(np.float32)
        return Weights.rounded(codes, weights.inputs, np.stack([steps, offsets], axis=2))

    def rotated(self, weights: Weights, target: Target) -> np.ndarray:
        blocks = weights.blocks(self.block)
        if self.block == _ODD_BLOCK:
            transform = np.array(_mixed(list(np.eye(_ODD_BLOCK, dtype=np.float32)))) / (_ODD_BLOCK // 3)
            return (blocks.reshape(-1, _ODD_BLOCK) @ transform.T).reshape(blocks.shape)
        if (count := self.rotated_vectors(target)) > 1:
            transform = np.array(_hadamard(list(np.eye(count, dtype=np.float32)))) / count
            blocks = (transform @ blocks.reshape(-1, count, target.lanes)).reshape(blocks.shape)
        return blocks

    def rotated_vectors(self, target: Target) -> int:
        """Returns the number of vectors in one Hadamard transform."""
        return min(max(8, target.lanes), self.block // target.lanes)

    def measure(self, code: KernelCode, values: list[Value]) -> list[Value]:
        """Returns what the rounding of a block depends on, first its peak, each in every lane."""
        peaks = peak_of(code, [code.vector(1e-20), *values]).bits_as(I32)
        return [code.reduce(peaks, code.maximum).bits_as(F32)]

    def levels(self, code: KernelCode, measures: list[Value], as_weights: bool) -> Value | float:
        """Returns the integer that the largest of a block's inputs is rounded to."""
        return float(self.largest)

    def input_offset(self, target: Target) -> int:
        """Returns what is added to the inputs, as x86 multiplies unsigned inputs by signed weights."""
        return 128 if target.int8 in ("vpdpbusd", "vpmaddubsw") else 0

    def pack(self, code: KernelCode, count: int, blocks: Blocks, places: Places) -> None:
        rotated = ((block, self.rotate(code, values)) for block, values in blocks)
        for block, step, rounded in self.round_inputs(code, count, rotated, self.input_offset(code.target)):
            words, scale = places(block)
            scale[0] = step
            for first in range(0, len(rounded), self.per_word):
                narrow = _joined(rounded[first : first + self.per_word]).convert("trunc", self.element)
                words.of(self.element).store(first * code.lanes, narrow)

    def rotate(self, code: KernelCode, values: list[Value]) -> list[Value]:
        if self.block == _ODD_BLOCK:
            return _mixed([_hadamard_within(value) for value in values])
        count = self.rotated_vectors(code.target)
        return [value for at in range(0, len(values), count) for value in _hadamard(values[at:][:count])]

    def round_inputs(
        self, code: KernelCode, count: int, blocks: Blocks, offset: int, as_weights: bool = False
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Gives each block's number, its step, and words whose low bits are the rounded numbers.

        Roots and divisions are slow, so a pass between two others does them for a block in each lane.
        """
        room = count + -count % code.lanes
        measures, inverses, steps = code.stack(F32, 2 * room), code.stack(F32, room), code.stack(F32, room)
        for kind in range(2):
            measures.store((kind + 1) * room - code.lanes, code.vector(1.0))
        kept = None  # the blocks' values, for the last pass
        for block, values in blocks:
            size = len(values) * code.lanes
            kept = kept or code.stack(F32, count * size)
            for index, value in enumerate(values):
                kept.store(block * size + index * code.lanes, value)
            for kind, measure in enumerate(self.measure(code, values)):
                measures.store(block + kind * room, measure.shuffle([0]))
        assert kept is not None
        with code.loop(0, room, code.lanes) as first:
            peak, other = measures.load(first), measures.load(first + room)
            levels = self.levels(code, [peak, other], as_weights)
            inverses.store(first, levels / peak)
            steps.store(first, peak / levels)
        with code.loop(0, count) as block:
            values = [kept.load(block * size + at) for at in range(0, size, code.lanes)]
            inverse = inverses[block]
            yield block, steps[block], [code.fma(x, inverse, ROUNDER + offset).bits_as(I32) for x in values]

    def start(self, code: KernelCode, steps: Pointer) -> Value:
        return self.as_sums(steps.of(I32).load(code.target.panel))

    def as_sums(self, words: Value) -> Value:
        return words

    def as_floats(self, code: KernelCode, total: Value) -> Value:
        return total.convert("sitofp", F32)

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        lanes, kind = code.lanes, total.raw.type
        left, right = (word.bits_as(I8, 4 * lanes) for word in (inputs, weights))
        if code.target.int8 == "vpdpbusd":
            return code.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, total, left, right)
        if code.target.int8 == "sdot":
            return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, left, right)
        return self.portable_multiply_add(total, left, right)

    def multiply_row(self, code: KernelCode, totals: Row, inputs: Value, weights: Row) -> Row:
        if code.target.int8 != "vpmaddubsw" or len(totals) != 2:
            return super().multiply_row(code, totals, inputs, weights)
        # LLVM would alternate multiplications and additions. With AVX2, two of each in turn are faster.
        first, second = super().multiply_row(code, [self.as_sums(code.vector(0, I32))] * 2, inputs, weights)
        return [totals[0] + code.after(first, second), totals[1] + second]

    def portable_multiply_add(self, total: Value, left: Value, right: Value) -> Value:
        products = left.convert("sext", I32) * right.convert("sext", I32)
        for place in range(self.per_word):
            total += products.shuffle(list(range(place, products.lanes, self.per_word)))
        return total

    def finish(self, code: KernelCode, total: Value, before: Value, scale: Value, steps: Value) -> Value:
        return code.fma(total.convert("sitofp", F32) * steps, scale, before)


class Int8InShorts(Int8):
    """Sums bytes' products in 16 bits, which halves the multiplications on x86 without dot products.

    Each half of a word sums half of a part's products. No sum exceeds the product of the two
    vectors' lengths, so the scales bound those; rounding adds less than 3 to each. Partial sums
    may wrap around, as the inputs' offset does. The parts of a block share the inputs' scale, and
    the transform, which evens out their lengths.
    """

    weight_length, input_length = 140.0, 226.0
    largest_weight = 63.0  # or the instruction's own sum of a pair would saturate

    def __init__(self, parts: int = 1) -> None:
        self.parts, self.block = parts, parts * _PART

    def rotated_vectors(self, target: Target) -> int:
        return self.block // target.lanes

    def rounded(self, weights: Weights, target: Target) -> Weights:
        """Gives each half its own step, as a 16-bit multiple of its output's factor."""
        blocks, most = self.rotated(weights, target), _MOST_MULTIPLE // self.parts
        blocks = blocks.reshape(len(blocks), -1, _PART)
        halves = blocks.reshape(*blocks.shape[:2], -1, 2, 2).swapaxes(2, 3).reshape(*blocks.shape[:2], 2, -1)
        peak, length = np.abs(halves).max(axis=-1), np.sqrt(np.einsum("...i,...i", halves, halves))
        levels = np.floor(peak / np.maximum(length, 1e-20) * self.weight_length)
        steps = peak / levels.clip(1, self.largest_weight)
        factors = np.maximum(steps.max(axis=(1, 2), keepdims=True), 1e-20) / most
        multiples = np.ceil(steps / factors).clip(1, most)
        codes = np.rint(halves / (multiples * factors)[..., None]).astype(np.int8)
        offsets = codes.sum(axis=-1, dtype=np.int16) * np.int16(-self.input_offset(target))
        scales = np.concatenate([multiples.astype(np.int16), offsets], axis=-1).view(np.float32)
        codes = codes.view(np.int16).swapaxes(2, 3).reshape(*blocks.shape[:2], -1).view(np.int8)
        return replace(Weights.rounded(codes, weights.inputs, scales), factors=factors.ravel())

    def measure(self, code: KernelCode, values: list[Value]) -> list[Value]:
        """Adds the squared length of the longest half of any part."""
        size, halves = len(values) // self.parts, []
        for part in (values[first : first + size] for first in range(0, len(values), size)):
            squares = functools.reduce(lambda total, x: code.fma(x, x, total), part, code.vector(1e-36))
            halves.append(sum_by_half(code, squares))
        longest = functools.reduce(code.maximum, halves)
        return [*super().measure(code, values), code.maximum(longest, longest.exchanged(2))]

    def levels(self, code: KernelCode, measures: list[Value], as_weights: bool) -> Value:
        peak, length = measures[0], code.math("sqrt", measures[1])
        if as_weights:
            return levels_within(code, length, peak, self.weight_length, self.largest_weight)
        return levels_within(code, length, peak, self.input_length, self.largest)

    def as_sums(self, words: Value) -> Value:
        return words.bits_as(I16, 2 * words.lanes)

    def as_floats(self, code: KernelCode, total: Value) -> Value:
        ones = code.value(1, I16).broadcast(total.lanes)
        return self.end_part(code, total, ones).convert("sitofp", F32)

    def end_part(self, code: KernelCode, total: Value, steps: Value) -> Value:
        """Adds up the halves of each word of sums, times their multiples."""
        multiples = steps.bits_as(I16, total.lanes)
        return code.call(_PAIRWISE[code.lanes][1], ir.VectorType(I32, code.lanes), total, multiples)

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        left, right = (word.bits_as(I8, 4 * code.lanes) for word in (inputs, weights))
        return total + code.call(_PAIRWISE[code.lanes][0], total.raw.type, left, right)

    def finish(self, code: KernelCode, total: Value, before: Value, scale: Value, steps: Value) -> Value:
        return code.fma(total.convert("sitofp", F32), scale, before)


class Int16(Int8):
    """Multiplies 16-bit integers, which are finer than bfloat16 and up to twice as fast as float32."""

    per_word = 2
    form, element, largest = "int16", I16, 4095  # a block's products then add up within 32 bits

    def __init__(self, inputs: int = 0) -> None:
        # Padding is multiplied too, so take the block size that needs less of it.
        self.block = min((128, 96), key=lambda block: -inputs % block)

    def rotated_vectors(self, target: Target) -> int:
        return 1

    def input_offset(self, target: Target) -> int:
        return 0

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        left, right = (word.bits_as(I16, 2 * code.lanes) for word in (inputs, weights))
        if code.target.int16 == "vpmaddwd":
            return total + code.call(_PAIRWISE[code.lanes][1], total.raw.type, left, right)
        if code.target.int16:
            name = f"llvm.x86.avx512.vpdpwssd.{32 * code.lanes}"
            return code.call(name, total.raw.type, total, left, right)
        return self.portable_multiply_add(total, left, right)


_PAIRWISE = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def arithmetic_for(name: str, target: Target, inputs: int) -> Float32:
    if name == "int16":
        return Int16(inputs)
    if name == "int8" and target.int8 == "vpmaddubsw":
        # Four parts fit in the registers only as 16-lane vectors. They never add padding.
        return Int8InShorts(math.gcd(-(-inputs // _PART), 4 if target.lanes == 16 else 1))
    if name == "int8":
        return Int8(inputs, target.lanes)
    return {"float32": Float32, "bfloat16": BFloat16}[name]()


def peak_of(code: KernelCode, values: list[Value]) -> Value:
    """Finds each lane's largest magnitude. It compares integers, so that a NaN wins and propagates."""
    return functools.reduce(code.maximum, [value.bits_as(I32) & 0x7FFFFFFF for value in values]).bits_as(F32)


def sum_by_half(code: KernelCode, vector: Value) -> Value:
    """Adds up the lanes whose bytes will lie in the same half of a word."""
    for distance in (1, 4, 8)[: code.lanes.bit_length() - 2]:
        vector += vector.exchanged(distance)
    return vector


def levels_within(code: KernelCode, length: Value, peak: Value, longest: float, largest: float) -> Value:
    """Finds the greatest integer for a vector's peak that keeps the vector's length within `longest`."""
    levels = (peak * longest / length - 0.5 + ROUNDER) - ROUNDER
    return code.maximum(code.minimum(levels, float(largest)), 1.0)


def _joined(vectors: list[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    left, right = _joined(vectors[: len(vectors) // 2]), _joined(vectors[len(vectors) // 2 :])
    return left.shuffle(list(range(2 * left.lanes)), right)


def _hadamard(parts: list[Any]) -> list[Any]:
    """Applies the Hadamard transform across vectors or arrays, whose number is a power of two."""
    if len(parts) == 1:
        return parts
    half = len(parts) // 2
    pairs = list(zip(_hadamard(parts[:half]), _hadamard(parts[half:]), strict=True))
    return [left + right for left, right in pairs] + [left - right for left, right in pairs]


def _hadamard_within(vector: Value) -> Value:
    """Applies the Hadamard transform across a vector's lanes."""
    for distance in (1 << bit for bit in range(vector.lanes.bit_length() - 1)):
        signs = ir.Constant(
            vector.raw.type, [-1.0 if lane & distance else 1.0 for lane in range(vector.lanes)]
        )
        vector = vector.code.fma(vector, Value(vector.code, signs), vector.exchanged(distance))
    return vector


def _mixed(parts: list[Any]) -> list[Any]:
    """Stands in for the Hadamard transform of three times a power of two: a reflection mixes the thirds."""
    size = len(parts) // 3
    thirds = [_hadamard(parts[at : at + size]) for at in range(0, len(parts), size)]
    shifts = [(first + second + third) * (2 / 3) for first, second, third in zip(*thirds, strict=True)]
    return [part - shift for third in thirds for part, shift in zip(third, shifts, strict=True)]


def widen(code: KernelCode, form: str, words: Value, scale: Any = None, bias: Any = None) -> list[Value]:
    """Unpacks a vector of words into floats, one vector for each input."""
    if form == "bfloat16":
        return [(words << 16).bits_as(F32), (words & -0x10000).bits_as(F32)]
    if form == "float16":
        return [_from_half(code, half) for half in (words & 0xFFFF, words >> 16)]
    bits = 32 // inputs_per_word(form)
    codes = [(words >> shift & 2**bits - 1).convert("sitofp", F32) for shift in range(0, 32, bits)]
    return [code.fma(value, scale, bias) for value in codes]


def _from_half(code: KernelCode, bits: Value) -> Value:
    if code.target.converts_halves:
        return bits.convert("trunc", I16).bits_as(F16).convert("fpext", F32)
    return (((bits & 0x8000) << 16) + ((bits & 0x7FFF) << 13)).bits_as(F32) * 2.0**112
