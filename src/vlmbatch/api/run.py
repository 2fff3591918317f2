"""One call's rows on their way. It never waits: its reader does, on a thread or on an event loop."""

from collections import deque
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vlmbatch.api.deltas import Transcript
from vlmbatch.api.host import Host, Lease
from vlmbatch.api.inputs import Inputs
from vlmbatch.api.keywords import python_terms, tell
from vlmbatch.api.progress import Progress
from vlmbatch.api.records import Delta, Result, Shape, result_of
from vlmbatch.errors import VlmbatchError
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Outcome
from vlmbatch.tasks.base import Task

_WINDOW = 4  # times the rows in the engine: how far the others may run ahead of a slow row


@dataclass(frozen=True, slots=True)
class Call:
    task: Task
    inputs: Inputs
    media: MediaOptions
    progress: bool | None
    is_live: bool  # whether the text that the model writes is the text that the result will have


@dataclass(frozen=True, slots=True)
class _Flight:
    index: int
    future: Future[Outcome]
    transcript: Transcript | None


class Run:
    """One reader drives it. `close` takes no lock, as any thread or the collector may call it."""

    shape: Shape

    def __init__(self, host: Host, call: Call, model: object) -> None:
        self.call, self._host = call, host
        self._model = model  # which is freed when dropped, and so must be held until the end
        self.gives_deltas = self.is_open = self.is_closed = self.is_complete = False
        self.reader: int | None = None  # the id of the stream that reads it
        self._lease: Lease | None = None
        self._progress: Progress | None = None
        self._flights: deque[_Flight] = deque()
        self._unloaded: dict[int, bool] = {}  # by index: whether the row holds its media in memory
        self._ready: deque[Result | Delta] = deque()
        self._waiters: deque[Future[None]] = deque()
        self._count, self._has_all = 0, False
        self._failure: BaseException | None = None

    def open(self, may_block: bool) -> None:
        """This itself may block. `may_block` says whether `add` may."""
        call, inputs, session = self.call, self.call.inputs, self._host.require_open()
        media = call.media if may_block or call.media.workers != 0 else replace(call.media, workers=1)
        with python_terms():
            inputs.open()
            if inputs.names is not None:
                call.task.check_columns(inputs.names)
            dataset = inputs.dataset
            self.shape = Shape(
                session.fields(call.task, media, dataset is not None and dataset.has_video),
                session.fields(call.task, media, True),
                inputs.carried,
                dataset is not None and dataset.streamed,
            )
            self._lease = lease = self._host.lease(call.task, media)
        tell(inputs.notes)
        self._ahead, self._ahead_inline = lease.pipeline.ahead, max(1, 2 * lease.pipeline.workers)
        self._window = _WINDOW * session.service.engine.scheduler.plan.rows + self._ahead
        wanted = False if self.gives_deltas and call.progress is None else call.progress
        self._progress = Progress(call.task.name, wanted, inputs.count)
        self.is_open = True
        if self.is_closed:  # meanwhile
            self.close()

    def next_change(self) -> Future[None]:
        """Done when there may be something new. Ask for it first, and then look."""
        self._waiters.append(waiter := Future[None]())
        return waiter

    @property
    def wants_item(self) -> bool:
        if self._has_all or self.is_closed or len(self._flights) >= self._window:
            return False
        unloaded = list(self._unloaded.values())
        return len(unloaded) < self._ahead and sum(unloaded) < self._ahead_inline

    def add(self, item: Any) -> None:
        if (lease := self._lease) is None:
            return
        index, row = self._count, self.call.inputs.row_of(item, self._count)
        self._count += 1
        transcript = Transcript(index, row.id, self._send) if self.gives_deltas else None
        self._unloaded[index] = any(media.data is not None for media in row.media)
        on_text = transcript.hear if transcript and self.call.is_live else None
        future = lease.pipeline.submit(row, on_text, partial(self._loaded, index))
        self._flights.append(_Flight(index, future, transcript))
        future.add_done_callback(self._wake)
        if self.is_closed:
            self.close()

    def end_input(self, failure: BaseException | None = None) -> None:
        """A failure is raised after the results of the rows before it."""
        try:
            if failure is None:
                self.call.inputs.end(self._count)
        except VlmbatchError as error:
            failure = error
        self._failure, self._has_all = failure, True
        self._wake()

    def take(self) -> Result | Delta | None:
        """What is next, if it is there yet. At the end, the run closes."""
        try:
            head = self._flights[0]
        except IndexError:
            head = None
        if head and not self._ready and head.future.done():
            self._land(head)
        if self.is_closed:
            return None
        with suppress(IndexError):
            return self._ready.popleft()
        if head is None and self._has_all:
            self.is_complete = self._failure is None
            self.close()
            if self._failure:
                raise self._failure
        else:
            self._host.require_open()
        return None

    def close(self) -> None:
        self.is_closed, self._lease = True, None
        with suppress(IndexError):
            while True:
                self._flights.pop().future.cancel()
        self._ready.clear()
        self.call.inputs.close()
        if self._progress:
            self._progress.close()
        self._wake()
        self._model = None

    def _land(self, flight: _Flight) -> None:
        try:
            outcome = flight.future.result()
        except CancelledError:
            if self.is_closed:
                return
            raise VlmbatchError("The model is closed.") from None
        with suppress(IndexError):
            self._flights.popleft()
        results = [result_of(flight.index, outcome.row, record, self.shape) for record in outcome.records]
        for result in results:
            if flight.transcript:
                flight.transcript.finish(result)
            else:
                self._ready.append(result)
        if self._progress:
            self._progress.advance(all(result.ok for result in results))
        self._wake()

    def _send(self, delta: Delta) -> None:
        self._ready.append(delta)
        self._wake()

    def _loaded(self, index: int) -> None:
        del self._unloaded[index]
        self._wake()

    def _wake(self, *_: object) -> None:
        with suppress(IndexError):
            for _count in range(len(self._waiters)):
                with suppress(InvalidStateError):  # its reader was cancelled
                    self._waiters.popleft().set_result(None)
