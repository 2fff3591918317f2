"""Reads a pipe on a thread of its own, so that a slow producer holds back no outcome."""

import queue
import threading
from collections.abc import Callable, Iterator

from vlmbatch.rows import Row

_READ_AHEAD = 8


def read_in_background(
    rows: Iterator[Row], wake: Callable[[], None], is_closed: Callable[[], bool]
) -> Iterator[Row | None]:
    """Gives None while the next row has not come, and calls `wake` when it has."""
    read: queue.Queue[Row | Exception] = queue.Queue(_READ_AHEAD)

    def work() -> None:
        try:
            while not is_closed():
                read.put(next(rows))
                wake()
        except Exception as error:
            read.put(error)
            wake()

    threading.Thread(target=work, name="read", daemon=True).start()
    while not isinstance(item := None if read.empty() else read.get(), StopIteration):
        if isinstance(item, Exception):
            raise item
        yield item
