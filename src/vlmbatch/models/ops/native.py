"""The operations on MLX's own kernels, for Metal and CUDA. Tensors are MLX arrays."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.runner import Footprint
from vlmbatch.models.ops import DeltaRule, Dense, Heads, NormSpec
from vlmbatch.models.ops.native_cache import LaneCache, bucket, footprint

_ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_tanh": nn.gelu_approx,
    "gelu_quick": nn.gelu_fast_approx,
    "silu": nn.silu,
}
_EXACT_SHAPES = 32  # of a tower's attention, that run unpadded: enough for photos from a few cameras
_fused = functools.partial(mx.compile, shapeless=True)


class NativeOps:
    xp, is_lazy, is_int8, has_fine_bytes = mx, True, False, False

    def __init__(self, dtype: mx.Dtype) -> None:
        self._dtype, self.itemsize, self.cache_itemsize = dtype, dtype.size, dtype.size
        self.footprint: Footprint | None = footprint
        self._exact_shapes: set[tuple[int, int]] = set()

    def linear(
        self,
        *modules: nn.Module,
        norm: NormSpec | None = None,
        activation: str | None = None,
        gated: bool = False,
        precise: bool = True,
    ) -> Dense:
        layers = [getattr(module, "as_linear", module) for module in _joined(modules)]
        normalise = norm and self.norm(norm)

        # A matrix product adds either a bias or the residual as it writes its result.
        adds = not activation and [type(one) for one in layers] == [nn.Linear] and "bias" not in layers[0]

        def apply(x: mx.array, residual: mx.array | None = None) -> mx.array:
            x = normalise(x) if normalise else x
            if adds and residual is not None:
                return mx.addmm(residual, x, layers[0].weight.T)
            x = layers[0](x) if len(layers) == 1 else mx.concatenate([layer(x) for layer in layers], axis=-1)
            if gated:
                x = _gating(activation or "")(*mx.split(x, 2, axis=-1))
            elif activation:
                x = _ACTIVATIONS[activation](x)
            return x if residual is None else residual + x

        return apply

    def chain(self, first: Dense, second: Dense) -> Dense:
        return lambda x, residual=None: second(first(x), residual)

    def norm(self, spec: NormSpec) -> Callable[[mx.array], mx.array]:
        weight, bias = self.tensor(spec.weight), None if spec.bias is None else self.tensor(spec.bias)
        if spec.centred:
            return lambda x: mx.fast.layer_norm(x, weight, bias, spec.eps)
        return lambda x: mx.fast.rms_norm(x, weight, spec.eps)

    def head_norms(self, queries: NormSpec, keys: NormSpec, heads: Heads) -> "_HeadNorms":
        pairs = (queries, heads.queries), (keys, heads.keys)
        weights = mx.concatenate([mx.tile(self.tensor(norm.weight), (count, 1)) for norm, count in pairs])
        return _HeadNorms(weights, queries.eps)

    def normalise_pixels(self, patches: np.ndarray, mean: mx.array, deviation: mx.array) -> mx.array:
        return self.tensor((mx.asarray(patches).astype(mx.float32) / 255 - mean) / deviation)

    def fuse(self, function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        return _fused(function)

    def embedding(self, module: nn.Module) -> Callable[[mx.array], mx.array]:
        return lambda tokens: module(tokens).astype(self._dtype)

    def activate(self, name: str, x: mx.array) -> mx.array:
        return _ACTIVATIONS[name](x)

    def rotate(self, qkv: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        is_value = mx.array(np.arange(qkv.shape[1])[:, None, None] >= qkv.shape[1] // 3 * 2)
        return _turn_some(*_halves(qkv), *_factors(cos, sin), is_value).reshape(qkv.shape)

    def delta_rule(self, log_rates: mx.array, bias: mx.array) -> DeltaRule:
        from mlx_vlm.models.qwen3_5.gated_delta import gated_delta_update

        def apply(
            queries: mx.array,
            keys: mx.array,
            values: mx.array,
            forget: mx.array,
            write: mx.array,
            memory: mx.array,
        ) -> tuple[mx.array, mx.array]:
            before = memory.reshape(*memory.shape[:2], values.shape[3], keys.shape[3])
            out, after = gated_delta_update(queries, keys, values, forget, write, log_rates, bias, before)
            return out, after.reshape(memory.shape)

        return apply

    def attend_within(self, qkv: mx.array, sequences: int, heads: Heads) -> mx.array:
        length, qkv = len(qkv) // sequences, qkv.reshape(sequences, -1, *qkv.shape[1:])
        if len(self._exact_shapes) < _EXACT_SHAPES:
            self._exact_shapes.add((sequences, length))
        if (sequences, length) in self._exact_shapes:
            return _attend_within(qkv, length, heads)
        # Further shapes are padded, and cut into batches whose sizes are powers of two.
        qkv = mx.pad(qkv, [(0, 0), (0, bucket(length) - length), (0, 0), (0, 0)])
        sizes = [1 << bit for bit in range(sequences.bit_length()) if sequences >> bit & 1]
        batches = mx.split(qkv, np.cumsum(sizes)[:-1].tolist())
        return mx.concatenate([_attend_within(batch, length, heads) for batch in batches])

    def cache(self, layers: Sequence[Heads], slots: int) -> "NativeCache":
        mx.clear_cache()
        return NativeCache(layers, self._dtype, slots)

    def tensor(self, array: mx.array | np.ndarray) -> mx.array:
        array = mx.array(array)
        return array.astype(self._dtype) if mx.issubdtype(array.dtype, mx.floating) else array

    def copy(self, tensor: mx.array) -> mx.array:
        return tensor[mx.arange(tensor.shape[0])]  # `mx.array` and slices share their buffer

    def to_host(self, tensor: mx.array) -> np.ndarray:
        is_narrow = tensor.dtype in (mx.bfloat16, mx.float16)
        return np.array(tensor.astype(mx.float32) if is_narrow else tensor)

    def launch(self, *tensors: mx.array) -> None:
        mx.async_eval(*tensors)


@dataclass(frozen=True)
class _HeadNorms:
    weights: mx.array  # [head, dim], of the queries and then the keys
    eps: float


class NativeCache(LaneCache):
    def attend(
        self, layer: int, heads: Heads, qkv: mx.array, cos: mx.array, sin: mx.array, norms: _HeadNorms | None
    ) -> mx.array:
        # Normalising the values too is cheaper than copying the other heads out from between them.
        x = (mx.fast.rms_norm(qkv, None, norms.eps) if norms else qkv)[:, : heads.queries + heads.keys]
        rotated = 2 * cos.shape[1]
        weights = _halves(norms.weights[:, :rotated]) if norms else ()
        turned = _turn(*_halves(x[..., :rotated]), *_factors(cos, sin), *weights).flatten(2)
        if rotated < heads.dim:
            rest = x[..., rotated:] * norms.weights[:, rotated:] if norms else x[..., rotated:]
            turned = mx.concatenate([turned, rest], axis=2)
        queries, keys = mx.split(turned, [heads.queries], axis=1)
        return self.store_and_attend(layer, heads, queries, keys, qkv[:, -heads.keys :])


def _halves(x: mx.array) -> list[mx.array]:
    """Maps [..., dim] to two views [..., 1, pair], which a rotation broadcasts to [..., 2, pair]."""
    return list(mx.split(x[..., None, :], 2, axis=-1))


def _factors(cos: mx.array, sin: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    return cos[:, None, None], sin[:, None, None], mx.array([[True], [False]])


@_fused
def _turn(
    low: mx.array, high: mx.array, cos: mx.array, sin: mx.array, is_low: mx.array, *weights: mx.array
) -> mx.array:
    """Writes both halves of each head from one kernel, where a concatenation would take three."""
    if weights:
        low, high = low * weights[0], high * weights[1]
    return mx.where(is_low, low * cos - high * sin, high * cos + low * sin)


@_fused
def _turn_some(
    low: mx.array, high: mx.array, cos: mx.array, sin: mx.array, is_low: mx.array, is_kept: mx.array
) -> mx.array:
    return mx.where(is_kept, mx.where(is_low, low, high), _turn(low, high, cos, sin, is_low))


@functools.cache
def _gating(activation: str) -> Callable[[mx.array, mx.array], mx.array]:
    return _fused(lambda gate, x: _ACTIVATIONS[activation](gate) * x)


def _attend_within(qkv: mx.array, length: int, heads: Heads) -> mx.array:
    """Maps [sequence, token, head, dim] to [token, head * dim]. Tokens past `length` are padding."""
    mask = mx.array(np.arange(qkv.shape[1]) < length) if length < qkv.shape[1] else None
    parts = mx.split(qkv.swapaxes(1, 2), 3, axis=1)
    attended = mx.fast.scaled_dot_product_attention(*parts, scale=heads.scale, mask=mask)
    return attended.swapaxes(1, 2)[:, :length].reshape(len(qkv) * length, -1)


def _joined(modules: tuple[nn.Module, ...]) -> list[nn.Module]:
    """Layers of one kind as a single layer, which takes one kernel launch."""
    kinds = {
        (type(one), tuple(one), getattr(one, "bits", 0), getattr(one, "group_size", 0)) for one in modules
    }
    if len(modules) == 1 or len(kinds) > 1 or type(modules[0]) not in (nn.Linear, nn.QuantizedLinear):
        return list(modules)
    joined = copy.copy(modules[0])
    joined.update({name: mx.concatenate([one[name] for one in modules]) for name in joined.parameters()})
    mx.eval(joined.parameters())
    return [joined]
