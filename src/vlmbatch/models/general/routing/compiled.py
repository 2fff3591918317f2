"""Finds the functions that MLX would compile. They could not call our kernels, and need a C++ compiler."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from vlmbatch.models.patches import Patch, unpatched

_COMPILED = type(mx.compile(lambda: None))


def uncompiled() -> Iterator[Patch]:
    """Patches that run them as plain Python. `mx.disable_compile` would do so for every thread."""
    for package, module in list(sys.modules.items()):
        if package.startswith(("mlx.nn", "mlx_vlm.models")):
            for name, value in list(vars(module).items()):
                if source := source_of(unpatched(value) if inspect.isfunction(value) else value):
                    yield module, name, functools.partial(_call, source)


def source_of(function: Any) -> Callable[..., Any] | None:
    """MLX shows a compiled function's source only to the garbage collector, after its inputs and outputs."""
    if type(function) is _COMPILED:
        match gc.get_referents(function):
            case [_, None, None, source] if callable(source):
                return source
    return None


def _call(source: Callable[..., Any], _: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return source(*arguments, **keywords)
