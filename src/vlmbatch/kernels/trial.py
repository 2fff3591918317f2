"""Tries a precision's instructions on this processor before any result depends on them."""

import functools

import numpy as np

from vlmbatch.kernels.matmul import Linear
from vlmbatch.kernels.target import host
from vlmbatch.kernels.weights import Weights


@functools.cache
def is_fast(arithmetic: str) -> bool:
    """Whether the processor has instructions for it, and they give the right sums."""
    if arithmetic == "float32":
        return True
    if not getattr(host(), arithmetic, None):
        return False
    x, weights = np.random.default_rng(0).standard_normal((2, 7, 128), np.float32)
    found = Linear(Weights.of("float32", weights), arithmetic=arithmetic)(x)
    return bool(np.abs(found - np.einsum("ik,jk->ij", x, weights)).max() < 1.0)


def precise_arithmetic(arithmetic: str, weights: Weights) -> str:
    """What the layers that bytes would harm are run in. Quantised weights stay as small as they are."""
    if arithmetic != "int8":
        return arithmetic
    return "int16" if weights.scales is None and is_fast("int16") else "float32"
