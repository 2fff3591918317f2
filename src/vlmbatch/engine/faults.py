"""Tells a device's faults from a row's, and makes batches smaller after a fault and larger again later."""

import re

from vlmbatch.engine.plan import BatchPlan
from vlmbatch.errors import VlmbatchError, describe, option_name

_MEMORY = re.compile(r"out of memory|insufficient memory|(unable|attempting) to allocate|bad_alloc", re.I)
# MLX reports a failed call of CUDA's libraries as "<the call> failed: <why>".
_DEVICE = re.compile(
    r"\[metal|command buffer|interactivity|resource limit|gpu|cuda|cudnn|cublas|thrashing|\) failed: ", re.I
)
_MOST_FAULTS, _MOST_ROWS_TOO_LARGE = 3, 8  # on the smallest plan, with no row finished in between
_LEAST_PATIENCE = 2


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_MEMORY.search(str(error)))


def is_device_fault(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_DEVICE.search(str(error)))


class Backoff:
    """Each fault halves the plan, and each run of sound rows doubles it again."""

    def __init__(self) -> None:
        self._larger: list[BatchPlan] = []
        self._plan: BatchPlan | None = None  # the one that it gave last
        self._patience = _LEAST_PATIENCE  # batches that must finish before the plan grows
        self._sound_rows = self._faults = 0
        self._is_on_trial = False  # the plan has grown, and has not proved itself yet

    def shrink(self, plan: BatchPlan, rows: int) -> BatchPlan:
        if self._is_on_trial:
            self._patience *= 2
        elif not self._larger:
            self._patience = _LEAST_PATIENCE
        self._larger.append(plan)
        self._sound_rows, self._is_on_trial = 0, False
        self._plan = plan.shrunk(rows)
        return self._plan

    def restore(self, plan: BatchPlan) -> BatchPlan:
        """Gives the plan from before all faults."""
        plan, self._larger = [*self._larger, plan][0], []
        return plan

    def grow(self, plan: BatchPlan) -> BatchPlan:
        """Counts a row that has finished, and gives the plan to go on with."""
        self._sound_rows, self._faults = self._sound_rows + 1, 0
        if plan is not self._plan or self._sound_rows < self._patience * plan.rows:
            return plan
        self._sound_rows, self._is_on_trial = 0, bool(self._larger)
        self._plan = self._larger.pop() if self._larger else plan
        return self._plan

    def give_up_if_persistent(self, error: Exception) -> None:
        """Counts a fault of the device that struck one row alone, on the smallest plan."""
        self._faults += 1
        if self._faults >= (_MOST_ROWS_TOO_LARGE if is_out_of_memory(error) else _MOST_FAULTS):
            raise VlmbatchError(
                f"The GPU keeps failing, even on one row at a time ({describe(error)}); close other programs "
                f"that use it, or try {option_name('detail', 'low')} or {option_name('device', 'cpu')}."
            ) from error
