"""The precisions of the matmul. They differ only in what a 32-bit word holds and how words multiply."""

from typing import Any

from llvmlite import ir

from vlmbatch.kernels.kernel import KernelCode
from vlmbatch.kernels.language import BF16, F16, F32, I8, I16, I32, Pointer, Value
from vlmbatch.kernels.target import Target
from vlmbatch.kernels.weights import INPUTS_PER_WORD, Weights


class Float32:
    block = 64  # inputs summed at a time: their weights stay in the first-level cache
    per_word = 1

    def prepare(self, weights: Weights, target: Target) -> Weights:
        return weights

    def pack(self, code: KernelCode, values: list[Value], place: Pointer, scale: Pointer) -> None:
        """Stores one row's block of inputs as words."""
        for index, value in enumerate(values):
            place.store(index * code.lanes, value)

    def start(self, code: KernelCode, weight_scales: Pointer) -> Value:
        return code.vector(0.0)

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        return code.fma(inputs.bits_as(F32), weights.bits_as(F32), total)

    def finish(
        self, code: KernelCode, total: Value, before: Value, scale: Pointer, weight_scales: Pointer
    ) -> Value:
        return before + total


class BFloat16(Float32):
    block = 128
    per_word = 2

    def prepare(self, weights: Weights, target: Target) -> Weights:
        return weights.as_bfloat16()

    def pack(self, code: KernelCode, values: list[Value], place: Pointer, scale: Pointer) -> None:
        for index, value in enumerate(values):
            bits = value.bits_as(I32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            place.of(I16).store(index * code.lanes, rounded.convert("trunc", I16))

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        name = {
            "vdpbf16ps": "llvm.x86.avx512bf16.dpbf16ps.512",
            "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
        }.get(code.target.bfloat16 or "")
        if name:
            pairs = [word.bits_as(BF16, 2 * code.lanes) for word in (inputs, weights)]
            return code.call(name, total.raw.type, total, *pairs)
        for left, right in zip(
            widen(code, "bfloat16", inputs), widen(code, "bfloat16", weights), strict=True
        ):
            total = code.fma(left, right, total)
        return total


class Int8(Float32):
    """Bytes, with a scale for each block of each row and of each output. Rows never share a scale."""

    block = 128
    per_word = 4
    element, largest = I8, 127

    def prepare(self, weights: Weights, target: Target) -> Weights:
        # vpmaddubsw adds pairs in 16 bits, which only 7-bit weights cannot overflow.
        largest = 63 if target.int8 == "vpmaddubsw" else 127
        return weights.as_integers("int8", self.block, largest, self.input_offset(target))

    def input_offset(self, target: Target) -> int:
        """x86 multiplies unsigned inputs by signed weights."""
        return 128 if target.int8 in ("vpdpbusd", "vpmaddubsw") else 0

    def pack(self, code: KernelCode, values: list[Value], place: Pointer, scale: Pointer) -> None:
        # Magnitudes are compared as integers, where a NaN is the largest, so that it reaches the output.
        largest = code.vector(1e-20).bits_as(I32)
        for value in values:
            largest = code.maximum(largest, value.bits_as(I32) & 0x7FFFFFFF)
        step = code.reduce(largest, code.maximum).bits_as(F32) / float(self.largest)
        scale.store(0, step.shuffle([0]))
        inverse, rounder = 1.0 / step, 1.5 * 2**23 + self.input_offset(code.target)
        for index, value in enumerate(values):
            rounded = code.fma(value, inverse, rounder).bits_as(I32).convert("trunc", self.element)
            place.of(self.element).store(index * code.lanes, rounded)

    def start(self, code: KernelCode, weight_scales: Pointer) -> Value:
        return weight_scales.of(I32).load(code.target.panel)

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        lanes, kind = code.lanes, total.raw.type
        left, right = (word.bits_as(I8, 4 * lanes) for word in (inputs, weights))
        if code.target.int8 == "vpdpbusd":
            return code.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, total, left, right)
        if code.target.int8 == "sdot":
            return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, left, right)
        if code.target.int8 == "vpmaddubsw":
            bytes_, pairs = _PAIRWISE[lanes]
            halves = code.call(bytes_, ir.VectorType(I16, 2 * lanes), left, right)
            return total + code.call(pairs, kind, halves, code.value(1, I16).spread(2 * lanes))
        products = left.convert("sext", I32) * right.convert("sext", I32)
        for byte in range(4):
            total += products.shuffle(list(range(byte, 4 * lanes, 4)))
        return total

    def finish(
        self, code: KernelCode, total: Value, before: Value, scale: Pointer, weight_scales: Pointer
    ) -> Value:
        return code.fma(total.convert("sitofp", F32) * weight_scales.load(), scale[0], before)


class Int16(Int8):
    """Finer than bfloat16 and twice as fast as float32, for the layers that bytes would harm."""

    per_word = 2
    element, largest = I16, 4095  # a block's products then add up within 32 bits

    def prepare(self, weights: Weights, target: Target) -> Weights:
        return weights.as_integers("int16", self.block, self.largest, 0)

    def input_offset(self, target: Target) -> int:
        return 0

    def multiply_add(self, code: KernelCode, total: Value, inputs: Value, weights: Value) -> Value:
        left, right = (word.bits_as(I16, 2 * code.lanes) for word in (inputs, weights))
        if code.target.int16:
            return code.call(
                f"llvm.x86.avx512.vpdpwssd.{32 * code.lanes}", total.raw.type, total, left, right
            )
        products = left.convert("sext", I32) * right.convert("sext", I32)
        even, odd = (products.shuffle(list(range(half, 2 * code.lanes, 2))) for half in range(2))
        return total + even + odd


ARITHMETIC: dict[str, Float32] = {
    "float32": Float32(),
    "bfloat16": BFloat16(),
    "int8": Int8(),
    "int16": Int16(),
}
_PAIRWISE = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def widen(code: KernelCode, form: str, words: Value, scale: Any = None, bias: Any = None) -> list[Value]:
    """The floats that a vector of words holds, one vector for each input."""
    if form == "bfloat16":
        return [(words << 16).bits_as(F32), (words & -0x10000).bits_as(F32)]
    if form == "float16":
        return [_from_half(code, half) for half in (words & 0xFFFF, words >> 16)]
    bits = 32 // INPUTS_PER_WORD[form]
    codes = [(words >> shift & 2**bits - 1).convert("sitofp", F32) for shift in range(0, 32, bits)]
    return [code.fma(value, scale, bias) for value in codes]


def _from_half(code: KernelCode, bits: Value) -> Value:
    if "f16c" in code.target.features or code.target.triple.startswith("aarch64"):
        return bits.convert("trunc", I16).bits_as(F16).convert("fpext", F32)
    return (((bits & 0x8000) << 16) + ((bits & 0x7FFF) << 13)).bits_as(F32) * 2.0**112
