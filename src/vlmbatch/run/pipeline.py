"""The local executor: it loads a row's media, lets the task ask the engine, and gathers the records."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from vlmbatch.engine.requests import Completion
from vlmbatch.engine.service import Service
from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.media import MediaLoader, is_remote
from vlmbatch.media.decoded import Clip, Span
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.options import ModelOptions
from vlmbatch.rows import Media, Record, Row
from vlmbatch.run.executors import Capacity, OnText
from vlmbatch.tasks.base import Sample, Steps, Task

Pools = dict[str, ThreadPoolExecutor]  # empty where the work is done inline


class _ActiveRow:
    """A row in the pipeline. Its future is done when its loading and all its segments have ended."""

    def __init__(self, row: Row, on_text: OnText | None) -> None:
        self.row, self.on_text = row, on_text
        self.future: Future[list[Record]] = Future()
        self.records: list[Record] = []
        self.requests: set[Future[Completion]] = set()
        self._unfinished, self._lock = 1, threading.Lock()

    def count(self, change: int) -> None:
        with self._lock:
            self._unfinished += change
            is_done = self._unfinished == 0
        if is_done:
            with suppress(InvalidStateError):  # cancelled
                self.future.set_result(self.records)

    def abort(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(eq=False, kw_only=True)
class Pipeline:
    """One task on one model. Any thread may submit rows."""

    service: Service
    prompter: Preprocessor
    model: ModelOptions
    task: Task
    prepared: object
    fields: list[pa.Field]
    capacity: Capacity
    loader: MediaLoader
    pools: Pools
    splits_video: bool
    _active: set[_ActiveRow] = field(default_factory=set)
    _error: BaseException | None = None

    def submit(self, row: Row, on_text: OnText | None, on_loaded: Callable[[], None]) -> Future[list[Record]]:
        active = _ActiveRow(row, on_text)
        self._active.add(active)
        active.future.add_done_callback(lambda _: self._forget(active))
        if self._error:
            active.abort(self._error)
        self._start("fetch" if any(map(is_remote, row.media)) else "load", self._load, active, on_loaded)
        return active.future

    def abort(self, error: BaseException) -> None:
        """Ends the unfinished rows, and any that come later, with `error`."""
        self._error = error
        for active in list(self._active):
            active.abort(error)

    def _start(self, pool: str, work: Callable[..., None], active: _ActiveRow, *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(active, *arguments)
            except Exception as error:
                active.abort(error)

        if not self.pools:
            guarded()
        elif not active.future.done():
            with suppress(RuntimeError):  # closed meanwhile
                self.pools[pool].submit(guarded)

    def _forget(self, active: _ActiveRow) -> None:
        self._active.discard(active)
        for request in list(active.requests):
            request.cancel()

    def _load(self, active: _ActiveRow, on_loaded: Callable[[], None]) -> None:
        row = active.row
        try:
            for span in self._spans(row):
                self.service.wait_for_room(active.future.done)
                if not active.future.done():
                    sample: Sample = Sample(row, [], self.prepared, on_text=active.on_text)
                    active.records.append(sample.record)
                    active.count(1)
                    self._advance(active, sample, self._steps(sample, span), None)
        except RowError as error:
            active.records.append(row.status(error))
        finally:
            row.drop_inline_data()
            on_loaded()
        active.count(-1)

    def _spans(self, row: Row) -> list[Span | None]:
        if row.error:
            raise row.error
        video = next((media for media in row.media if media.kind == "video"), None)
        return list(self.loader.segments(video)) if video and self.splits_video else [None]

    def _steps(self, sample: Sample, span: Span | None) -> Steps[None]:
        if span:
            sample.record["start"], sample.record["end"] = span
        sample.media = [self._preprocess(sample, media, span) for media in sample.row.media]
        yield from self.task.work(sample, self.prompter)

    def _preprocess(self, sample: Sample, media: Media, span: Span | None) -> Any:
        min_size = functools.partial(self.task.min_size, self.prompter)
        decoded = self.loader.load(media, min_size, span if media.kind == "video" else None)
        if isinstance(decoded, Clip) and "frame_times" not in sample.record:
            sample.record.update(start=decoded.start, end=decoded.end, frame_times=decoded.times)
        return self.task.preprocess(self.prompter, decoded)

    def _advance(
        self, active: _ActiveRow, sample: Sample, steps: Steps[None], done: Future[Completion] | None
    ) -> None:
        """Runs a task's work up to its next request, or to its end."""
        failure = None
        try:
            if done is None:
                request = next(steps)
            else:
                active.requests.discard(done)
                request = steps.throw(error) if (error := done.exception()) else steps.send(done.result())
            future = self.service.submit(request)
        except StopIteration:
            pass
        except (VlmbatchError, CancelledError):
            raise
        except Exception as error:
            failure = _as_row_error(error)
        else:
            active.requests.add(future)
            future.add_done_callback(
                lambda done: self._start("finish", self._advance, active, sample, steps, done)
            )
            if active.future.cancelled():
                future.cancel()
            return
        sample.record.update(active.row.status(failure))
        active.count(-1)


def _as_row_error(error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "There is not enough memory to prepare the row.")
    logging.getLogger("vlmbatch").debug("A row failed.", exc_info=error)
    return RowError("model", f"The row could not be prepared for the model: {describe(error)}.")
