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
    if not {"int8": host().int8, "bfloat16": host().bfloat16}.get(arithmetic):
        return False
    x, weights = np.random.default_rng(0).standard_normal((2, 7, 128), np.float32)
    found = Linear(Weights.of("float32", weights), arithmetic=arithmetic)(x)
    return bool(np.abs(found - np.einsum("ik,jk->ij", x, weights)).max() < 1.0)
