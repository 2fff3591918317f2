"""The results of one call, to be read with `for`, `async for` or `await`."""

import asyncio
import sys
import threading
import warnings
from collections.abc import AsyncIterable, Callable, Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import pyarrow as pa

from vlmbatch.api.arrow import frame_of, table_of
from vlmbatch.api.call import Call
from vlmbatch.api.records import Delta, Result
from vlmbatch.errors import UsageError
from vlmbatch.run.loop import Run

if TYPE_CHECKING:
    import pandas

_T = TypeVar("_T")


class Stream(Generic[_T]):
    """A lazy iterator, for one pass. Closing, dropping, interrupting or cancelling it cancels its rows.

    The inputs are read on the reader's thread.
    """

    def __init__(self, call: Call, parent: object = None) -> None:
        self._call = call
        self._parent = parent  # another reader of the call, which would close it if it were dropped
        self._turn = threading.Lock()
        self._items: Iterator[Any] | None = None
        self._feeder: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        run = self._call.run
        if (output := run.job.output.output) and self._call.reader is None and not run.is_closed:
            warnings.warn(f"Nothing was written to {output}, as the results were never read.", stacklevel=2)
        if not is_finalizing():  # by then the model is closed, and our modules' names may be gone
            self.close()

    def close(self) -> None:
        """Cancel the rows that are left. It does not wait for them, and any thread may call it."""
        self._call.close()
        if self._items is not None:
            self._items = iter(())
        if feeder := self._feeder:
            with suppress(RuntimeError):  # its loop has ended
                feeder.get_loop().call_soon_threadsafe(feeder.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        self._claim(self._feeder, "async for")
        call, run = self._call, self._call.run
        try:
            with self._turn:
                if self._items is None and not run.is_closed:
                    self._items = self._open()
                while (item := self._pop()) is None and not run.is_drained:
                    call.receive(run.step(self._feed))
                if item is not None:
                    return item
                call.finish()
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        self._claim(self._items, "for")
        call, run = self._call, self._call.run
        if self._feeder and self._feeder.get_loop() is not asyncio.get_running_loop():
            raise UsageError("These results belong to the event loop that began to read them.")
        try:
            if self._feeder is None and not run.is_closed:
                self._changed = _watch(run)
                self._feeder = asyncio.create_task(_feed_async(call))
            while (item := self._pop()) is None and not run.is_drained:
                self._changed.clear()
                call.receive(outcome := run.take())
                if outcome is None and not call.ready and not run.is_drained:
                    await self._changed.wait()
            if item is not None:
                return item
            if run.job.output.output:
                await asyncio.to_thread(call.finish)
            else:
                call.finish()
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, list[_T]]:
        async def collect() -> list[_T]:
            return [item async for item in self]

        return collect().__await__()

    def _claim(self, other_reader: object, way: str) -> None:
        self._call.reader = self._call.reader or id(self)
        if other_reader is not None or self._call.reader != id(self):
            way = "deltas()" if other_reader is None else way
            raise UsageError(f"These results are read with {way}, and cannot be read in a second way.")

    def _open(self) -> Iterator[Any]:
        self._call.open(may_block=True)
        items: Any = self._call.inputs.items
        if isinstance(items, AsyncIterable) and not hasattr(items, "__iter__"):
            raise UsageError("The inputs are an async iterable, so read the results with async for.")
        return iter(items)

    def _pop(self) -> _T | None:
        with suppress(IndexError):
            return None if self._call.run.is_closed else cast(_T, self._call.ready.popleft())
        return None

    def _feed(self) -> bool:
        try:
            row = self._call.row_of(next(self._items or iter(())))
        except Exception as error:
            self._call.end_input(None if isinstance(error, StopIteration) else error)
        else:
            self._call.add(row)
        return True


def _watch(run: Run) -> asyncio.Event:
    """An event of the running loop that is set whenever the run may have something new."""
    changed, loop = asyncio.Event(), asyncio.get_running_loop()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(changed.set)

    run.listeners.append(wake)
    return changed


async def _feed_async(call: Call) -> None:
    """Runs as a task of its own, so that inputs which are slow to come hold back no result."""
    run, changed = call.run, _watch(call.run)

    async def add(item: Any) -> None:
        row = call.row_of(item)
        if run.flight is None:  # this row may load the model
            await asyncio.to_thread(call.add, row)
        else:
            call.add(row)
            await asyncio.sleep(0)
        while not run.wants_row:
            await changed.wait()
            changed.clear()

    try:
        await asyncio.to_thread(call.open, may_block=False)
        items: Any = call.inputs.items
        if isinstance(items, AsyncIterable):
            async for item in items:
                await add(item)
        else:
            for item in items:
                await add(item)
        call.end_input()
    except asyncio.CancelledError:
        call.close()
        raise
    except Exception as error:
        call.end_input(error)


class Results(Stream[Result]):
    """One `Result` for each input, lazily and in order. Read them once: `for`, `async for` or `await`.

    Closing, dropping, interrupting or cancelling them cancels the rows that are left.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._kept: list[Result] | None = None

    def __repr__(self) -> str:
        run = self._call.run
        state = "closed" if run.is_closed else "running" if self._call.columns else "not yet read"
        return f"<Results of {run.job.name}, {state}>"

    def deltas(self) -> Stream[Delta]:
        """Read the text as it is written, in place of the results, which come with each row's last delta."""
        self._require_unread("Call deltas() before reading any result.")
        stream = Stream[Delta](self._call, self)
        self._call.gives_deltas, self._call.reader = True, id(stream)
        return stream

    def to_arrow(self) -> pa.Table:
        """Run all the rows, and give a table with the columns that the command line writes."""
        if self._kept is None:
            self._require_unread("To make a table of results that you read, pass them to vlmbatch.to_arrow.")
            self._kept = []
            self._kept.extend(self)
        if not self._call.is_complete:
            count = len(self._kept)
            warnings.warn(
                f"The call was stopped, so the table has only its first {count} rows.", stacklevel=2
            )
        return table_of(self._kept, self._call.columns)

    def to_pandas(self) -> "pandas.DataFrame":
        """`to_arrow` as a DataFrame. If the inputs were a pandas DataFrame or Series, it has their index."""
        import pandas  # noqa: F401  (fail before the work, not after it)

        frame, index = frame_of(self.to_arrow()), self._call.inputs.index
        if index is not None:
            index = index[[result.index for result in self._kept or ()]]
            frame.index = index.set_names([None if name in frame else name for name in index.names])
        return frame

    def _require_unread(self, advice: str) -> None:
        if self._call.run.is_closed or self._call.reader:
            raise UsageError(f"These results have been read or closed, and are not kept. {advice}")
