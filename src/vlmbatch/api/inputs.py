"""Whatever a caller gives as `inputs`, as one stream of items and the row of each."""

import os
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence, Sized
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from vlmbatch.api.items import Items, is_media
from vlmbatch.api.tables import Frame, frame_of, is_pandas
from vlmbatch.errors import UsageError
from vlmbatch.inputs.arrow_rows import holds_bytes, layout_of_types
from vlmbatch.inputs.columns import unique_names
from vlmbatch.inputs.dataset import Dataset, open_inputs
from vlmbatch.inputs.names import KINDS, extension, is_url
from vlmbatch.inputs.source import Notes
from vlmbatch.inputs.walk import is_pattern
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row, column_key

_ENDED = object()


class PerInput:
    """One value for each input, which becomes a cell of its row."""

    def __init__(self, keyword: str, values: Iterable[Any], column: str, rivals: Sequence[str] = ()) -> None:
        if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
            raise UsageError(
                f"{keyword} must have one value for each input, not be a {type(values).__name__}."
            )
        self.column, self._keyword, self._replaced = column, keyword, {column, *rivals}
        self.size = len(values) if isinstance(values, Sized) else None
        self._values = iter(values)

    def replaces(self, name: str) -> bool:
        return column_key(name) in self._replaced

    def check(self, inputs: int | None) -> None:
        if None not in (inputs, self.size) and inputs != self.size:
            raise UsageError(f"There are {inputs} inputs, but {self._keyword} has {self.size} values.")

    def give(self, row: Row, index: int) -> None:
        value = next(self._values, _ENDED)
        if value is _ENDED:
            raise UsageError(f"There are more inputs than the {index} values of {self._keyword}.")
        value = value.as_py() if isinstance(value, pa.Scalar) else value
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            value = list(value)
        elif isinstance(value, float) and value != value:  # a DataFrame's empty cell
            value = None
        row.cells = {name: cell for name, cell in row.cells.items() if not self.replaces(name)}
        row.cells[self.column] = value


class Inputs:
    def __init__(
        self, given: Any, options: InputOptions, per_input: PerInput | None = None, fingerprint: bool = False
    ) -> None:
        self.notes = Notes()
        self.carried: dict[str, pa.DataType | None] = {}
        self.names: list[str] | None = None  # of the columns, where they are known before the rows
        self.items: Iterable[Any] | AsyncIterable[Any] = given
        self.index = given.index if is_pandas(given, "DataFrame") or is_pandas(given, "Series") else None
        self.size = len(given) if isinstance(given, Sized) and getattr(given, "shape", None) != () else None
        self.dataset: Dataset | None = None
        self._options, self._per_input, self._stack = options, per_input, ExitStack()
        self._maker = Items(options, self.notes, fingerprint)
        self.place = _place_in(given)
        self._has_rows = True  # and not items to make rows of
        if self.place is not None:
            self.size = None
        elif is_media(given) or isinstance(given, Mapping):
            row = self._maker.row_of(given, 1)
            self.items, self.size, self.names = [row], 1, list(row.cells)
        else:
            self._has_rows = False
            self._take_many(given)
        if per_input:
            per_input.check(self.size)

    def open(self) -> None:
        """May block: a manifest is scanned for its columns."""
        if self.place is not None:
            self.items = self.dataset = self._stack.enter_context(open_inputs([self.place], self._options))
            self.notes += self.dataset.notes
            self.carried = {field.name: field.type for field in self.dataset.schema}
            self.names = list(self.carried)
        if per_input := self._per_input:
            per_input.check(self.count())
            self.carried = {name: kind for name, kind in self.carried.items() if not per_input.replaces(name)}
            self.names = None if self.names is None else [*self.names, per_input.column]

    def count(self) -> int | None:
        return self.size if self.dataset is None else self.dataset.count()

    def row_of(self, item: Any, index: int) -> Row:
        row = item if self._has_rows else self._maker.row_of(item, index + 1)
        if self._per_input:
            self._per_input.give(row, index)
        return row

    def end(self, count: int) -> None:
        if self._per_input:
            self._per_input.check(count)

    def close(self) -> None:
        self.items = ()
        self._stack.close()

    def _take_many(self, given: Any) -> None:
        if (frame := frame_of(given)) is not None:
            self._take_table(frame)
        elif isinstance(given, list | tuple):
            keys = {key: None for item in given if isinstance(item, Mapping) for key in item}
            self.names = unique_names(map(str, keys)) if given else None
        elif not isinstance(given, Iterable | AsyncIterable) and not hasattr(given, "__getitem__"):
            kind = type(given).__name__
            raise UsageError(f"inputs must be a path, an image, a dict, a table or an iterable, not {kind}.")

    def _take_table(self, frame: Frame) -> None:
        self.names, maker = list(frame.types), self._maker
        known = {name: pa.null() if kind is None else kind for name, kind in frame.types.items()}
        layout = layout_of_types(known, self._options)
        media = (*(column.name for column in layout.media), *layout.rivals)
        maker.uncarried = [name for name, kind in known.items() if holds_bytes(kind, name in media)]
        dropped = (layout.id, *maker.uncarried)
        self.carried = {name: kind for name, kind in frame.types.items() if name not in dropped}
        self.items, maker.layout = frame.checked(lambda first: maker.check(first, layout)), layout


def _place_in(given: Any) -> str | None:
    """The folder, glob or manifest that is named. The name of one image is an item, even if it is missing."""
    if not isinstance(given, str | os.PathLike) or is_url(name := os.fsdecode(given)):
        return None
    if (
        extension(name) in KINDS
        and not os.path.isdir(name)
        and (os.path.exists(name) or not is_pattern(name))
    ):
        return None
    return "./-" if name == "-" else name
