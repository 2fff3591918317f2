"""Replacements for MLX's functions. Each takes the arguments of the one that it replaces."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vlmbatch.kernels.elementwise import Norm, activate
from vlmbatch.models.general.routing.attention import attention, softmax
from vlmbatch.models.general.routing.host import UseMlxError, floats, or_mlx
from vlmbatch.models.patches import Patch

_FEW = 2048  # values, which MLX is through with sooner than they can be fetched
_ACTIVATIONS = {"gelu": "gelu", "gelu_approx": "gelu_tanh", "gelu_fast_approx": "gelu_quick", "silu": "silu"}
_ELEMENTWISE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{name: getattr(np, name) for name in ("cos", "exp", "log", "log1p", "sin", "tanh")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _many(x: Any) -> np.ndarray:
    if getattr(x, "size", 0) <= _FEW:
        raise UseMlxError
    return floats(x)


def _elementwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[Any], np.ndarray]:
    return lambda x: function(_many(x))


def _softmax(x: Any, axis: Any = None, precise: bool = False) -> np.ndarray:
    return softmax(_many(x), tuple(axis) if isinstance(axis, list) else axis)


def _power(x: Any, exponent: Any) -> np.ndarray:
    if exponent not in (2, 3) if isinstance(exponent, int | float) else True:
        raise UseMlxError
    return np.asarray(functools.reduce(operator.mul, [_many(x)] * int(exponent)))


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float, centred: bool = True) -> np.ndarray:
    rows = _many(x)
    weight, bias = (
        np.full(x.shape[-1], default, np.float32) if one is None else np.ascontiguousarray(floats(one))
        for one, default in ((weight, 1), (bias, 0))
    )
    if not weight.shape == bias.shape == x.shape[-1:]:
        raise UseMlxError
    return Norm(weight, bias, float(eps), centred)(rows)


def _rms_norm(x: Any, weight: Any, eps: float) -> np.ndarray:
    return _layer_norm(x, weight, None, eps, centred=False)


def _matmul(left: Any, right: Any) -> np.ndarray:
    left, right = floats(left), floats(right)
    if right.ndim == 2 and left.ndim > 2:  # one large product, not many small ones
        return np.asarray(left.reshape(-1, left.shape[-1]) @ right).reshape(*left.shape[:-1], -1)
    return np.asarray(left @ right)


def _addmm(c: Any, a: Any, b: Any, alpha: float = 1.0, beta: float = 1.0) -> np.ndarray:
    return alpha * _matmul(a, b) + beta * floats(c)


def _einsum(subscripts: str, *operands: Any) -> np.ndarray:
    return np.asarray(np.einsum(subscripts, *map(floats, operands), optimize=True))


def _rope(
    x: Any, dims: int, *, traditional: bool, base: float | None, scale: float, offset: Any, freqs: Any = None
) -> np.ndarray:
    if not isinstance(offset, int):
        raise UseMlxError
    rows, half = floats(x), dims // 2
    rates = _rates(half, base) if freqs is None else 1 / floats(freqs)
    angles = (np.arange(offset, offset + x.shape[-2], dtype=np.float32) * np.float32(scale))[:, None] * rates
    low, high = (slice(0, dims, 2), slice(1, dims, 2)) if traditional else (slice(half), slice(half, dims))
    cos, sin, out = np.cos(angles), np.sin(angles), rows.copy()
    out[..., low] = rows[..., low] * cos - rows[..., high] * sin
    out[..., high] = rows[..., high] * cos + rows[..., low] * sin
    return out


@functools.cache
def _rates(pairs: int, base: float) -> np.ndarray:
    return np.asarray(base ** (-np.arange(pairs) / pairs), np.float32)


def routes(arithmetic: str) -> list[Patch]:
    table: list[Patch] = [
        (mx.fast, "scaled_dot_product_attention", functools.partial(attention, arithmetic)),
        (mx.fast, "layer_norm", _layer_norm),
        (mx.fast, "rms_norm", _rms_norm),
        (mx.fast, "rope", _rope),
        (mx.array, "__matmul__", _matmul),
        (mx.array, "__pow__", _power),
        (mx, "matmul", _matmul),
        (mx, "addmm", _addmm),
        (mx, "einsum", _einsum),
        (mx, "softmax", _softmax),
        *((mx, f"conv{rank}d", convolve) for rank in (1, 2, 3)),
        *((mx, name, _elementwise(function)) for name, function in _ELEMENTWISE.items()),
        *(
            (owner, name, _elementwise(functools.partial(activate, kernel)))
            for owner in (nn, nn.layers.activations)
            for name, kernel in _ACTIVATIONS.items()
        ),
    ]
    return [(owner, name, or_mlx(route)) for owner, name, route in table]


def convolve(
    input: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> np.ndarray:
    x, kernel = floats(input), floats(weight)
    rank, channels, outputs = x.ndim - 2, x.shape[-1], len(kernel)
    if kernel.ndim != x.ndim or kernel.shape[-1] * groups != channels:
        raise UseMlxError  # which has the words for it
    stride, padding, dilation = (np.broadcast_to(one, rank).tolist() for one in (stride, padding, dilation))
    if any(padding):
        x = np.pad(x, [(0, 0), *((edge, edge) for edge in padding), (0, 0)])
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[1:-1], dilation, strict=True)]
    windows = sliding_window_view(x, reach, axis=tuple(range(1, rank + 1)))
    steps = [slice(None, None, step) for step in (1, *stride, 1, *dilation)]
    windows = np.moveaxis(windows[tuple(steps)], rank + 1, -1)  # [batch, place..., tap..., channel]
    places = windows.shape[: rank + 1]
    if groups == channels == outputs:
        taps = "xyz"[:rank]
        filters = np.ascontiguousarray(np.moveaxis(kernel[..., 0], 0, -1))
        return np.asarray(np.einsum(f"...{taps}c,{taps}c->...c", windows, filters))
    parts = [
        own.reshape(-1, filters[0].size) @ filters.reshape(len(filters), -1).T
        for own, filters in zip(np.split(windows, groups, axis=-1), np.split(kernel, groups), strict=True)
    ]
    return np.concatenate(parts, axis=1).reshape(*places, outputs)
