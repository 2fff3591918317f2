"""What vision towers have in common."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.models.ops import Ops


class Normaliser:
    """From patches of bytes to what a tower takes. On a GPU, only the bytes travel."""

    def __init__(self, ops: Ops, processor: Any, pixels: int) -> None:
        """`processor` is the image processor, and a patch has so many `pixels`."""
        self._ops = ops
        self._mean, self._deviation = (
            ops.xp.array(np.tile(np.float32(values), pixels))
            for values in (processor.image_mean, processor.image_std)
        )

    def __call__(self, patches: np.ndarray) -> Tensor:
        xp = self._ops.xp
        return self._ops.tensor((xp.array(patches).astype(xp.float32) / 255 - self._mean) / self._deviation)


def features_of(visual: Visual, patches: Tensor, tokens: Features, ops: Ops) -> Features:
    """One visual's share of a batch's results. `patches` are [row, column, width]."""
    own = tokens | {"pooled": patches.astype(ops.xp.float32).mean(axis=(0, 1))}
    own |= {"patches": patches} if visual.keeps_patches else {}
    return {name: ops.copy(tensor) for name, tensor in own.items()}


def as_linear(weight: Any, bias: Any | None = None) -> Any:
    """A matrix, or the weight of a convolution whose windows do not overlap, as a linear layer."""
    layer = nn.Linear(1, 1, bias=bias is not None)
    layer.update({"weight": mx.flatten(weight, 1)} | ({} if bias is None else {"bias": bias}))
    return layer
