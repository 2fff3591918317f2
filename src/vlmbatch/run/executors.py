"""What the loop hands its rows to: the models here, the models on Ray, or only a check of their media."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import NamedTuple, Protocol

import pyarrow as pa

from vlmbatch import machine
from vlmbatch.errors import RowError
from vlmbatch.options import ModelOptions
from vlmbatch.rows import Part, Row
from vlmbatch.run.plan import Plan

OnText = Callable[[int, str], None]  # is given a branch's number and its text so far


class Listener(NamedTuple):
    """Is told how a row gets on."""

    on_text: OnText | None = None
    on_loaded: Callable[[], None] = lambda: None  # once its media has been read
    on_part: Callable[[Part], None] = lambda _: None  # for each finished part of a row that has several


NO_LISTENER = Listener()


class Capacity(NamedTuple):
    """How many rows an executor is given at once."""

    rows: int  # from the oldest unfinished one on
    unloaded: int  # whose media has not been read yet
    unloaded_inline: int  # of those, the ones that hold their media in memory


class Resolved(NamedTuple):
    """What a step's loaded model has settled."""

    model: ModelOptions
    fields: list[pa.Field]


class Executor(Protocol):
    """A plan, ready to run. A row's failure is its result."""

    plan: Plan
    resolved: dict[str, Resolved]  # by step; another dict takes its place when a model is loaded
    capacity: Capacity

    def submit(self, row: Row, listener: Listener = NO_LISTENER) -> Future[list[Part]]:
        """Starts on the steps that `row.earlier` lacks. Cancelling the future drops it."""


def failed_parts(plan: Plan, row: Row, error: RowError, parts: Sequence[Part] = ()) -> list[Part]:
    """Gives the parts that are finished, and the error in the place of the first that is not."""
    copies = (replace(one, place=dict(one.place), results=dict(one.results)) for one in parts or row.earlier)
    kept = {part.number: part for part in copies if part.results}
    number = next(n for n in count() if n not in kept or len(kept[n].results) < len(plan.job.steps))
    failed = kept.setdefault(number, Part(number))
    failed.place = row.own_place | failed.place | row.status(error)
    if row.corrections:
        plan.due(row, failed)
    return [kept[number] for number in sorted(kept)]


class DryRun:
    """The executor that only fetches and decodes."""

    def __init__(self, plan: Plan) -> None:
        from vlmbatch.media import MediaLoader  # a rerun with nothing to do decodes nothing

        model, media = plan.job.model, plan.job.media
        workers = max(8, machine.cores()) if media.workers is None else max(1, media.workers)
        self.plan, self.capacity = plan, Capacity(2 * workers, 2 * workers, 2 * workers)
        self.resolved = {step.name: Resolved(step.model, []) for step in plan.job.steps}
        self._loader = MediaLoader(media, (model.max_memory or machine.memory_limit()) // 2)
        self._pool = ThreadPoolExecutor(workers, "check")

    def submit(self, row: Row, listener: Listener = NO_LISTENER) -> Future[list[Part]]:
        listener.on_loaded()
        return self._pool.submit(self._check, row)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._loader.close()

    def _check(self, row: Row) -> list[Part]:
        try:
            if row.error:
                raise row.error
            for step in self.plan.job.steps:
                row.check_cells(step.task.used_cells)
            for media in row.media:
                self._loader.check(media)
        except RowError as error:
            return [Part(place=row.own_place | row.status(error))]
        return [Part(place=row.own_place | row.status(None))]
