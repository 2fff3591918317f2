"""Memory for the kernels' results. Each layer reuses the last one's, as fresh pages are slow to touch."""

import math
import weakref
from typing import Any

import numpy as np

_SMALLEST_KEPT, _MOST_KEPT = 128 << 10, 48 << 20
# Oldest first. Arrays die on any thread and inside any allocation, so only single steps touch it.
_spares: dict[int, np.ndarray] = {}


def empty(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Returns an uninitialised array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _borrow(size + 64) if _SMALLEST_KEPT <= size < _MOST_KEPT else np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _borrow(size: int) -> np.ndarray:
    spares = reversed(_spares.copy().items())
    memory = next((one for key, one in spares if len(one) == size and _spares.pop(key, None) is one), None)
    if memory is None:
        memory = np.empty(size, np.uint8)
    # Through a memoryview, so that views keep the loan alive, and not merely the memory.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _keep, memory).atexit = False
    return loan


def _keep(memory: np.ndarray) -> None:
    _spares[id(memory)], kept = memory, 0
    for key, one in reversed(_spares.copy().items()):
        kept += len(one)
        if kept > _MOST_KEPT:
            _spares.pop(key, None)
