"""Kernels: functions of one task, specialised by their settings, compiled once and run on the pool."""

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from vlmbatch.cache import source_digest
from vlmbatch.kernels import compiler
from vlmbatch.kernels.buffers import address
from vlmbatch.kernels.language import F32, I64, POINTER, Code, Pointer, Value
from vlmbatch.kernels.target import Target
from vlmbatch.kernels.threads import KERNEL_TYPE, pool


class KernelCode(Code):
    """Emits a kernel. It takes its arguments in the order in which the launch gives them."""

    def __init__(self, module: ir.Module, target: Target) -> None:
        super().__init__(ir.Function(module, KERNEL_TYPE, "kernel"), target.lanes)
        arguments, task, scratch = self.function.args
        self.target, self.task, self.scratch = target, Value(self, task), Pointer(self, scratch, F32)
        self._arguments, self._taken = Pointer(self, arguments, I64), 0

    def integer(self) -> Value:
        self._taken += 1
        return self._arguments[self._taken - 1]

    def pointer(self, element: Any = F32) -> Pointer:
        return Pointer(self, self.ir.inttoptr(self.integer().raw, POINTER), element)


class Kernel:
    def __init__(self, write: Callable[..., None], target: Target, *settings: Any) -> None:
        self._write, self._target, self._settings = write, target, settings

    def __call__(self, tasks: int, *arguments: np.ndarray | int | None) -> None:
        words = [address(item) if isinstance(item, np.ndarray) else item or 0 for item in arguments]
        pool().run(self._address, struct.pack(f"{len(words)}q", *words), tasks)

    def assembly(self) -> str:
        return compiler.assembly(self._module(), self._target)

    @functools.cached_property
    def _address(self) -> int:
        source = source_digest(Path(self._write.__code__.co_filename))
        engine = compiler.load(self._module, self._target, (source, self._write.__name__, self._settings))
        return int(engine.get_function_address("kernel"))

    def _module(self) -> ir.Module:
        module = ir.Module()
        code = KernelCode(module, self._target)
        self._write(code, *self._settings)
        code.ir.ret_void()
        return module


def kernel(write: Callable[..., None]) -> Callable[..., Kernel]:
    """Makes `write(code, *settings)` into a function from a target and those settings to a Kernel."""
    return functools.cache(functools.partial(Kernel, write))


def rows_of(array: np.ndarray) -> np.ndarray:
    """Returns the array as float32 with a contiguous last axis, and copies it only if it must."""
    if array.dtype == np.float32 and array.strides[-1] == 4:
        return array
    return np.array(array, np.float32, order="C")


def stride(array: np.ndarray, axis: int = 0) -> int:
    return int(array.strides[axis] // array.itemsize)
