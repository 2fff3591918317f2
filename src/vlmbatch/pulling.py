"""Feeds rows to a pipeline, and gives their outcomes in input order from a window of bounded size."""

import queue
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from vlmbatch.pipeline import Pipeline
from vlmbatch.rows import Outcome, Row


def pulled_here(pipeline: Pipeline, rows: Iterable[Row], window: int) -> Generator[Outcome]:
    """Reads `rows` on the caller's thread, which is what an arbitrary iterable may need."""
    flights: deque[Future[Outcome]] = deque()
    loading: deque[Future[Any]] = deque()
    source = iter(rows)
    while True:
        try:
            row = next(source)
        except StopIteration:
            break
        except Exception:
            while flights:  # rows that were read before the input broke are not lost
                yield flights.popleft().result()
            raise
        loading.append(Future())
        flights.append(pipeline.submit(row, on_loaded=partial(loading[-1].set_result, None)))
        while flights:
            loading = deque(one for one in loading if not one.done())
            if flights[0].done() or len(flights) >= window:
                yield flights.popleft().result()
            elif len(loading) >= pipeline.ahead:
                wait([flights[0], *loading], return_when=FIRST_COMPLETED)
            else:
                break
    while flights:
        yield flights.popleft().result()


def pulled_apart(pipeline: Pipeline, rows: Iterable[Row], window: int) -> Generator[Outcome]:
    """Reads `rows` on a thread of its own, so that a slow producer holds back no finished row."""
    flights: queue.SimpleQueue[Future[Outcome] | BaseException | None] = queue.SimpleQueue()
    room, unloaded, stopped = (
        threading.Semaphore(window),
        threading.Semaphore(pipeline.ahead),
        threading.Event(),
    )

    def feed() -> None:
        try:
            for row in rows:
                room.acquire()
                unloaded.acquire()
                if stopped.is_set():
                    return
                flights.put(pipeline.submit(row, on_loaded=unloaded.release))
            flights.put(None)
        except BaseException as error:
            flights.put(error)

    threading.Thread(target=feed, name="feed", daemon=True).start()
    try:
        while (flight := flights.get()) is not None:
            if isinstance(flight, BaseException):
                raise flight
            yield flight.result()
            room.release()
    finally:
        stopped.set()
        room.release()
        unloaded.release()
