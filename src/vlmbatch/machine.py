"""Finds how many cores and how much memory this process may really use, containers included."""

import ctypes
import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def cores() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(folder / "cpu.max") for folder in _own_cgroups()]
    quotas.append(_numbers(_CGROUPS / "cpu/cpu.cfs_quota_us") + _numbers(_CGROUPS / "cpu/cpu.cfs_period_us"))
    return min([count, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def has_nvidia_driver() -> bool:
    return sys.platform == "linux" and shutil.which("nvidia-smi") is not None


def memory_in_use() -> int:
    return int(psutil.Process().memory_info().rss)


def return_free_memory() -> None:
    """glibc keeps what was freed between blocks that are in use, until it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def return_large_blocks_at_once() -> None:
    """Stops glibc from keeping freed blocks for each thread, up to the most that it has ever needed.

    It holds for the rest of the process's life, and costs a little time in each large allocation.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 2 << 20)
        set_option(_M_TRIM_THRESHOLD, 4 << 20)


def memory_limit() -> int:
    """Gives the bytes that this process could grow to."""
    files = [folder / "memory.max" for folder in _own_cgroups()] + [_CGROUPS / "memory/memory.limit_in_bytes"]
    limits = [limit for file in files for limit in _numbers(file)]
    return int(min([psutil.virtual_memory().available + memory_in_use(), *limits]))


def _own_cgroups() -> Iterator[Path]:
    """This process's control group and those above it: any of them may set a limit."""
    yield _CGROUPS
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (_CGROUPS / folder for folder in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
