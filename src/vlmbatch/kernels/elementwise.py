"""The small kernels: norms, pixels, activations, rotary positions and the gated delta rule."""

from dataclasses import dataclass

import numpy as np

from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.functions import activation, normaliser
from vlmbatch.kernels.kernel import KernelCode, kernel, rows_of, stride
from vlmbatch.kernels.language import F16, F32, I8, I64, Variable
from vlmbatch.kernels.target import host

_ROWS_PER_TASK = 32
_TOKENS_PER_TASK = 4  # so that the threads share those of a decode step
_VALUES_PER_TASK = 1 << 14


@dataclass(frozen=True)
class Norm:
    """Normalises the last axis: layer norm if centred, else RMS norm."""

    weight: np.ndarray
    bias: np.ndarray
    eps: float
    centred: bool

    def __call__(self, x: np.ndarray) -> np.ndarray:
        rows = rows_of(x.reshape(-1, x.shape[-1]))
        out = empty(*rows.shape)
        run = _norm(host(), rows.shape[1], self.centred, self.eps)
        run(-(-len(rows) // _ROWS_PER_TASK), rows, stride(rows), len(rows), self.weight, self.bias, out)
        return out.reshape(x.shape)


def activate(name: str, x: np.ndarray) -> np.ndarray:
    x, out = np.ascontiguousarray(x, np.float32), empty(*x.shape)
    _activate(host(), name)(-(-x.size // _VALUES_PER_TASK), x, x.size, out)
    return out


def normalise_pixels(patches: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Computes `(patches / 255 - mean) / deviation` on rows of bytes or floats."""
    are_bytes, (rows, width) = patches.dtype == np.uint8, patches.shape
    if not mean.shape == deviation.shape == (width,):
        raise ValueError(f"patches of {width} values were given means of {mean.shape}")
    patches, out = np.ascontiguousarray(patches, np.uint8 if are_bytes else np.float32), empty(rows, width)
    run = _normalise_pixels(host(), width, are_bytes)
    run(-(-rows // _ROWS_PER_TASK), patches, rows, mean, deviation, out)
    return out


def rotate_and_store(
    qkv: np.ndarray, cos: np.ndarray, sin: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray
) -> None:
    """Rotates the queries and keys of `qkv` [token, head, dim] in place, and caches keys and values.

    `cos` and `sin` are [token, pair]; `keys` and `values` are [head, slot, dim], in floats or halves.
    """
    tokens, heads, dim = qkv.shape
    run = _rotate_and_store(host(), heads, len(keys), dim, cos.shape[1], keys.itemsize == 2)
    run(-(-tokens // _TOKENS_PER_TASK), qkv, stride(qkv), tokens, cos, sin, keys, values, stride(keys), slots)


@kernel
def _norm(code: KernelCode, width: int, centred: bool, eps: float) -> None:
    x, x_stride, rows = code.pointer(), code.integer(), code.integer()
    weight, bias, out = code.pointer(), code.pointer(), code.pointer()
    first = code.task * _ROWS_PER_TASK
    with code.loop(first, code.minimum(first + _ROWS_PER_TASK, rows)) as index:
        row = x + index * x_stride
        normalise = normaliser(code, row, width, centred, eps)
        for at, mask in code.chunks(width):
            value = code.fma(normalise(row.load(at, mask)), weight.load(at, mask), bias.load(at, mask))
            out.store(index * width + at, value, mask)


@kernel
def _activate(code: KernelCode, name: str) -> None:
    x, size, out = code.pointer(), code.integer(), code.pointer()
    first = code.task * _VALUES_PER_TASK
    stop = code.minimum(first + _VALUES_PER_TASK, size)
    with code.loop(first, stop, code.lanes) as at:
        mask = code.first_lanes(stop - at)
        out.store(at, activation(code, name, x.load(at, mask)), mask)


@kernel
def _normalise_pixels(code: KernelCode, width: int, are_bytes: bool) -> None:
    patches, rows = code.pointer(I8 if are_bytes else F32), code.integer()
    mean, deviation, out = code.pointer(), code.pointer(), code.pointer()
    first = code.task * _ROWS_PER_TASK
    with code.loop(first * width, code.minimum(first + _ROWS_PER_TASK, rows) * width, width) as row:
        for at, mask in code.chunks(width):
            value = patches.load(row + at, mask)
            value = value.convert("uitofp", F32) if are_bytes else value
            out.store(row + at, (value / 255.0 - mean.load(at, mask)) / deviation.load(at, mask), mask)


@kernel
def _rotate_and_store(
    code: KernelCode, heads: int, kv_heads: int, dim: int, pairs: int, in_halves: bool
) -> None:
    qkv, qkv_stride, tokens = code.pointer(), code.integer(), code.integer()
    cos, sin = code.pointer(), code.pointer()
    keys, values = (code.pointer(F16 if in_halves else F32) for _ in range(2))
    head_stride, slots = code.integer(), code.pointer(I64)
    first = code.task * _TOKENS_PER_TASK
    with code.loop(first, code.minimum(first + _TOKENS_PER_TASK, tokens)) as token:
        row = qkv + token * qkv_stride
        with code.loop(0, heads - kv_heads) as head:
            low, high = row + head * dim, row + (head * dim + pairs)
            for at, mask in code.chunks(pairs):
                c, s = cos.load(token * pairs + at, mask), sin.load(token * pairs + at, mask)
                a, b = low.load(at, mask), high.load(at, mask)
                low.store(at, a * c - b * s, mask)
                high.store(at, b * c + a * s, mask)
        for cache, first_head in ((keys, heads - 2 * kv_heads), (values, heads - kv_heads)):
            with code.loop(0, kv_heads) as head:
                source = row + (head + first_head) * dim
                place = cache + (head * head_stride + slots[token] * dim)
                for at, mask in code.chunks(dim):
                    place.store_floats(at, source.load(at, mask), mask)


@kernel
def delta_rule(code: KernelCode, key_heads: int, key_dim: int, heads: int, dim: int) -> None:
    """Runs the gated delta rule. A task is one head of one sequence, whose memory is [key dim, value dim]."""
    length = code.integer()
    queries, keys, values, kept, written, before, out, after = (code.pointer() for _ in range(8))
    first, head, start = code.task // heads * length, code.task % heads, code.task * (key_dim * dim)
    memory = code.stack(F32, key_dim * code.lanes)
    for column, mask in code.chunks(dim):
        with code.loop(0, key_dim) as row:
            memory.store(row * code.lanes, before.load(start + row * dim + column, mask))
        with code.loop(first, first + length) as token:
            at, key_at = token * heads + head, (token * key_heads + head // (heads // key_heads)) * key_dim
            recalled, answer, keep = Variable(code.vector(0.0)), Variable(code.vector(0.0)), kept[at]
            with code.loop(0, key_dim) as row:
                recalled.set(code.fma(memory.load(row * code.lanes), keys[key_at + row], recalled.get()))
            change = (values.load(at * dim + column, mask) - recalled.get() * keep) * written[at]
            with code.loop(0, key_dim) as row:
                cell = code.fma(change, keys[key_at + row], memory.load(row * code.lanes) * keep)
                memory.store(row * code.lanes, cell)
                answer.set(code.fma(cell, queries[key_at + row], answer.get()))
            out.store(at * dim + column, answer.get(), mask)
        with code.loop(0, key_dim) as row:
            after.store(start + row * dim + column, memory.load(row * code.lanes), mask)
