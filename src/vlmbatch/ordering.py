"""Work that finishes in any order, given back in input order from a window of bounded size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Generic, TypeVar, cast

Item = TypeVar("Item")
Value = TypeVar("Value")


class Window(Generic[Item, Value]):
    """Items in input order, each with the future of its value, or with None if it needs no work.

    One thread may add while another takes, and any may close it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._items: deque[tuple[Item, Future[Value] | None, Value | None]] = deque()
        self._added = self._taken = 0  # of the items that need work

    def __len__(self) -> int:
        return len(self._items)

    @property
    def is_full(self) -> bool:
        return self._added - self._taken >= self.size

    def add(self, item: Item, future: Future[Value] | None) -> None:
        self._added += future is not None
        self._items.append((item, future, None))

    def add_finished(self, item: Item, value: Value) -> None:
        self._items.append((item, None, value))

    def take(self, wait: bool = False) -> tuple[Item, Value | None] | None:
        """The oldest item and its value, or None if there is no item or its value is not ready."""
        try:
            item, future, value = self._items[0]
        except IndexError:
            return None
        if future is not None and not (wait or future.done()):
            return None
        value = value if future is None else future.result()
        with suppress(IndexError):  # closed meanwhile
            self._items.popleft()
        self._taken += future is not None
        return item, value

    def close(self) -> None:
        """Cancels the work that is left."""
        with suppress(IndexError):
            while True:
                if (future := self._items.pop()[1]) is not None:
                    future.cancel()


def ordered_map(function: Callable[[Item], Value], items: Iterable[Item], workers: int) -> Iterator[Value]:
    """Like `map`, on several threads. It reads `items` on the caller's thread, and only a little ahead."""
    with ThreadPoolExecutor(workers) as pool, closing(Window[Item, Value](2 * workers)) as window:
        for item in items:
            window.add(item, pool.submit(function, item))
            while taken := window.take(wait=window.is_full):
                yield cast(Value, taken[1])
        while taken := window.take(wait=True):
            yield cast(Value, taken[1])
