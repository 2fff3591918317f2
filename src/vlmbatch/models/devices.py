"""Decides where the model runs, in which precision, and with how much memory."""

import os
import sys
from typing import Literal

import mlx.core as mx

from vlmbatch import machine
from vlmbatch.errors import VlmbatchError
from vlmbatch.options import Device, Dtype


def has_gpu() -> bool:
    return bool(mx.is_available(mx.gpu))


def pick(device: Device) -> Literal["cpu", "gpu"]:
    if device == "gpu" and not has_gpu():
        raise VlmbatchError("MLX finds no GPU here; `vlmbatch doctor` says what to install.")
    return "gpu" if device != "cpu" and has_gpu() else "cpu"


def is_tuned(device: Device) -> bool:
    """Tells whether our kernels do the arithmetic. MLX's own are slow only on a Linux CPU."""
    return sys.platform == "linux" and pick(device) == "cpu" and os.environ.get("VLMBATCH_KERNELS") != "mlx"


def arithmetic(dtype: Dtype, device: Device) -> str:
    """Gives the precision that `dtype` is run in: itself, or the nearest that this device is fast at."""
    if not is_tuned(device):
        return "bfloat16" if dtype == "int8" else dtype
    from vlmbatch.kernels.matmul import is_fast

    return dtype if is_fast(dtype) else "float32"


def free_memory(device: Device, max_memory: int | None) -> int:
    """Gives the bytes that are left for work, now that the model is loaded."""
    in_use, limit = machine.memory_in_use(), machine.memory_limit() * 9 // 10
    if pick(device) == "gpu":
        facts, in_use = mx.device_info(), mx.get_active_memory()
        if "free_memory" in facts:
            limit = (in_use + facts["free_memory"]) * 9 // 10
        else:
            limit = min(limit + in_use, facts["max_recommended_working_set_size"])
    return int(min(limit, max_memory or limit) - in_use)
