"""Convolutions in one to three dimensions, with channels last as in MLX."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vlmbatch.models.general.routing.host import LeftToMlxError, floats


def convolve(
    input: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> np.ndarray:
    x, kernel = floats(input), floats(weight)
    rank, channels, outputs = x.ndim - 2, x.shape[-1], len(kernel)
    if kernel.ndim != x.ndim or kernel.shape[-1] * groups != channels:
        raise LeftToMlxError  # which has the words for it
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
