"""MLX's arrays and layers as the tuned kernels take them."""

from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.kernels.weights import Weights


def host_array(array: Any) -> np.ndarray:
    """Converts to numpy, with floats as float32. It shares memory where it can."""
    if isinstance(array, mx.array) and array.dtype == mx.bfloat16:
        return (np.asarray(array.view(mx.uint16)).astype(np.uint32) << 16).view(np.float32)
    array = np.asarray(array)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def weights_of(module: Any, weight: Any | None = None) -> Weights:
    """Returns the matrix of a linear layer or an embedding, quantised or not."""
    weight = module.weight if weight is None else weight
    if "scales" in module:
        if module.mode == "affine":
            scales, biases = host_array(module.scales), host_array(module.biases)
            return Weights.affine(np.asarray(weight), module.bits, module.group_size, scales, biases)
        # Four- and eight-bit floats, with their scales, fit in bfloat16.
        settings = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        weight = mx.dequantize(weight, module.scales, **settings).astype(mx.bfloat16)
    weight = weight.reshape(weight.shape[0], -1)
    if weight.dtype == mx.bfloat16:
        return Weights.of("bfloat16", np.asarray(weight.view(mx.uint16)))
    if weight.dtype == mx.float16:
        return Weights.of("float16", np.asarray(weight))
    values = np.ascontiguousarray(host_array(weight))
    halves = values.view(np.uint16)
    # Many float32 checkpoints were trained in bfloat16, and lose nothing at half the size.
    return Weights.of("float32", values) if halves[:, ::2].any() else Weights.of("bfloat16", halves[:, 1::2])
