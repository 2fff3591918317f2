"""Memory for the kernels' results. Each layer reuses the last one's, as fresh pages are slow to touch."""

import ctypes
import math
import weakref
from typing import Any

import numpy as np

_LINE, _HUGE_PAGE = 64, 2 << 20
_SMALLEST_KEPT, _MOST_KEPT = 128 << 10, 48 << 20
# Oldest first. Arrays die on any thread and inside any allocation, so only single steps touch it.
_spares: dict[int, np.ndarray] = {}


def empty(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Returns an uninitialised array for a result. It starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _borrow(size) if _SMALLEST_KEPT <= size < _MOST_KEPT else aligned(size)
    return np.ndarray(shape, dtype, memory)


def aligned(size: int, boundary: int = _LINE) -> np.ndarray:
    """Returns fresh bytes that start on a multiple of `boundary`."""
    memory = np.empty(size + boundary, np.uint8)
    return memory[-address(memory) % boundary :][:size]


def address(array: np.ndarray) -> int:
    """Reads it as numpy's `PyArray_DATA` does. `array.ctypes` is slow after a kernel empties the caches."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _borrow(size: int) -> np.ndarray:
    # Kernels walk down columns, so with small pages each row would miss the TLB. Whole huge pages
    # and their slack take at least 4 MB, and from that size numpy asks Linux for huge pages.
    boundary = _HUGE_PAGE if size > _HUGE_PAGE // 2 else _LINE
    size += -size % boundary
    spares = reversed(_spares.copy().items())
    memory = next((one for key, one in spares if len(one) == size and _spares.pop(key, None) is one), None)
    if memory is None:
        memory = aligned(size, boundary)
    # Through a memoryview, so that views keep the loan alive, and not merely the memory.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _keep, memory).atexit = False
    return loan


def _keep(memory: np.ndarray) -> None:
    _spares[id(memory)] = memory
    while sum(map(len, (spares := _spares.copy()).values())) > _MOST_KEPT:
        _spares.pop(next(iter(spares)), None)
