"""Measures what the self-check must let through (16-bit rounding) and catch (three faults), with no GPU.

The code for GPUs runs on MLX's CPU backend. Its matrix products are summed in float32 by numpy and then
rounded, as a GPU's are.
"""

import argparse
import functools
import os
from contextlib import ExitStack
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.models import encoders, hub, loading, packed, selfcheck, timing
from vlmbatch.models.ops.tuned import host_array
from vlmbatch.options import ModelOptions


def linear(module, x):
    product = host_array(x) @ host_array(module.weight).T
    return mx.array(product + host_array(module.bias) if "bias" in module else product).astype(x.dtype)


def addmm(residual, x, transposed):
    return mx.array(host_array(residual) + host_array(x) @ host_array(transposed.T).T).astype(x.dtype)


def attention(*parts, real=mx.fast.scaled_dot_product_attention, scale, mask=None):
    if mask is not None or parts[0].shape != parts[1].shape:
        return real(*(part.astype(mx.float32) for part in parts), scale=scale, mask=mask).astype(
            parts[0].dtype
        )
    queries, keys, values = map(host_array, parts)
    scores = queries @ keys.swapaxes(2, 3) * scale
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return mx.array(weights @ values / weights.sum(axis=3, keepdims=True)).astype(parts[0].dtype)


def reordered(order):
    def encode(runner, visuals, real=packed.PackedRunner.encode):
        found = real(runner, visuals)
        for visual, features in zip(visuals, found, strict=True):
            places = order(np.arange(visual.tokens).reshape(visual.grid)).ravel()
            features["tokens"] = features["tokens"][runner.xp.array(places)]
        return found

    return [(packed.PackedRunner, "encode", encode)]


def late_positions(chunks, real=packed._positions):
    return real(chunks) + np.concatenate([[chunk.tokens is None] * chunk.length for chunk in chunks])


AS_A_GPU = [
    (nn.Linear, "__call__", linear),
    (nn.Embedding, "as_linear", linear),
    (mx, "addmm", addmm),
    (mx.fast, "scaled_dot_product_attention", attention),
]
FAULTS = {
    "image tokens transposed": reordered(np.transpose),
    "image tokens reversed": reordered(np.flip),
    "decode positions off by one": [(packed, "_positions", late_positions)],
}


def outputs(model, dtype, patches=()):
    """With no `dtype`, the tuned kernels compute in float32, from the same pixels as the other precisions."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, VLMBATCH_KERNELS="mlx" if dtype else ""))
        for patch in [*patches, *(AS_A_GPU if dtype else ())]:
            stack.enter_context(mock.patch.object(*patch))
        options = ModelOptions(model, dtype=dtype or "float16", device="cpu")
        loaded = stack.enter_context(loading.load(options))
        opened = loaded.prompter, loaded.engine.runner
        found = selfcheck.probe(*opened, selfcheck.probe_pictures())
        return found, dtype and selfcheck.tolerance_of(*opened, found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    mx.disable_compile()
    if hub.model_type_of(loading.resolve(ModelOptions(model))) in encoders.CLASSES:
        cases = {dtype: [dtype] for dtype in ("float16", "bfloat16")}
    else:
        cases = {"bfloat16": ["bfloat16"]} | {name: [None, patches] for name, patches in FAULTS.items()}
    exact, _ = timing.on_own_thread(functools.partial(outputs, model, None))
    for name, case in cases.items():
        found, tolerance = timing.on_own_thread(functools.partial(outputs, model, *case))
        allowed = f"; {tolerance:.1%} is allowed" if tolerance else ""
        print(f"{name}: {selfcheck.difference(found, exact):.2%} from float32{allowed}", flush=True)


if __name__ == "__main__":
    main()
