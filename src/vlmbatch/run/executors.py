"""What the loop hands its rows to: the model here, the model on Ray, or only a check of their media."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import pyarrow as pa

from vlmbatch import machine
from vlmbatch.errors import RowError
from vlmbatch.options import ModelOptions
from vlmbatch.rows import Record, Row
from vlmbatch.run.job import Job
from vlmbatch.tasks.base import Task
from vlmbatch.tasks.workflow import Workflow

OnText = Callable[[int, str], None]  # is given a branch's number and its text so far


class Capacity(NamedTuple):
    """How many rows an executor is given at once."""

    rows: int  # from the oldest unfinished one on
    unloaded: int  # whose media has not been read yet
    unloaded_inline: int  # of those, the ones that hold their media in memory


class Executor(Protocol):
    """One task, ready to run. A row's failure is its result."""

    task: Task | Workflow  # this and `model` have their defaults resolved
    model: ModelOptions
    fields: list[pa.Field]  # the task's columns
    capacity: Capacity

    def submit(self, row: Row, on_text: OnText | None, on_loaded: Callable[[], None]) -> Future[list[Record]]:
        """Starts on a row. Cancelling the future drops it."""


class DryRun:
    """The executor that only fetches and decodes."""

    def __init__(self, job: Job) -> None:
        from vlmbatch.media import MediaLoader  # a rerun with nothing to do decodes nothing

        self.task, model, media = job.task, job.model, job.media
        workers = max(8, machine.cores()) if media.workers is None else max(1, media.workers)
        self.model, self.capacity = model, Capacity(2 * workers, 2 * workers, 2 * workers)
        self.fields: list[pa.Field] = []
        self._steps = job.steps
        self._loader = MediaLoader(media, (model.max_memory or machine.memory_limit()) // 2)
        self._pool = ThreadPoolExecutor(workers, "check")

    def submit(self, row: Row, on_text: OnText | None, on_loaded: Callable[[], None]) -> Future[list[Record]]:
        on_loaded()
        return self._pool.submit(self._check, row)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._loader.close()

    def _check(self, row: Row) -> list[Record]:
        try:
            if row.error:
                raise row.error
            for step in self._steps:
                row.check_cells(step.task.used_cells)
            for media in row.media:
                self._loader.check(media)
        except RowError as error:
            return [row.status(error)]
        return [row.status(None)]
