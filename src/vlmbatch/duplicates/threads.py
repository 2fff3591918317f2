"""Runs the work of each stage on threads, in order, and gives up on a file that hangs."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import TypeVar, cast

from vlmbatch import machine
from vlmbatch.errors import RowError, option_name
from vlmbatch.options import FetchOptions
from vlmbatch.ordering import Window
from vlmbatch.rows import Media
from vlmbatch.run.workers import DOWNLOADS, READ_SECONDS, WorkerPool

Work = TypeVar("Work")
Value = TypeVar("Value")


class Threads:
    def __init__(self, options: FetchOptions) -> None:
        self.count = min(32, machine.cores()) if options.workers is None else options.workers
        downloads = DOWNLOADS if options.workers is None else options.workers
        self._pools = WorkerPool("load", self.count), WorkerPool("fetch", downloads)
        self._ahead, self._timeout = 8 * max(self.count, downloads, 1), options.timeout
        self._current = threading.local()

    def map(
        self, function: Callable[[Work], Value], items: Iterable[Work], downloads: Callable[[Work], bool]
    ) -> Iterator[tuple[Work, Value | RowError]]:
        """Yields each item with its value, or with why it failed."""
        with closing(Window[Work, Value | RowError](self._ahead)) as window:
            for item in items:
                future: Future[Value | RowError] = Future()
                pool = self._pools[downloads(item)]
                pool.submit(partial(self._run, pool, future, partial(function, item)))
                window.add(item, future)
                while taken := window.take(wait=window.is_full):
                    yield cast(tuple[Work, Value | RowError], taken)
            while taken := window.take(wait=True):
                yield cast(tuple[Work, Value | RowError], taken)

    def deadline(self, media: Media, failure: Callable[[RowError], RowError]) -> AbstractContextManager[None]:
        """For the work that `map` runs. If the block takes too long, that item fails."""
        seconds, (pool, future) = self._timeout or READ_SECONDS[media.kind], self._current.work

        def give_up() -> None:
            cause = f"reading it took more than {seconds:g} s, the limit that {option_name('timeout')} sets."
            with suppress(InvalidStateError):
                future.set_result(failure(RowError("fetch", cause)))

        return cast(WorkerPool, pool).deadline(seconds, give_up)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
        until = time.monotonic() + 2
        for pool in self._pools:
            pool.join(until)

    def _run(self, pool: WorkerPool, future: Future[Value | RowError], work: Callable[[], Value]) -> None:
        self._current.work = pool, future
        with suppress(InvalidStateError):  # cancelled, or given up on
            try:
                value: Value | RowError | None = None if future.done() else work()
            except RowError as error:
                future.set_result(error)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(cast(Value, value))
