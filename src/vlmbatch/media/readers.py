"""Keep what was parsed of a file between the loads of its pages or segments, so that each costs the same."""

import io
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from vlmbatch.media.limits import MemoryBudget
from vlmbatch.media.views import View

FINISHED = math.inf
_MAX_IDLE = 64
_MAX_IDLE_BYTES = 2**29


class Reader(Protocol):
    """Reads a file's parts, for one thread at a time."""

    cost: int  # bytes that it holds between loads
    position: float  # the earliest second of video that it can still read, or FINISHED

    def close(self) -> None: ...


R = TypeVar("R", bound=Reader)


class _KeptReader(NamedTuple):
    location: str | None
    key: Hashable
    view: Any
    reader: Any


class Readers:
    """The readers that wait for another part. They hold no open file, as each load lends them its own."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._memory = min(_MAX_IDLE_BYTES, (budget.total or math.inf) / 4)
        self._lock = threading.Lock()
        self._idle: list[_KeptReader] = []  # the most recently used is last

    @contextmanager
    def borrow(
        self,
        location: str | None,
        file: IO[bytes],
        open_reader: Callable[[IO[bytes], MemoryBudget], R | None],
        start: float = 0.0,
        keep: bool = True,
    ) -> Iterator[R | None]:
        """Yield the reader of this very content that is nearest before `start`, or else a new one.

        A video is read forward only, so each model or round that passes over it ends up with its own.
        """
        key = (location, open_reader, _identity(file)) if keep else object()
        with self._lock:
            usable = [one for one in self._idle if one.key == key and one.reader.position <= start]
            if entry := max(usable, key=lambda one: one.reader.position, default=None):
                self._idle.remove(entry)
        if entry is None:
            view: Any = View(file)
            entry = _KeptReader(location, key, view, open_reader(view, self._budget))
        entry.view.file = file
        try:
            yield entry.reader
        finally:
            entry.view.file = None
            if entry.reader:
                is_finished = not keep or entry.reader.position == FINISHED
                with self._lock:
                    self._idle.append(entry)
                self._close(lambda one: is_finished and one.key == key)

    def drop(self, location: str | None) -> None:
        self._close(lambda entry: entry.location == location)

    def close(self) -> None:
        self._close(lambda entry: True)

    def _close(self, is_unwanted: Callable[[_KeptReader], bool]) -> None:
        """Close those readers, and the oldest of the others while they are too many or too large."""
        with self._lock:
            closing = [one for one in self._idle if is_unwanted(one)]
            kept = self._idle = [one for one in self._idle if not is_unwanted(one)]
            while len(kept) > _MAX_IDLE or sum(one.reader.cost for one in kept[:-1]) > self._memory:
                closing.append(kept.pop(0))
        for entry in closing:
            entry.reader.close()


def _identity(file: Any) -> Hashable:
    return hash(file.getvalue()) if isinstance(file, io.BytesIO) else file.identity
