"""Arrays between MLX and numpy."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.models.ops.tuned import host_array


class UseMlxError(Exception):
    """A route cannot take this call."""


def floats(array: Any) -> np.ndarray:
    """Gives a float32 view, or copy, which must not be written to."""
    if not isinstance(array, mx.array) or array.dtype not in (mx.float32, mx.bfloat16, mx.float16):
        raise UseMlxError
    return values(array)


def values(array: Any) -> np.ndarray:
    if array.size == 0:
        raise UseMlxError
    try:
        mx.eval(array)
    except ValueError as error:
        if "function transformations" in str(error):  # it is being compiled, and has no values
            raise UseMlxError from None
        raise
    return host_array(array)


def or_mlx(route: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Makes a route replace one of MLX's functions. Its result has the common type of its floats."""

    @functools.wraps(route)
    def replacement(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            result = route(*arguments, **{name: one for name, one in keywords.items() if name != "stream"})
        except UseMlxError:
            return original(*arguments, **keywords)
        kinds = {one.dtype for one in (*arguments, *keywords.values()) if isinstance(one, mx.array)}
        narrow = kinds & {mx.bfloat16, mx.float16}
        return mx.array(result, narrow.pop() if len(narrow) == 1 and mx.float32 not in kinds else mx.float32)

    return replacement
