"""Reads a run with `for`, `async for` or `await`. The inputs are read on the reader's thread."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterable, Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar, cast

from vlmbatch.api.run import Run
from vlmbatch.errors import UsageError

_T = TypeVar("_T")


class Stream(Generic[_T]):
    """A lazy iterator, for one pass. Closing, dropping, interrupting or cancelling it cancels its rows."""

    def __init__(self, run: Run, parent: object = None) -> None:
        self._run: Run = run
        self._parent = parent  # another reader of the run, which would close it if it were dropped
        self._turn = threading.Lock()
        self._items: Iterator[Any] | None = None
        self._feeder: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the model is closed, and our modules' names may be gone
            self.close()

    def close(self) -> None:
        """Cancel the rows that are left. It does not wait, and any thread may call it."""
        self._run.close()
        if self._items is not None:
            self._items = iter(())
        if feeder := self._feeder:
            with suppress(RuntimeError):  # its loop has ended
                feeder.get_loop().call_soon_threadsafe(feeder.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        self._claim(self._feeder, "async for")
        try:
            with self._turn:
                item = self._next()
        except BaseException:
            self.close()
            raise
        if item is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        run = self._run
        self._claim(self._items, "for")
        if self._feeder and self._feeder.get_loop() is not asyncio.get_running_loop():
            raise UsageError("These results belong to the event loop that began to read them.")
        try:
            if self._feeder is None and not run.is_closed:
                self._feeder = asyncio.create_task(_feed(run))
            while not run.is_closed:
                changed = run.next_change()
                if (item := run.take()) is not None:
                    return cast(_T, item)
                await asyncio.wrap_future(changed)
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, list[_T]]:
        async def collect() -> list[_T]:
            return [item async for item in self]

        return collect().__await__()

    def _claim(self, rival: object, way: str) -> None:
        self._run.reader = self._run.reader or id(self)
        if rival is not None or self._run.reader != id(self):
            way = "deltas()" if rival is None else way
            raise UsageError(f"These results are read with {way}, and cannot be read in a second way.")

    def _next(self) -> _T | None:
        run = self._run
        if self._items is None and not run.is_closed:
            run.open(may_block=True)
            items: Any = run.call.inputs.items
            if isinstance(items, AsyncIterable) and not hasattr(items, "__iter__"):
                raise UsageError("The inputs are an async iterable, so read the results with async for.")
            self._items = iter(items)
        while self._items is not None and not run.is_closed:
            changed = run.next_change()
            if (item := run.take()) is not None:
                return cast(_T, item)
            if not run.wants_item:
                changed.result()
                continue
            try:
                run.add(next(self._items))
            except StopIteration:
                run.end_input()
            except Exception as error:
                run.end_input(error)
        self._items = iter(())
        return None


async def _feed(run: Run) -> None:
    """A task of its own, so that inputs which are slow to come hold back no result."""
    try:
        await asyncio.to_thread(run.open, may_block=False)
        items: Any = run.call.inputs.items
        if isinstance(items, AsyncIterable):
            async for item in items:
                await _add(run, item)
        else:
            for item in items:
                await _add(run, item)
        run.end_input()
    except asyncio.CancelledError:
        run.close()
        raise
    except Exception as error:
        run.end_input(error)


async def _add(run: Run, item: Any) -> None:
    run.add(item)
    await asyncio.sleep(0)
    while True:
        changed = run.next_change()
        if run.wants_item:
            return
        await asyncio.wrap_future(changed)
