"""What every kind of input offers to the dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vlmbatch.rows import Row

if TYPE_CHECKING:
    import pyarrow as pa


class Source(ABC):
    streamed = False
    has_video = False
    passed_over = 0
    wide_integers: frozenset[str] = frozenset()  # columns with integers that a float might round

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def covers(self, real_path: str) -> bool:
        """Whether this file is read, or would be if it existed."""

    def columns(self) -> "dict[str, pa.DataType]":
        """The carried columns, which the cells of this source's rows fit."""
        return {}


class Notes(list[str]):
    """Lines for stderr. An input is read more than once, and says each thing only once."""

    def add(self, note: str) -> None:
        if note not in self:
            self.append(note)
