"""The local executor: it loads a row's media, lets the tasks ask the engine, and gathers the records."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from vlmbatch.engine.requests import Completion
from vlmbatch.engine.service import Service
from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.inputs.names import redacted
from vlmbatch.media import MediaLoader, is_remote
from vlmbatch.media.decoded import Clip, Picture, Size, Sound, Span
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.rows import Media, Record, Row
from vlmbatch.run.executors import Capacity, OnText
from vlmbatch.run.job import Job
from vlmbatch.run.workers import READ_SECONDS, WorkerPool
from vlmbatch.tasks.base import Sample, Task, Work
from vlmbatch.tasks.lockstep import in_lockstep
from vlmbatch.tasks.workflow import JobStep, row_status


@dataclass(frozen=True)
class Stage:
    """A step whose model is loaded."""

    step: JobStep
    service: Service
    model: Preprocessor
    prepared: object
    fields: list[pa.Field]


class _RowPart(NamedTuple):
    """What one record is about: the whole row, a segment of its video, or a page."""

    span: Span | None = None
    page: int | None = None


class _ActiveRow:
    """A row in the pipeline. Its future is done when its loading and all its work have ended."""

    def __init__(self, row: Row, on_text: OnText | None, on_loaded: Callable[[], None]) -> None:
        self.row, self.on_text, self.on_loaded = row, on_text, on_loaded
        self.is_remote = any(map(is_remote, row.media))
        self.future: Future[list[Record]] = Future()
        self.records: list[Record] = []
        self.requests: set[Future[Completion]] = set()
        self._unfinished, self._lock = 1, threading.Lock()

    def count(self, change: int) -> bool:
        """Counts work that starts or ends, and says whether none is left."""
        with self._lock:
            self._unfinished += change
            return self._unfinished == 0

    def end(self, result: list[Record] | BaseException) -> None:
        with suppress(InvalidStateError):  # cancelled, or given up on
            if isinstance(result, BaseException):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class _PartMedia:
    """A part's media, decoded once for each size that is needed, and preprocessed once for each model."""

    def __init__(self, load: Callable[..., Picture | Clip | Sound], row: Row, part: _RowPart) -> None:
        self._load, self._media, self._part = load, row.media, part
        self.columns: Record = dict(zip(("start", "end"), part.span or (), strict=False))
        self.columns |= {"page": part.page} if part.page else {}
        self._original: dict[int, Size] = {}
        self._kept: dict[Hashable, Any] = {}

    def for_stage(self, stage: Stage) -> list[Any]:
        return [self._preprocess(stage.step.task, stage.model, index) for index in range(len(self._media))]

    def clear(self) -> None:
        self._kept.clear()

    def _preprocess(self, task: Task, model: Preprocessor, index: int) -> Any:
        decoded = self._decode(index, functools.partial(task.min_size, model))
        if type(task).preprocess is not Task.preprocess:
            return task.preprocess(model, decoded)
        if (key := (model, id(decoded))) not in self._kept:
            self._kept[key] = task.preprocess(model, decoded)
        return self._kept[key]

    def _decode(self, index: int, min_size: Callable[[int, int], Size]) -> Picture | Clip | Sound:
        def noted(width: int, height: int) -> Size:
            self._original[index] = width, height
            return min_size(width, height)

        def key() -> Hashable:
            return index, min_size(*self._original[index]) if index in self._original else None

        if key() not in self._kept:
            media, (span, page) = self._media[index], self._part
            decoded = self._load(
                media, noted, span if media.kind == "video" else None, None if index else page
            )
            self._kept[key()] = decoded
            if isinstance(decoded, Clip) and "frame_times" not in self.columns:
                self.columns.update(start=decoded.start, end=decoded.end, frame_times=decoded.times)
            elif isinstance(decoded, Picture) and decoded.pages > 1 and not page:
                self.columns["pages_left_out"] = decoded.pages - 1
        return self._kept[key()]


@dataclass(eq=False)
class Pipeline:
    """A job's steps on their models. Any thread may submit rows."""

    job: Job  # with its models resolved
    stages: list[Stage]
    capacity: Capacity
    loader: MediaLoader
    pools: dict[str, WorkerPool]
    _active: set[_ActiveRow] = field(default_factory=set)
    _error: BaseException | None = None

    def __post_init__(self) -> None:
        self.model, self.task = self.job.model, self.job.task
        self.fields = [field for stage in self.stages for field in stage.fields]
        self.fields += [pa.field("page", pa.int64())] if self.job.input.pages else []

    def submit(self, row: Row, on_text: OnText | None, on_loaded: Callable[[], None]) -> Future[list[Record]]:
        active = _ActiveRow(row, on_text, on_loaded)
        self._active.add(active)
        active.future.add_done_callback(lambda _: self._forget(active))
        if self._error:
            active.end(self._error)
        self._start(self._loading_pool(active), self._load, active)
        return active.future

    def abort(self, error: BaseException) -> None:
        """Ends the unfinished rows, and any that come later, with `error`."""
        self._error = error
        for active in list(self._active):
            active.end(error)

    def _loading_pool(self, active: _ActiveRow) -> WorkerPool:
        return self.pools["fetch" if active.is_remote else "load"]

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

    def _load(self, active: _ActiveRow) -> None:
        row = active.row
        try:
            if row.error:
                raise row.error
            with ExitStack() as stack:
                with self._deadline(active):
                    for media in row.media if len(self.stages) > 1 else ():
                        stack.enter_context(self.loader.holding(media))
                    parts = self._parts(row)
                earlier = row.earlier if row.earlier and len(row.earlier) == len(parts) else [{}] * len(parts)
                for part, record in zip(parts, earlier, strict=True):
                    self._start_part(active, part, dict(record) if self.stages[0].step.name else {})
        except RowError as error:
            active.records.append(row.status(error))
        finally:
            row.drop_inline_data()
            active.on_loaded()
        self._count_done(active)

    def _deadline(self, active: _ActiveRow) -> AbstractContextManager[None]:
        row = active.row
        seconds = self.job.media.timeout or max((READ_SECONDS[one.kind] for one in row.media), default=1)

        def give_up() -> None:
            name = f"{row.source}: " if row.source else ""
            cause = f"{name}reading it took more than {seconds:g} s, the limit that --timeout sets."
            active.end([row.status(RowError("fetch", redacted(cause)))])
            active.on_loaded()

        return self._loading_pool(active).deadline(seconds, give_up)

    def _parts(self, row: Row) -> list[_RowPart]:
        video = next((media for media in row.media if media.kind == "video"), None)
        if video and self.job.media.segment:
            return [_RowPart(span) for span in self.loader.segments(video)]
        if self.job.input.pages and row.media and (count := self.loader.page_count(row.media[0])):
            return [_RowPart(page=page) for page in range(1, count + 1)]
        return [_RowPart()]

    def _start_part(self, active: _ActiveRow, part: _RowPart, record: Record) -> None:
        """Starts the steps that `record`, from an earlier run, has no result of."""

        def load(media: Media, *arguments: Any) -> Picture | Clip | Sound:
            with self._deadline(active):
                return self.loader.load(media, *arguments)

        media = _PartMedia(load, active.row, part)
        active.records.append(record)
        works: dict[Service, list[Work[None]]] = {}
        for stage in self.stages:
            if not stage.step.has_run(record, active.row) or record[stage.step.column_name("error")]:
                works.setdefault(stage.service, []).append(self._work(active, stage, media, record))
        for service, own in works.items():
            service.wait_for_room(active.future.done)
            if not active.future.done():
                active.count(1)
                self._advance(active, service, own[0] if len(own) == 1 else in_lockstep(own), None)
        media.clear()

    def _work(self, active: _ActiveRow, stage: Stage, media: _PartMedia, record: Record) -> Work[None]:
        """One step on one part. Its columns so far are kept if it fails."""
        sample: Sample = Sample(active.row, [], stage.prepared, on_text=active.on_text)
        failure = None
        try:
            active.row.check_cells(stage.step.task.used_cells)
            try:
                sample.media = media.for_stage(stage)
            finally:
                sample.record |= media.columns
            yield from stage.step.task.work(sample, stage.model)
        except (VlmbatchError, CancelledError):
            raise
        except Exception as error:
            failure = _as_row_error(error)
        for stale in stage.fields if record else ():
            record.pop(stale.name, None)
        record |= stage.step.table_record(sample.record | active.row.status(failure), active.row)

    def _advance(
        self, active: _ActiveRow, service: Service, steps: Work[Any], done: Future[Completion] | None
    ) -> None:
        """Runs work up to its next request, or to its end."""
        try:
            if done is None:
                request = next(steps)
            else:
                active.requests.discard(done)
                request = steps.throw(error) if (error := done.exception()) else steps.send(done.result())
        except StopIteration:
            self._count_done(active)
            return
        active.requests.add(future := service.submit(request))
        finish = functools.partial(self._start, self.pools["finish"], self._advance, active, service, steps)
        future.add_done_callback(finish)
        if active.future.done():
            future.cancel()

    def _count_done(self, active: _ActiveRow) -> None:
        if active.count(-1):
            steps = [stage.step for stage in self.stages]
            for record in active.records if steps[0].name else ():
                if steps[0].column_name("error") in record:
                    record |= row_status(steps, record)
            active.end(active.records)


def _as_row_error(error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "There is not enough memory to prepare the row.")
    logging.getLogger("vlmbatch").debug("A row failed.", exc_info=error)
    return RowError("model", f"The row could not be prepared for the model: {describe(error)}.")
