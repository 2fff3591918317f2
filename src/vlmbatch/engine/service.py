"""The one thread that owns the model. Any thread may hand it requests, and they share its batches."""

import atexit
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.requests import Completion, Request
from vlmbatch.engine.scheduler import SequenceGroup
from vlmbatch.errors import VlmbatchError, describe

OpenEngine = Callable[[], AbstractContextManager[Engine]]
_LEAST_WAITING = 4


class ModelService(Protocol):
    """What runs a model's requests: our own engine's thread, or the client of a server."""

    @property
    def rows(self) -> int:
        """The most that it works on at once."""

    def submit(self, request: Request) -> Future[Completion]: ...

    def wait_for_room(self, give_up: Callable[[], bool]) -> None: ...

    def close(self) -> None: ...


class Service:
    def __init__(self, open_engine: OpenEngine) -> None:
        self._changed = threading.Condition()
        self._inbox: list[SequenceGroup] = []
        self._unfinished: set[SequenceGroup] = set()
        self._waiting: list[SequenceGroup] = []  # that the engine has not begun
        self._ended: VlmbatchError | None = None
        opened: Future[Engine] = Future()
        context = contextvars.copy_context()  # so that messages name options as the creator does
        serve = functools.partial(self._serve, open_engine, opened)
        self._thread = threading.Thread(target=context.run, args=[serve], name="engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self.engine = opened.result()
        except BaseException:
            self.close()
            raise

    @property
    def rows(self) -> int:
        return self.engine.scheduler.plan.rows

    def submit(self, request: Request) -> Future[Completion]:
        """Cancelling the future takes the row out of the engine."""
        group = SequenceGroup(request)
        with self._changed:
            if self._ended:
                raise self._ended
            self._inbox.append(group)
            self._unfinished.add(group)
            self._waiting.append(group)
            self._changed.notify_all()
        group.future.add_done_callback(lambda _: self._unfinished.discard(group))
        return group.future

    def wait_for_room(self, give_up: Callable[[], bool]) -> None:
        """Holds back a worker while the engine has a few steps' work in hand."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or give_up() or self._has_room())

    def close(self) -> None:
        atexit.unregister(self.close)
        self._end(VlmbatchError("The model is closed."))
        if hasattr(self, "engine") and threading.current_thread() is not self._thread:
            self._thread.join()

    def _has_room(self) -> bool:
        rows, plan = len(self._waiting), self.engine.scheduler.plan
        tiles, size = sum(one.tiles for one in self._waiting), sum(one.bytes for one in self._waiting)
        needs_work = rows < _LEAST_WAITING or (rows < plan.rows and tiles < 2 * plan.step_tiles)
        return rows == 0 or (needs_work and size < plan.waiting_bytes)

    def _serve(self, open_engine: OpenEngine, opened: Future[Engine]) -> None:
        try:
            with open_engine() as engine:
                opened.set_result(engine)
                while self._take_in(engine):
                    engine.step()
        except BaseException as error:
            if not opened.done():
                opened.set_exception(error)
            is_explained = isinstance(error, VlmbatchError)
            failure = VlmbatchError(str(error) if is_explained else f"The engine stopped: {describe(error)}.")
            failure.__cause__ = error
            self._end(failure)

    def _take_in(self, engine: Engine) -> bool:
        with self._changed:
            self._waiting = [*engine.scheduler.waiting, *self._inbox]
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended or self._inbox or engine.is_busy)
            groups, self._inbox = self._inbox, []
        for group in groups:
            engine.add(group)
        return self._ended is None

    def _end(self, reason: VlmbatchError) -> None:
        with self._changed:
            self._ended = self._ended or reason
            self._changed.notify_all()
        for group in list(self._unfinished):
            with suppress(InvalidStateError):
                group.future.set_exception(self._ended)
