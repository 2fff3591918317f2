"""A Session's interface over Ray actors. Ray places and restarts them; each takes rows when it has room."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple, cast

import pyarrow as pa
import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayTaskError

from vlmbatch.cluster.connection import connected, live_nodes, worker_shapes
from vlmbatch.cluster.worker import Worker
from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.pulling import pulled_apart
from vlmbatch.rows import Outcome, Row
from vlmbatch.tasks.base import Task

log = logging.getLogger("vlmbatch")

_LANES = 2  # calls in flight on a worker, so that its batch does not run dry between them
_SUSPECT, _GUILTY = 2, 4  # deaths of its workers, after which a row goes alone, and after which it fails
_DEATHS_AT_LOADING = 5
_POLL_SECONDS = 0.2
_LOST = (RayActorError, OutOfMemoryError)


class _Waiting(NamedTuple):
    number: int
    row: Row
    future: Future[Outcome]
    deaths: int = 0


class ClusterSession:
    def __init__(
        self, address: str, workers: int | None, load: Callable[[ModelOptions], Any], options: ModelOptions
    ) -> None:
        self._stop = threading.Event()
        self._waiting: queue.PriorityQueue[_Waiting] = queue.PriorityQueue()
        self._numbers = itertools.count()
        with ExitStack() as stack:
            stack.enter_context(connected(address))
            shapes = worker_shapes(live_nodes(), options.device, workers)
            actor: Any = ray.remote(max_restarts=-1, max_concurrency=_LANES + 1)(Worker)  # type: ignore[call-overload]
            self._actors = [actor.options(**shape).remote(load) for shape in shapes]
            # One worker settles what `auto` means, and all follow it.
            self.options, notes = self._ask_any("open", options)
            self._stack = stack.pop_all()
        self.notes: list[str] = [
            *notes,
            f"Running on Ray, with {len(shapes)} worker{'s' * (len(shapes) > 1)}.",
        ]
        self._chunk = options.batch_size or (64 if "num_gpus" in shapes[0] else 16)
        self.ahead = 3 * _LANES * len(shapes) * self._chunk

    def close(self) -> None:
        self._stack.close()

    def fields(self, task: Task, media: MediaOptions, video: bool) -> list[pa.Field]:
        return list(self._ask_any("fields", self.options, task, media, video))

    def run(self, task: Task, rows: Iterable[Row], media: MediaOptions) -> Generator[Outcome]:
        lanes = [
            threading.Thread(target=self._lane, args=(actor, alone, task, media), name="ray", daemon=True)
            for actor in self._actors
            for alone in [threading.Lock()] * _LANES
        ]
        for lane in lanes:
            lane.start()
        try:
            yield from pulled_apart(cast(Any, self), rows, self.ahead)
        finally:
            self._stop.set()
            for lane in lanes:
                lane.join()

    def submit(self, row: Row, on_loaded: Callable[[], None]) -> Future[Outcome]:
        """As a Pipeline's."""
        self._waiting.put(waiting := _Waiting(next(self._numbers), row, Future()))
        on_loaded()
        return waiting.future

    def _ask_any(self, method: str, *arguments: Any) -> Any:
        """Of a worker that is up."""
        for _ in range(_DEATHS_AT_LOADING):
            pings = {actor.ping.remote(): actor for actor in self._actors}
            while not (ready := ray.wait(list(pings), timeout=60)[0]):
                log.info("Waiting for the Ray cluster to have room for a worker.")
            try:
                return self._get(getattr(pings[ready[0]], method).remote(*arguments))
            except _LOST as error:
                lost = error
                self._stop.wait(2)
        raise VlmbatchError(f"Ray's workers keep dying as they load the model: {describe(lost)}.") from lost

    def _get(self, reference: Any) -> Any:
        while not self._stop.is_set():
            try:
                return ray.get(reference, timeout=_POLL_SECONDS)
            except RayTaskError as error:
                raise error.cause from error
            except GetTimeoutError:
                pass
        raise CancelledError

    def _lane(self, actor: Any, alone: threading.Lock, task: Task, media: MediaOptions) -> None:
        chunk: list[_Waiting] = []
        try:
            while True:
                self._wait_for(actor)
                with suppress(*_LOST):
                    while True:
                        chunk = self._take()
                        with alone if chunk[0].deaths >= _SUSPECT else nullcontext():
                            self._run_chunk(actor, task, media, chunk)
        except CancelledError:
            pass
        except Exception as error:
            # It ends the run when the turn of a row that this lane holds comes.
            with suppress(CancelledError):
                held = [waiting for waiting in chunk if not waiting.future.done()] or self._take()
                held[0].future.set_exception(error)

    def _wait_for(self, actor: Any) -> None:
        """A worker takes no rows until it has the model, so one that never comes back holds none up."""
        while True:
            try:
                self._get(actor.open.remote(self.options))
                return
            except _LOST:
                self._stop.wait(1)

    def _take(self) -> list[_Waiting]:
        chunk: list[_Waiting] = []
        while not chunk:
            if self._stop.is_set():
                raise CancelledError
            with suppress(queue.Empty):
                chunk.append(self._waiting.get(timeout=_POLL_SECONDS))
        # Only a fair share, so that the last rows are spread over all workers.
        size = min(self._chunk, 1 + self._waiting.qsize() // (_LANES * len(self._actors)))
        with suppress(queue.Empty):
            while len(chunk) < size and chunk[0].deaths < _SUSPECT:
                if (following := self._waiting.get_nowait()).deaths >= _SUSPECT:
                    self._waiting.put(following)
                    break
                chunk.append(following)
        return chunk

    def _run_chunk(self, actor: Any, task: Task, media: MediaOptions, chunk: list[_Waiting]) -> None:
        try:
            results = self._get(actor.run.remote(self.options, task, media, [each.row for each in chunk]))
        except _LOST:
            log.debug("A Ray worker was lost; its rows go to the others.", exc_info=True)
            for each in chunk:
                if each.deaths + 1 < _GUILTY:
                    self._waiting.put(each._replace(deaths=each.deaths + 1))
                else:
                    message = (
                        f"{_GUILTY} Ray workers in turn died on this row, most likely for lack of memory."
                    )
                    each.future.set_result(
                        Outcome(each.row, [{"error": message, "error_kind": "out_of_memory"}])
                    )
            chunk.clear()
            raise
        for each, records in zip(chunk, results, strict=True):
            each.future.set_result(Outcome(each.row, records))
