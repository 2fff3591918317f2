"""The results of one call."""

import warnings
from typing import TYPE_CHECKING

import pyarrow as pa

from vlmbatch.api.arrow import table_of
from vlmbatch.api.records import Delta, Result
from vlmbatch.api.run import Run
from vlmbatch.api.stream import Stream
from vlmbatch.errors import UsageError

if TYPE_CHECKING:
    import pandas


class Results(Stream[Result]):
    """One `Result` for each input, lazily and in order. Read them once: `for`, `async for` or `await`.

    Closing, dropping, interrupting or cancelling them cancels the rows that are left.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._kept: list[Result] | None = None

    def __repr__(self) -> str:
        state = "closed" if self._run.is_closed else "running" if self._run.is_open else "not yet read"
        return f"<Results of {self._run.call.task.name}, {state}>"

    def deltas(self) -> Stream[Delta]:
        """Read the text as it is written, in place of the results, which come with each row's last delta."""
        self._require_unread("Call deltas() before reading any result.")
        stream = Stream[Delta](self._run, self)
        self._run.gives_deltas, self._run.reader = True, id(stream)
        return stream

    def to_arrow(self) -> pa.Table:
        """Run all the rows, and give a table with the columns that the command line writes."""
        run = self._run
        if self._kept is None:
            self._require_unread("To make a table of results that you read, pass them to vlmbatch.to_arrow.")
            self._kept = []
            self._kept.extend(self)
        if not run.is_complete:
            count = len(self._kept)
            warnings.warn(
                f"The call was stopped, so the table has only its first {count} rows.", stacklevel=2
            )
        return table_of(self._kept, run.shape if run.is_open else None)

    def to_pandas(self) -> "pandas.DataFrame":
        """`to_arrow` as a DataFrame. If the inputs were a pandas DataFrame or Series, it has their index."""
        import pandas  # noqa: F401  (fail before the work, not after it)

        frame, index = self.to_arrow().to_pandas(), self._run.call.inputs.index
        if index is not None:
            index = index[[result.index for result in self._kept or ()]]
            frame.index = index.set_names([None if name in frame else name for name in index.names])
        return frame

    def _require_unread(self, advice: str) -> None:
        if self._run.is_open or self._run.is_closed or self._run.reader:
            raise UsageError(f"These results have been read or closed, and are not kept. {advice}")
