"""Times one task at several batch sizes, on one loaded model and the same rows."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from vlmbatch import machine
from vlmbatch.engine.service import Service
from vlmbatch.errors import VlmbatchError
from vlmbatch.models import devices
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Row
from vlmbatch.run.session import Session
from vlmbatch.tasks.base import Task

_AS_GOOD = 0.97  # of the best rate: closer than this is noise


@dataclass(frozen=True)
class Trial:
    size: int | None  # None is auto
    rate: float  # rows a second
    memory: int  # the most seen, in bytes
    fits: bool  # False if the engine ran out of memory, and shrank its batches


def sweep(
    session: Session, task: Task, rows: list[Row], media: MediaOptions, sizes: Sequence[int | None]
) -> Iterator[Trial]:
    """`session` has the automatic batch size, and no cache on disk."""
    assert isinstance(session.service, Service)
    engine, is_gpu = session.service.engine, devices.pick(session.options.device) == "gpu"
    automatic = engine.scheduler.plan
    list(session.run(task, map(replace, rows[:1]), media))  # compiles the kernels
    for size in sizes:
        engine.scheduler.plan = plan = replace(automatic, rows=size or automatic.rows)
        engine.encoder.forget()
        mx.reset_peak_memory()
        done, memory, error, start = 0, 0, None, time.perf_counter()
        for outcome in session.run(task, map(replace, rows), media):
            memory = max(memory, mx.get_peak_memory() if is_gpu else machine.memory_in_use())
            errors = [record["error"] for record in outcome.records if record["error"]]
            done, error = done + (not errors), error or next(iter(errors), None)
        if not done:
            raise VlmbatchError(f"Every row failed, so there is nothing to time. The first: {error}")
        yield Trial(size, done / (time.perf_counter() - start), memory, engine.scheduler.plan == plan)


def recommended(trials: Sequence[Trial]) -> Trial:
    """Of the sizes that are as good as the best: auto, or else the smallest."""
    sound = [trial for trial in trials if trial.fits] or trials
    best = max(trial.rate for trial in sound)
    return min((trial for trial in sound if trial.rate >= _AS_GOOD * best), key=lambda one: one.size or 0)
