"""The operations on MLX's own kernels, for Metal and CUDA. Tensors are MLX arrays."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.models.ops import DeltaRule, Dense, Heads, NormSpec
from vlmbatch.models.ops.native_cache import NativeCache, rotated

_ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_tanh": nn.gelu_approx,
    "gelu_quick": nn.gelu_fast_approx,
    "silu": nn.silu,
}
_FUSED_DIMS = (64, 80, 128)  # for other heads, Metal writes out each whole matrix of scores


class NativeOps:
    xp, is_lazy = mx, True

    def __init__(self, dtype: Any) -> None:
        self._dtype, self.itemsize = dtype, dtype.size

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

        def apply(x: Any, residual: Any | None = None) -> Any:
            x = normalise(x) if normalise else x
            x = layers[0](x) if len(layers) == 1 else mx.concatenate([layer(x) for layer in layers], axis=-1)
            if gated:
                gate, x = mx.split(x, 2, axis=-1)
                x = _ACTIVATIONS[activation or ""](gate) * x
            elif activation:
                x = _ACTIVATIONS[activation](x)
            return x if residual is None else residual + x

        return apply

    def norm(self, spec: NormSpec) -> Callable[[Any], Any]:
        weight, bias = self.tensor(spec.weight), None if spec.bias is None else self.tensor(spec.bias)
        mx.eval(weight)
        if spec.centred:
            return lambda x: mx.fast.layer_norm(x, weight, bias, spec.eps)
        return lambda x: mx.fast.rms_norm(x, weight, spec.eps)

    def embedding(self, module: nn.Module) -> Callable[[Any], Any]:
        return lambda tokens: module(tokens).astype(self._dtype)

    def activate(self, name: str, x: Any) -> Any:
        return _ACTIVATIONS[name](x)

    def rotate(self, qkv: Any, cos: Any, sin: Any) -> Any:
        values = qkv.shape[1] // 3
        return mx.concatenate([rotated(qkv[:, :-values], cos, sin), qkv[:, -values:]], axis=1)

    def delta_rule(self, log_rates: Any, bias: Any) -> DeltaRule:
        from mlx_vlm.models.qwen3_5.gated_delta import gated_delta_update

        def apply(
            queries: Any, keys: Any, values: Any, forget: Any, write: Any, memory: Any
        ) -> tuple[Any, Any]:
            before = memory.reshape(*memory.shape[:2], values.shape[3], keys.shape[3])
            out, after = gated_delta_update(queries, keys, values, forget, write, log_rates, bias, before)
            return out, after.reshape(memory.shape)

        return apply

    def attend_within(self, qkv: Any, sequences: int, heads: Heads) -> Any:
        dim = next((dim for dim in _FUSED_DIMS if heads.dim <= dim < 1.5 * heads.dim), heads.dim)
        if dim > heads.dim:
            qkv = mx.pad(qkv, [(0, 0), (0, 0), (0, dim - heads.dim)])
        parts = mx.split(qkv.reshape(sequences, -1, 3 * heads.queries, dim).swapaxes(1, 2), 3, axis=1)
        attended = mx.fast.scaled_dot_product_attention(*parts, scale=heads.scale)
        return attended[..., : heads.dim].swapaxes(1, 2).reshape(qkv.shape[0], -1)

    def cache(self, layers: int, heads: Heads, slots: int) -> NativeCache:
        mx.clear_cache()
        return NativeCache(layers, heads, self._dtype, slots)

    def tensor(self, array: Any) -> Any:
        array = mx.array(array)
        return array.astype(self._dtype) if mx.issubdtype(array.dtype, mx.floating) else array

    def copy(self, tensor: Any) -> Any:
        return tensor[mx.arange(tensor.shape[0])]  # `mx.array` and slices share their buffer

    def to_host(self, tensor: Any) -> np.ndarray:
        is_narrow = tensor.dtype in (mx.bfloat16, mx.float16)
        return np.array(tensor.astype(mx.float32) if is_narrow else tensor)

    def launch(self, *tensors: Any) -> None:
        mx.async_eval(*tensors)


def _joined(modules: tuple[Any, ...]) -> list[Any]:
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
