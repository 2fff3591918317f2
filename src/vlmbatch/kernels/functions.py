"""Mathematical functions on vectors, for use inside kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from vlmbatch.kernels.kernel import KernelCode
from vlmbatch.kernels.language import F32, I8, I16, I32, Code, Pointer, Value, Variable

_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
MASKED = -1e30  # the score of a masked key
_EXP_RANGE = 60.0  # keeps products clear of subnormal numbers, which are very slow
_EXP2_SERIES = {
    2: [1.0004431, 0.7034480, 0.2384289],
    3: [0.9999280735, 0.6932609903, 0.2426111222, 0.0551716691],
}
_ALL_LANES, _DOWN_QUIETLY, _USUAL_ROUNDING = I16(-1), I32(9), I32(4)  # operands of AVX-512's intrinsics


def exp(code: Code, x: Value) -> Value:
    """Computes e**x within two units in the last place. It is zero below -60, and capped above 60."""
    clamped = code.minimum(code.maximum(x, -_EXP_RANGE), _EXP_RANGE)
    shifted = code.fma(clamped, 1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = code.fma(power, _LN2_HIGH - math.log(2), code.fma(power, -_LN2_HIGH, clamped))
    series = polynomial(code, rest, [1 / math.factorial(n) for n in range(7)])
    scaled = series * ((shifted.bits_as(I32) + 127) << 23).bits_as(F32)
    return code.select(x < -_EXP_RANGE, 0.0, scaled)


def rough_exp2(code: KernelCode, x: Value, degree: int) -> Value:
    """Computes 2**x for x from -20 to 100, within 2e-3 at degree two and 1e-4 at three."""
    x = code.maximum(x, -20.0)
    if _has_power_instructions(code):
        name, more = "llvm.x86.avx512.mask.{}.ps.512", (x, _ALL_LANES, _USUAL_ROUNDING)
        fraction = code.call(name.format("reduce"), x.raw.type, x, _DOWN_QUIETLY, *more)
        moved = np.polynomial.Polynomial(_EXP2_SERIES[degree])(np.polynomial.Polynomial([-0.5, 1.0]))
        power = polynomial(code, fraction, (moved.coef.astype(float) * math.sqrt(2)).tolist())
        return code.call(name.format("scalef"), x.raw.type, power, x, *more)
    shifted = x + ROUNDER
    series: Value = polynomial(code, x - (shifted - ROUNDER), _EXP2_SERIES[degree])
    return (series.bits_as(I32) + (shifted.bits_as(I32) << 23)).bits_as(F32)


def exp2_in_bytes(code: KernelCode, slope: Value, shift: Value) -> Callable[[list[Value]], Value]:
    """Gives what packs `255 * 2**(x * slope + shift)` of four vectors into words, with AVX-512.

    The power must not be positive. It is rounded to a 64th, so that the rest can work on 16 bits and a table.
    """
    words, shorts = ir.VectorType(I32, 16), ir.VectorType(I16, 32)
    # Ten octaves down, a byte is zero. What lies further down is packed as that.
    slope, shift = slope * 64.0, code.fma(shift, 64.0, 64.0 * 10)
    table = [round(255 * 2 ** (5 + step / 64)) for step in range(64)]
    low, high, ones = (ir.Constant(shorts, numbers) for numbers in (table[:32], table[32:], [1] * 32))

    def call(name: str, returns: Any, *arguments: Any) -> Value:
        return code.call(f"llvm.x86.avx512.{name}.512", returns, *arguments)

    def in_shorts(pair: list[Value]) -> Value:
        more = code.vector(0, I32), _ALL_LANES, _USUAL_ROUNDING
        powers = [call("mask.cvtps2dq", words, code.fma(x, slope, shift), *more) for x in pair]
        power = call("packusdw", shorts, *powers)
        octave = call("psllv.w", shorts, ones, power >> 6)
        return call("pmul.hr.sw", shorts, call("vpermi2var.hi", shorts, low, power, high), octave)

    def in_words(vectors: list[Value]) -> Value:
        packed = call("packuswb", ir.VectorType(I8, 64), in_shorts(vectors[:2]), in_shorts(vectors[2:]))
        order = [at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(64)]
        return packed.shuffle(order).bits_as(I32, 16)

    return in_words


def _has_power_instructions(code: KernelCode) -> bool:
    return code.lanes == 16 and "avx512dq" in code.target.features


def _exp(code: KernelCode, x: Value, slope: float, is_rough: bool) -> Value:
    """Computes e**(slope * x), for a product that is not positive."""
    return rough_exp2(code, x * (slope / math.log(2)), 3) if is_rough else exp(code, x * slope)


def _swish(code: KernelCode, x: Value, slopes: list[float], is_rough: bool) -> Value:
    """Computes x * sigmoid(x * slope), where the slope is a polynomial in the square of x."""
    unit = -1 / math.log(2) if is_rough else -1.0
    power = x * polynomial(code, x * x, [slope * unit for slope in slopes])
    if not is_rough:
        return x / (exp(code, power) + 1.0)
    if not _has_power_instructions(code):
        return x / (rough_exp2(code, code.minimum(power, 80.0), 3) + 1.0)
    # Dividing 16 lanes takes as long as all the rest, and 14 bits of the reciprocal are enough.
    divisor = rough_exp2(code, power, 3) + 1.0
    return x * code.call("llvm.x86.avx512.rcp14.ps.512", x.raw.type, divisor, divisor, _ALL_LANES)


def soft_capped(code: Code, scores: Value, softcap: float) -> Value:
    """Computes `softcap * tanh(scores / softcap)`. A cap of zero leaves the scores alone."""
    return (1.0 - 2.0 / (exp(code, scores / softcap * 2.0) + 1.0)) * softcap if softcap else scores


def polynomial(code: Code, x: Value, coefficients: list[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = code.fma(x, total, coefficient)
    return total


def _gelu(code: KernelCode, x: Value, is_rough: bool) -> Value:
    # erfc by Abramowitz and Stegun 7.1.26, good to 1.5e-7.
    t = 1.0 / code.fma(code.math("fabs", x), 0.3275911 / math.sqrt(2), 1.0)
    series = polynomial(code, t, [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = series * _exp(code, x * x, -0.5, is_rough) * 0.5
    return x * code.select(x < 0.0, tail, 1.0 - tail)


_SLOPES = {
    "gelu_tanh": [math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715],
    "gelu_quick": [1.702],
    "silu": [1.0],
}


def activation(code: KernelCode, name: str, x: Value, is_rough: bool = False) -> Value:
    """A rough one takes half the work, and is good to 2e-4: enough for what will be rounded to bytes."""
    return _gelu(code, x, is_rough) if name == "gelu" else _swish(code, x, _SLOPES[name], is_rough)


def normaliser(code: Code, row: Pointer, width: int, centred: bool, eps: float) -> Callable[[Value], Value]:
    """Measures a row, and returns what normalises its vectors: layer norm if centred, else RMS norm."""

    def mean(term: Callable[[Value], Value]) -> Value:
        total = Variable(code.vector(0.0))
        for offset, mask in code.chunks(width):
            value = term(row.load(offset, mask))
            total.set(total.get() + (value if mask is None else code.select(mask, value, 0.0)))
        return code.reduce(total.get(), Value.__add__) / float(width)

    centre = mean(lambda x: x) if centred else 0.0
    scale = 1.0 / code.math("sqrt", mean(lambda x: (x - centre) * (x - centre)) + eps)
    return lambda x: (x - centre) * scale


def transposed(vectors: list[Value]) -> list[Value]:
    """Transposes as many vectors as they have lanes."""
    half = len(vectors) // 2
    orders = [[first + lane // 2 + lane % 2 * 2 * half for lane in range(2 * half)] for first in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [left.shuffle(order, right) for left, right in pairs for order in orders]
    return vectors


def scalars_of(numbers: Pointer, step_stride: int, row_stride: int, height: int, step: Value) -> list[Value]:
    """Reads one step's scalars for `tile_product`."""
    return [numbers[step * step_stride + row * row_stride] for row in range(height)]


def tile_product(
    starts: list[list[Value]],
    depth: Value | int,
    scalars: Callable[[Value], list[Value]],
    panel: Pointer,
    multiply_add: Callable[[Value, Value, Value], Value],
) -> list[list[Value]]:
    """Sums a tile [row, vector] in registers. Each step adds a scalar for each row times a panel's row."""
    code, vectors = panel.code, len(starts[0])
    totals = [[Variable(start) for start in row] for row in starts]
    with code.loop(0, depth) as step:
        loaded = [panel.load((step * vectors + index) * code.lanes) for index in range(vectors)]
        for row, scalar in zip(totals, scalars(step), strict=True):
            repeated = scalar.broadcast(code.lanes)
            for total, vector in zip(row, loaded, strict=True):
                total.set(multiply_add(repeated, vector, total.get()))
    return [[total.get() for total in row] for row in totals]
