"""The Ray executor. Ray places and restarts the workers; order and the output stay in this process."""

import itertools
import logging
import queue
import threading
from collections import Counter
from collections.abc import Collection
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayTaskError

from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.results.terminal import counted
from vlmbatch.rows import Part, Row
from vlmbatch.run.executors import NO_LISTENER, Capacity, Listener, Resolved, failed_parts
from vlmbatch.run.plan import Plan
from vlmbatch.run.ray_cluster import connected, worker_shapes
from vlmbatch.run.session import Sessions, run_rows
from vlmbatch.tasks.base import Note

log = logging.getLogger("vlmbatch")

_LANES = 2  # calls in flight on a worker, so that its batch does not run dry between them
_DEATHS_BEFORE_ALONE = 2  # of a row's workers, after which it is sent without other rows
_MAX_WORKER_DEATHS = 4
_MAX_DEATHS_AT_LOADING = 5
_POLL_SECONDS = 0.2
_LOST = (RayActorError, OutOfMemoryError)


class _Waiting(NamedTuple):
    number: int
    row: Row
    future: Future[list[Part]]
    deaths: int = 0


class _Reply(NamedTuple):
    parts: list[list[Part]]  # of each row
    resolved: dict[str, Resolved]
    notes: list[Note]
    tokens: Counter[str]  # that servers have counted since the last reply


class Worker:
    """The Ray actor. It loads on first use, and so again after a restart."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._sessions = Sessions(lambda session: self._lines.extend([session.describe(), *session.notes]))

    def ping(self) -> None:
        pass

    def run(self, plan: Plan, needed: Collection[str], rows: list[Row]) -> _Reply:
        pipeline = self._sessions.pipeline(plan, needed)
        parts = [outcome.parts for outcome in run_rows(pipeline, rows)]
        notes = [(logging.INFO, line) for line in self._lines]
        notes += [note for one in pipeline.steps.values() for note in one.task.notes(one.prepared)]
        return _Reply(parts, pipeline.resolved, notes, self._sessions.take_tokens())


class RayExecutor:
    def __init__(self, address: str, plan: Plan, needed: Collection[str]) -> None:
        job, self.plan, self._needed = plan.job, plan, needed
        self.resolved: dict[str, Resolved] = {}
        self._tokens = Counter[str]()
        self._notes: set[Note] = set()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._waiting: queue.PriorityQueue[_Waiting] = queue.PriorityQueue()
        self._numbers = itertools.count()
        with ExitStack() as stack:
            shapes = worker_shapes(
                stack.enter_context(connected(address)), job.model.device, job.run.ray_workers
            )
            actor: Any = ray.remote(max_restarts=-1, max_concurrency=_LANES + 1)(Worker)  # type: ignore[call-overload]
            self._actors = [actor.options(**shape).remote() for shape in shapes]
            self._take_in(self._open_any())
            log.info(f"Running on Ray, with {counted(len(shapes), 'worker')}.")
            self._chunk = job.model.batch_size or (64 if "num_gpus" in shapes[0] else 16)
            self.capacity = Capacity(*[3 * _LANES * len(shapes) * self._chunk] * 3)
            for actor in self._actors:
                for alone in [threading.Lock()] * _LANES:
                    lane = threading.Thread(target=self._lane, args=(actor, alone), name="ray", daemon=True)
                    lane.start()
                    stack.callback(lane.join)
            stack.callback(self._stop.set)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def take_tokens(self) -> Counter[str]:
        with self._lock:
            tokens, self._tokens = self._tokens, Counter()
        return tokens

    def submit(self, row: Row, listener: Listener = NO_LISTENER) -> Future[list[Part]]:
        waiting = _Waiting(next(self._numbers), row, Future())
        waiting.future.set_running_or_notify_cancel()  # a lane may set its result at any time
        self._waiting.put(waiting)
        listener.on_loaded()
        return waiting.future

    def _call(self, actor: Any, rows: list[Row]) -> _Reply:
        """The first worker to load a model resolves what `auto` means, and all follow it."""
        plan = self.plan.with_models({name: one.model for name, one in self.resolved.items()})
        reply = self._get(actor.run.remote(plan, self._needed, rows))
        with self._lock:
            self._tokens += reply.tokens
        return reply

    def _take_in(self, reply: _Reply) -> None:
        with self._lock:
            if reply.resolved.keys() - self.resolved.keys():
                self.resolved = reply.resolved | self.resolved
                for note in (one for one in reply.notes if one not in self._notes):
                    log.log(*note)
                self._notes.update(reply.notes)

    def _open_any(self) -> _Reply:
        """Loads the model on the first worker that is up."""
        for _ in range(_MAX_DEATHS_AT_LOADING):
            pings = {actor.ping.remote(): actor for actor in self._actors}
            while not (ready := ray.wait(list(pings), timeout=60)[0]):
                log.info("Waiting for the Ray cluster to have room for a worker.")
            try:
                return self._call(pings[ready[0]], [])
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

    def _lane(self, actor: Any, alone: threading.Lock) -> None:
        chunk: list[_Waiting] = []
        try:
            while True:
                self._wait_for(actor)
                with suppress(*_LOST):
                    while True:
                        chunk = self._take()
                        with alone if chunk[0].deaths >= _DEATHS_BEFORE_ALONE else nullcontext():
                            self._run_chunk(actor, chunk)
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
                self._call(actor, [])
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
            while len(chunk) < size and chunk[0].deaths < _DEATHS_BEFORE_ALONE:
                if (following := self._waiting.get_nowait()).deaths >= _DEATHS_BEFORE_ALONE:
                    self._waiting.put(following)
                    break
                chunk.append(following)
        return chunk

    def _run_chunk(self, actor: Any, chunk: list[_Waiting]) -> None:
        try:
            reply = self._call(actor, [each.row for each in chunk])
        except _LOST:
            log.debug("A Ray worker was lost; its rows go to the others.", exc_info=True)
            for each in chunk:
                if each.deaths + 1 < _MAX_WORKER_DEATHS:
                    self._waiting.put(each._replace(deaths=each.deaths + 1))
                else:
                    cause = f"{_MAX_WORKER_DEATHS} Ray workers in turn died on this row"
                    error = RowError("out_of_memory", f"{cause}, most likely for lack of memory.")
                    each.future.set_result(failed_parts(self.plan, each.row, error))
            chunk.clear()
            raise
        self._take_in(reply)
        for each, parts in zip(chunk, reply.parts, strict=True):
            each.future.set_result(parts)
