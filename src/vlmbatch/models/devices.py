"""Decides where the model runs, in which precision, and with how much memory."""

import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FunctionType, ModuleType
from typing import Literal

import mlx.core as mx

from vlmbatch import machine
from vlmbatch.errors import VlmbatchError
from vlmbatch.options import Device, Dtype, ModelOptions

_MOST_WIRED = 0.75  # of Metal's working set


def has_gpu() -> bool:
    return bool(mx.is_available(mx.gpu))


def pick(device: Device) -> Literal["cpu", "gpu"]:
    if device == "gpu" and not has_gpu():
        raise VlmbatchError("MLX finds no GPU here; `vlmbatch doctor` says what to install.")
    return "gpu" if device != "cpu" and has_gpu() else "cpu"


def using(device: Device) -> AbstractContextManager[None]:
    """MLX's operations within the block go to this device. It may wait, and must not be nested."""
    return _default_device.holding(pick(device)) if has_gpu() else nullcontext()


class _DefaultDevice:
    """MLX has one default device for the whole process, so threads that want different ones take turns."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[str, object]] = deque()  # those that hold it, then those that wait
        self._own: mx.Device | None = None  # the program's, which it gets back between turns

    @contextmanager
    def holding(self, device: str) -> Iterator[None]:
        def is_due() -> bool:
            return all(name == device for name, _ in list(self._queue)[: self._queue.index(turn)])

        turn = device, object()
        try:
            with self._changed:
                self._queue.append(turn)
                self._changed.wait_for(is_due)
                self._own = self._own or mx.default_device()
                mx.set_default_device(getattr(mx, device))
            yield
        finally:
            with self._changed:
                self._queue.remove(turn)
                if not self._queue and self._own:
                    mx.set_default_device(self._own)
                    self._own = None
                self._changed.notify_all()


_default_device = _DefaultDevice()


def is_tuned(device: Device) -> bool:
    """Tells whether our kernels do the arithmetic. MLX's own are slow only on a Linux CPU."""
    return sys.platform == "linux" and pick(device) == "cpu" and os.environ.get("VLMBATCH_KERNELS") != "mlx"


def arithmetic(dtype: Dtype, device: Device) -> str:
    """Gives the precision that `dtype` is run in: itself, or the nearest that this device is fast at."""
    if not is_tuned(device):
        return "bfloat16" if dtype == "int8" else dtype
    from vlmbatch.kernels.matmul import is_fast

    return dtype if is_fast(dtype) else "float32"


def describe_device(device: Device) -> str:
    if pick(device) == "cpu":
        return "CPU" + " (tuned kernels)" * is_tuned(device)
    return f"GPU ({mx.device_info(mx.gpu).get('device_name', 'unnamed')})"


def advice(options: ModelOptions) -> list[str]:
    """Gives a note if an NVIDIA card would be idle, though nobody has asked for the CPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if options.device == "auto" and not has_gpu() and not is_hidden and machine.has_nvidia_driver():
        return [
            "This machine has an NVIDIA GPU, but MLX does not use it; `vlmbatch doctor` says what to install."
        ]
    return []


def has_own_memory(device: Device) -> bool:
    return pick(device) == "gpu" and not _working_set()


def memory_limit(device: Device, max_memory: int | None) -> int:
    """Gives the bytes that the model and its work may take together."""
    if pick(device) == "cpu":
        limit = machine.memory_limit() * 9 // 10
    elif working_set := _working_set():
        # What macOS calls available swings widely, and it frees more for memory that is in use.
        limit = working_set
    else:
        limit = (mx.get_active_memory() + mx.device_info(mx.gpu)["free_memory"]) * 9 // 10
    return int(min(limit, max_memory or limit))


def free_memory(device: Device, max_memory: int | None) -> int:
    """Gives the bytes that are left for work, now that the model is loaded."""
    in_use = mx.get_active_memory() if pick(device) == "gpu" else machine.memory_in_use()
    return int(memory_limit(device, max_memory) - in_use)


@contextmanager
def wired_weights() -> Iterator[None]:
    """Keeps macOS from paging out what is loaded now. It cannot reclaim wired memory, hence the cap."""
    with ExitStack() as stack:
        if working_set := _working_set():
            wanted = min(mx.get_active_memory(), int(_MOST_WIRED * working_set))
            stack.callback(mx.set_wired_limit, mx.set_wired_limit(wanted))
        yield


def sync() -> None:
    """Waits for the GPU. Metal reports a failed command buffer only to a later launch or wait."""
    mx.synchronize()
    mx.async_eval(marker := mx.arange(2))
    mx.eval(marker)


def compute_constants(root: object, skipping: Iterable[object]) -> None:
    """Computes every array that `root` holds. One left for the first step could keep a fault's garbage."""
    arrays, seen, waiting = [], set(map(id, skipping)), [root]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | ModuleType):
            continue
        seen.add(id(one))
        if isinstance(one, mx.array):
            arrays.append(one)
        elif isinstance(one, FunctionType):
            waiting += one.__closure__ or ()
        else:
            waiting += gc.get_referents(one)
    mx.eval(arrays)


def _working_set() -> int | None:
    """Gives the memory that Metal lets one process use without paging. It is None on CUDA."""
    return mx.device_info(mx.gpu).get("max_recommended_working_set_size")
