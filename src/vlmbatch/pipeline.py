"""Takes each row through its stages: load its media, let the task ask the engine, gather its records."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from vlmbatch import machine
from vlmbatch.engine.requests import Completion
from vlmbatch.engine.service import Service
from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.media import MediaLoader, is_remote
from vlmbatch.media.decoded import Clip, Span
from vlmbatch.models.prompter import Prompter
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media, Outcome, Record, Row
from vlmbatch.tasks.base import Sample, Steps, Task

OnText = Callable[[int, str], None]
_DOWNLOADS = 16


class _Flight:
    """A row on its way. It lands when its loading and all its stretches have ended."""

    def __init__(self, row: Row, on_text: OnText | None) -> None:
        self.row, self.on_text = row, on_text
        self.future: Future[Outcome] = Future()
        self.records: list[Record] = []
        self.requests: set[Future[Completion]] = set()
        self._open, self._lock = 1, threading.Lock()

    def count(self, change: int) -> None:
        with self._lock:
            self._open += change
            has_landed = self._open == 0
        if has_landed:
            with suppress(InvalidStateError):  # cancelled
                self.future.set_result(Outcome(self.row, self.records))

    def abort(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Pipeline:
    """One task on one model. Any thread may submit rows. A row's failure is its result."""

    def __init__(
        self, service: Service, model: Prompter, task: Task, prepared: Any, options: MediaOptions
    ) -> None:
        self._service, self._model, self._task, self._prepared = service, model, task, prepared
        self._options, self._loader = (
            options,
            MediaLoader(options, service.engine.scheduler.plan.decode_bytes),
        )
        self._flights: set[_Flight] = set()
        self.workers = min(32, max(2, machine.cores())) if options.workers is None else options.workers
        downloads = options.workers or _DOWNLOADS
        self.ahead = 2 * max(self.workers, downloads)  # rows that may wait to be loaded
        # Finishing has its own threads, as loaders wait while the engine has enough in hand.
        sizes = {"load": self.workers, "fetch": downloads, "finish": self.workers} if self.workers else {}
        self._pools = {name: ThreadPoolExecutor(size, name) for name, size in sizes.items()}

    def submit(
        self, row: Row, on_text: OnText | None = None, on_loaded: Callable[[], None] | None = None
    ) -> Future[Outcome]:
        """Cancelling the future drops the row, wherever it is."""
        flight = _Flight(row, on_text)
        self._flights.add(flight)
        flight.future.add_done_callback(lambda _: self._forget(flight))
        is_far = any(map(is_remote, row.media))
        self._start("fetch" if is_far else "load", self._load, flight, on_loaded)
        return flight.future

    def close(self) -> None:
        for flight in list(self._flights):
            flight.future.cancel()
        self._loader.close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, pool: str, work: Callable[..., None], flight: _Flight, *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(flight, *arguments)
            except Exception as error:
                flight.abort(error)

        if not self._pools:
            guarded()
        elif not flight.future.cancelled():
            with suppress(RuntimeError):  # closed meanwhile
                self._pools[pool].submit(guarded)

    def _forget(self, flight: _Flight) -> None:
        self._flights.discard(flight)
        for request in list(flight.requests):
            request.cancel()

    def _load(self, flight: _Flight, on_loaded: Callable[[], None] | None) -> None:
        row = flight.row
        try:
            for span in self._spans(row):
                self._service.wait_for_room(flight.future.done)
                if not flight.future.done():
                    sample = Sample(row, [], self._prepared, on_text=flight.on_text)
                    flight.records.append(sample.record)
                    flight.count(1)
                    self._advance(flight, sample, self._steps(sample, span), None)
        except RowError as error:
            flight.records.append(_status(row, error))
        finally:
            # A finished row may wait long for its turn, and its inline bytes need not wait with it.
            row.media = tuple(Media(media.kind, media.location) for media in row.media)
            if on_loaded:
                on_loaded()
        flight.count(-1)

    def _spans(self, row: Row) -> list[Span | None]:
        if row.error:
            raise row.error
        video = next((media for media in row.media if media.kind == "video"), None)
        return list(self._loader.segments(video)) if video and self._options.segment else [None]

    def _steps(self, sample: Sample, span: Span | None) -> Steps[None]:
        if span:
            sample.record["start"], sample.record["end"] = span
        sample.media = [self._show(sample, media, span) for media in sample.row.media]
        yield from self._task.work(sample, self._model)

    def _show(self, sample: Sample, media: Media, span: Span | None) -> Any:
        needed = functools.partial(self._task.min_size, self._model)
        decoded = self._loader.load(media, needed, span if media.kind == "video" else None)
        if isinstance(decoded, Clip) and "frame_times" not in sample.record:
            sample.record.update(start=decoded.start, end=decoded.end, frame_times=decoded.times)
        return self._task.preprocess(self._model, decoded)

    def _advance(
        self, flight: _Flight, sample: Sample, steps: Steps[None], done: Future[Completion] | None
    ) -> None:
        """Runs a task's work up to its next request, or to its end."""
        failure = None
        try:
            if done is None:
                request = next(steps)
            else:
                flight.requests.discard(done)
                request = steps.throw(error) if (error := done.exception()) else steps.send(done.result())
            future = self._service.submit(request)
        except StopIteration:
            pass
        except (VlmbatchError, CancelledError):
            raise
        except Exception as error:
            failure = _as_row_error(error)
        else:
            flight.requests.add(future)
            future.add_done_callback(
                lambda done: self._start("finish", self._advance, flight, sample, steps, done)
            )
            if flight.future.cancelled():
                future.cancel()
            return
        sample.record.update(_status(flight.row, failure))
        flight.count(-1)


def _as_row_error(error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "There is not enough memory to prepare the row.")
    logging.getLogger("vlmbatch").debug("A row failed.", exc_info=error)
    return RowError("model", f"The row could not be put to the model: {describe(error)}.")


def _status(row: Row, error: RowError | None) -> Record:
    if error is None:
        return {"error": None, "error_kind": None}
    is_placed = not row.origin or row.origin in error.message
    return {
        "error": error.message if is_placed else f"{row.origin}: {error.message}",
        "error_kind": error.kind,
    }
