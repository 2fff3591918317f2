"""MLX's attention. The kernel takes any mask that shows each query one run of keys; numpy, the rest."""

import functools
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.kernels.attention import AttentionPlan, attend, attend_within
from vlmbatch.kernels.kernel import rows_of
from vlmbatch.models.general.routing.host import UseMlxError, floats, values

_HIDDEN = np.finfo(np.float32).min
_FAR_BELOW = 5000  # so much less than the other keys' bias, and a key has no weight


def attention(
    arithmetic: str, q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None
) -> np.ndarray:
    if not q.ndim == k.ndim == v.ndim == 4 or not len(q) == len(k) == len(v):
        raise UseMlxError
    queries, keys, items = (rows_of(floats(one)) for one in (q, k, v))
    (batch, heads, length, dim), count = q.shape, k.shape[2]
    if isinstance(mask, mx.array):
        mask = values(mask).reshape((1,) * (4 - mask.ndim) + mask.shape)
        mask = np.broadcast_to(mask, (*mask.shape[:3], count))
    elif mask == "causal" and length > count:
        raise UseMlxError
    fits = sinks is None and v.shape[3] == dim
    if fits and arithmetic == "int8" and mask is None and q.shape == k.shape:
        qkv = np.concatenate([one.swapaxes(1, 2) for one in (queries, keys, items)], axis=2)
        out = attend_within(rows_of(qkv.reshape(-1, 3 * heads, dim)), batch, float(scale), arithmetic)
        return out.reshape(batch, length, heads, dim).swapaxes(1, 2)
    if fits and (layout := _layout(mask, batch, length, count, heads // k.shape[1])):
        keys, items = (rows_of(one.swapaxes(0, 1).reshape(k.shape[1], -1, dim)) for one in (keys, items))
        queries = rows_of(queries.swapaxes(1, 2).reshape(-1, heads, dim))
        out = attend(queries, keys, items, layout, float(scale))
        return out.reshape(batch, length, heads, dim).swapaxes(1, 2)
    if isinstance(mask, str):
        mask = np.tri(length, count, count - length, bool)[None, None]
    sinks = None if sinks is None else floats(sinks)
    return _by_scores(queries * np.float32(scale), keys, items, mask, sinks)


def softmax(x: np.ndarray, axis: Any = -1) -> np.ndarray:
    weights = x - x.max(axis=axis, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=axis, keepdims=True)
    return np.asarray(weights)


def _layout(mask: Any, batch: int, length: int, count: int, group: int) -> AttentionPlan | None:
    if not isinstance(mask, np.ndarray):
        return _plain_layout(mask == "causal", batch, length, count, group)
    if mask.shape[1] > 1:
        return None
    seen = mask[:, 0]
    if seen.dtype != bool:
        bias, peak = seen, seen.max(axis=2, keepdims=True)
        seen = bias == peak
        if peak.min() < -_FAR_BELOW or not (seen | (bias < peak - _FAR_BELOW)).all():
            return None
    first, stop = seen.argmax(axis=2), count - seen[..., ::-1].argmax(axis=2)
    if (np.count_nonzero(seen, axis=2) != stop - first).any():
        return None
    return _runs(first, stop, batch, length, count, group)


@functools.lru_cache(maxsize=4)  # every layer asks for the same
def _plain_layout(is_causal: bool, batch: int, length: int, count: int, group: int) -> AttentionPlan:
    return _runs(0, np.arange(count - length, count) + 1 if is_causal else count, batch, length, count, group)


def _runs(first: Any, stop: Any, batch: int, length: int, count: int, group: int) -> AttentionPlan:
    first, stop = (np.broadcast_to(edge, (batch, length)).ravel() for edge in (first, stop))
    slots = list(np.arange(batch * count).reshape(batch, count))
    return AttentionPlan([length] * batch, slots, first, stop, group, generating=batch * (length == 1))


def _by_scores(
    queries: np.ndarray,
    keys: np.ndarray,
    items: np.ndarray,
    mask: np.ndarray | None,
    sinks: np.ndarray | None,
) -> np.ndarray:
    """Attends head by head, so that only one head's scores are held."""
    heads, count = queries.shape[1], keys.shape[2]
    out = np.empty((*queries.shape[:3], items.shape[3]), np.float32)
    for head in range(heads):
        shared = head * keys.shape[1] // heads
        scores = queries[:, head] @ keys[:, shared].swapaxes(1, 2)
        if mask is not None:
            own = mask[:, head % mask.shape[1]]
            scores = np.where(own, scores, _HIDDEN) if own.dtype == bool else scores + own
        if sinks is not None:
            scores = np.concatenate([scores, np.broadcast_to(sinks[head], (*scores.shape[:2], 1))], axis=2)
        out[:, head] = softmax(scores)[..., :count] @ items[:, shared]
    return out
