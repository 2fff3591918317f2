"""Attention and rotary positions on MLX's own kernels."""

from typing import Any

import mlx.core as mx

from vlmbatch.models.ops import Heads


def attention(queries: Any, keys: Any, values: Any, heads: Heads, mask: Any) -> Any:
    if not heads.softcap:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=heads.scale, mask=mask)
    # The queries of a key head are stacked, so that no keys are copied.
    stacked = queries.shape[0], heads.keys, -1
    scores = queries.reshape(*stacked, heads.dim) @ keys.swapaxes(2, 3) * (heads.scale / heads.softcap)
    scores = mx.tanh(scores.reshape(*queries.shape[:3], -1)) * heads.softcap
    if isinstance(mask, str):
        mask = mx.tri(*scores.shape[2:], scores.shape[3] - scores.shape[2], dtype=mx.bool_)
    weights = mx.softmax(mx.where(mask, scores, -mx.inf), axis=-1, precise=True)
    return (weights.reshape(*stacked, keys.shape[2]) @ values).reshape(queries.shape)


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    """`x` is [token, head, dim], and the others [token, pair]."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    low, high = x[..., :pairs], x[..., pairs : 2 * pairs]
    return mx.concatenate([low * cos - high * sin, high * cos + low * sin, x[..., 2 * pairs :]], axis=-1)
