"""The local executor: it loads a row's media, and lets its steps ask the engine, round by round."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

from vlmbatch.engine.requests import Completion
from vlmbatch.engine.service import ModelService
from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.inputs.redaction import redacted
from vlmbatch.media import is_remote
from vlmbatch.media.crops import Cutter, cutting_order, with_surroundings
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.results.crops import CropsKind
from vlmbatch.results.steps import PLACE_COLUMNS
from vlmbatch.rows import Part, Record, Row, StepResult
from vlmbatch.run.crops import CropResults
from vlmbatch.run.executors import NO_LISTENER, Capacity, Listener, Resolved, failed_parts
from vlmbatch.run.feeder import Feeder
from vlmbatch.run.job import Step
from vlmbatch.run.parts import CropMedia, Extent, PartMedia, extents_of
from vlmbatch.run.plan import Due, Plan
from vlmbatch.run.workers import DOWNLOADS, READ_SECONDS, WorkerPool
from vlmbatch.tasks.base import Sample, Task, Work
from vlmbatch.tasks.lockstep import in_lockstep

_WINDOW = 4  # times the rows in the engine: how far the others may run ahead of a slow row


class LoadedStep(NamedTuple):
    task: Task
    resolved: Resolved
    service: ModelService | None  # both are None if the task uses no model
    model: Preprocessor | None
    prepared: object


class _Countdown:
    """Calls `then` when the last of some pieces of work has ended."""

    def __init__(self, pieces: int, then: Callable[[], None]) -> None:
        self._left, self._then, self._lock = pieces, then, threading.Lock()

    def add(self) -> None:
        with self._lock:
            self._left += 1

    def done(self) -> None:
        with self._lock:
            self._left -= 1
            is_last = not self._left
        if is_last:
            self._then()
            del self._then  # or it would keep a finished row until the collector runs


class _ActiveRow:
    """A row in the pipeline. Its future is done when its loading and all its parts have ended."""

    def __init__(self, row: Row, listener: Listener) -> None:
        self.row, self.listener = row, listener
        self.is_remote = any(map(is_remote, row.media))
        self.future: Future[list[Part]] = Future()
        self.parts: list[Part] = []
        self.requests: set[Future[Completion]] = set()
        self.unfinished = _Countdown(1, lambda: self.end(self.parts))
        self.held = ExitStack()  # its downloads

    def release_media(self) -> None:
        self.held.close()
        self.row.drop_inline_data()

    def end(self, result: list[Part] | BaseException) -> None:
        with suppress(InvalidStateError):  # cancelled, or given up on
            if isinstance(result, BaseException):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class Pipeline:
    """A plan's steps on their models. `load` is called for a step when a row first needs it.

    Any thread may submit rows.
    """

    def __init__(
        self, plan: Plan, steps: dict[str, LoadedStep], load: Callable[[Step], LoadedStep], feeder: Feeder
    ) -> None:
        self.plan, self._load_step, self._loading = plan, load, threading.Lock()
        self._active: set[_ActiveRow] = set()
        self._reads_late = plan.has_rounds or not all(step.task.uses_model for step in plan.job.steps)
        self._error: BaseException | None = None
        self._loader, self._pools = feeder.open(self, plan.job.media)
        self._take_steps(steps)

    def submit(self, row: Row, listener: Listener = NO_LISTENER) -> Future[list[Part]]:
        active = _ActiveRow(row, listener)
        self._active.add(active)
        active.future.add_done_callback(lambda _: self._forget(active))
        if self._error:
            active.end(self._error)
        self._start(self._loading_pool(active), self._open, active)
        return active.future

    def abort(self, error: BaseException) -> None:
        """Ends the unfinished rows, and any that come later, with `error`."""
        self._error = error
        for active in list(self._active):
            active.end(error)

    def _take_steps(self, steps: dict[str, LoadedStep]) -> None:
        workers = self._pools.load.size
        services = [one.service for one in steps.values() if one.service]
        most_rows = max((service.rows for service in services), default=1)
        unloaded = 2 * max(workers, self._pools.fetch.size or DOWNLOADS)
        rows = 1 if most_rows == 1 and not workers else _WINDOW * most_rows + unloaded
        self.capacity = Capacity(rows, unloaded, max(1, 2 * workers))
        self.resolved, self.steps = {name: one.resolved for name, one in steps.items()}, steps

    def _loaded(self, step: Step) -> LoadedStep:
        if step.name not in self.steps:
            with self._loading:
                if self._error:
                    raise self._error
                try:
                    if step.name not in self.steps:
                        self._take_steps(self.steps | {step.name: self._load_step(step)})
                except VlmbatchError as error:
                    self.abort(error)
                    raise
        return self.steps[step.name]

    def _loading_pool(self, active: _ActiveRow) -> WorkerPool:
        return self._pools.fetch if active.is_remote else self._pools.load

    def _start(
        self, pool: WorkerPool, work: Callable[..., None], active: _ActiveRow, *arguments: Any
    ) -> None:
        def guarded() -> None:
            try:
                if not active.future.done():
                    work(active, *arguments)
            except Exception as error:
                active.end(error)

        pool.submit(guarded)

    def _forget(self, active: _ActiveRow) -> None:
        self._active.discard(active)
        for request in list(active.requests):
            request.cancel()
        if self._reads_late:
            active.release_media()

    def _open(self, active: _ActiveRow) -> None:
        row, pool, job = active.row, self._loading_pool(active), self.plan.job
        is_read_again = len(job.steps) > 1 or job.input.pages or job.media.segment or self._reads_late
        is_read_again = is_read_again or job.steps[0].task.reads_sources
        try:
            if row.error:
                raise row.error
            with self._deadline(active, pool):
                for media in row.media if is_read_again else ():
                    active.held.enter_context(self._loader.holding(media))
                extents = extents_of(row, job, self._loader)
            earlier = {part.number: part for part in row.earlier}
            active.parts = [earlier.get(number) or Part(number) for number in range(len(extents))]
            for part, extent in zip(active.parts, extents, strict=True):
                part.place = extent.columns | part.place
                if active.future.done():
                    break
                due = self.plan.due(row, part)
                if len(extents) > 1 and not all(one.step.task.uses_model for one in due):
                    active.unfinished.add()  # such work is done on the loaders, so all of them take pages
                    self._go_on(active, self._pools.load, part, extent, due)
                else:
                    self._start_round(active, pool, part, extent, due)
        except RowError as error:
            active.parts = failed_parts(self.plan, row, error)
        finally:
            if active.future.done() or not self._reads_late:
                active.release_media()
            active.listener.on_loaded()
        active.unfinished.done()

    def _deadline(self, active: _ActiveRow, pool: WorkerPool) -> AbstractContextManager[None]:
        row = active.row
        seconds = self.plan.job.media.timeout or max((READ_SECONDS[one.kind] for one in row.media), default=1)

        def give_up() -> None:
            name = f"{row.source}: " if row.source else ""
            cause = f"{name}reading it took more than {seconds:g} s, the limit that --timeout sets."
            active.end(failed_parts(self.plan, row, RowError("fetch", redacted(cause)), active.parts))
            active.listener.on_loaded()

        return pool.deadline(seconds, give_up)

    def _start_round(
        self, active: _ActiveRow, pool: WorkerPool, part: Part, extent: Extent, due: list[Due]
    ) -> None:
        """Starts the steps that are due. Those on one model and picture go together, to share a prefill."""
        deadline = functools.partial(self._deadline, active, pool)
        whole = PartMedia(self._loader, deadline, active.row.media, part, extent)
        works = self._works(active, part, due, whole, cutter := Cutter(whole.frame))
        if count := sum(map(len, works.values())):
            active.unfinished.add()
        running = _Countdown(count, functools.partial(self._end_round, active, part, extent))
        for media, by_service in works.items():
            for service, own in by_service.items():
                if service:
                    service.wait_for_room(active.future.done)
                if not active.future.done():
                    work = own[0] if len(own) == 1 else in_lockstep(own)
                    self._advance(active, service, work, running, None)
            media.clear()
        cutter.clear()

    def _works(
        self, active: _ActiveRow, part: Part, due: list[Due], whole: PartMedia, cutter: Cutter
    ) -> dict[PartMedia, dict[ModelService | None, list[Work[None]]]]:
        """Gives the work on the whole part, and then that on each of its boxes. None of it has begun."""
        works: dict[PartMedia, dict[ModelService | None, list[Work[None]]]] = defaultdict(dict)
        crops: dict[tuple[object, ...], CropMedia] = {}

        def add(step: LoadedStep, asked: Due, media: PartMedia, keep: Callable[[Record], None]) -> None:
            work = self._work(active, step, asked, media, part, keep)
            works[media].setdefault(step.service, []).append(work)

        for one in sorted(due, key=lambda one: not one.step.task.uses_model):  # the engine must not wait
            step, keep = self._loaded(one.step), functools.partial(_keep, part, one)
            if not isinstance(kind := one.step.columns.kind, CropsKind):
                add(step, one, whole, keep)
                continue
            results = CropResults(kind, one.crops, step.resolved.fields, keep)
            for number, crop in enumerate(one.crops):
                if crop.row is not None:
                    box = crop.box if kind.is_about_pixels else with_surroundings(crop.box)
                    media = crops.setdefault(tuple(box.values()), CropMedia(whole, cutter, box))
                    add(
                        step, one._replace(row=crop.row), media, functools.partial(results.add, number, media)
                    )
        in_order = sorted(crops.values(), key=lambda media: cutting_order(media.box))
        return {media: works[media] for media in [whole, *in_order]}

    def _end_round(self, active: _ActiveRow, part: Part, extent: Extent) -> None:
        due = self.plan.due(active.row, part) if self.plan.has_rounds or active.row.corrections else []
        if due:
            self._go_on(active, self._pools.later, part, extent, due)
            return
        if len(active.parts) > 1:
            active.listener.on_part(part)
        active.unfinished.done()

    def _go_on(
        self, active: _ActiveRow, pool: WorkerPool, part: Part, extent: Extent, due: list[Due]
    ) -> None:
        """Hands a round to `pool`, and with it one count of the row's unfinished work."""

        def start(active: _ActiveRow) -> None:
            self._start_round(active, pool, part, extent, due)
            active.unfinished.done()

        self._start(pool, start, active)

    def _work(
        self,
        active: _ActiveRow,
        step: LoadedStep,
        due: Due,
        media: PartMedia,
        part: Part,
        keep: Callable[[Record], None],
    ) -> Work[None]:
        """One step on one part, or on one of its boxes. Its columns so far are kept if it fails."""
        sample: Sample = Sample(due.row, [], step.prepared, on_text=active.listener.on_text)
        failure = None
        try:
            due.row.check_cells(step.task.used_cells)
            sample.sources = media.sources()
            sample.media = [] if step.model is None else media.preprocessed(step.task, step.model)
            sample.record |= part.place
            yield from step.task.work(sample, step.model)
        except (VlmbatchError, CancelledError):
            raise
        except Exception as error:
            failure = _as_row_error(error)
        record = {name: value for name, value in sample.record.items() if name not in PLACE_COLUMNS}
        keep(record | (due.row.status(failure) if failure else {}))

    def _advance(
        self,
        active: _ActiveRow,
        service: ModelService | None,
        work: Work[Any],
        running: _Countdown,
        done: Future[Completion] | None,
    ) -> None:
        """Runs work up to its next request, or to its end."""
        try:
            if done is None:
                request = next(work)
            else:
                active.requests.discard(done)
                request = work.throw(error) if (error := done.exception()) else work.send(done.result())
        except StopIteration:
            running.done()
            return
        assert service is not None
        active.requests.add(future := service.submit(request))
        finish = functools.partial(
            self._start, self._pools.finish, self._advance, active, service, work, running
        )
        future.add_done_callback(finish)
        if active.future.done():
            future.cancel()


def _keep(part: Part, due: Due, record: Record) -> None:
    part.results[due.step.name] = StepResult(record, due.digest)


def _as_row_error(error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "There is not enough memory to prepare the row.")
    logging.getLogger("vlmbatch").debug("A row failed.", exc_info=error)
    return RowError("model", f"The row could not be prepared for the model: {describe(error)}.")
