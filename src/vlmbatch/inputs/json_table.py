"""Manifests whose cells are JSON values, with types found by looking at the rows."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs import limits
from vlmbatch.inputs.columns import Layout, is_known
from vlmbatch.inputs.locate import is_inline, name_in
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.source import Notes
from vlmbatch.inputs.table import Entry, Table, drop_uncarried
from vlmbatch.inputs.values import Escaped, Shape, as_text, fits, json_text, valid_cells, without_surrogates
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, Row

_MOST_ERRORS_FIRST = 100  # lines of a pipe to wait through for a row that shows the columns


class Columns:
    """The types of JSON rows: `add` them all, `settle`, then `fit` each."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self.types: dict[str, pa.DataType] = {}
        self.overflowed = False
        self._mixed: list[str] = []

    def add(self, cells: Record) -> None:
        shapes = self.shapes
        for name, value in cells.items():
            if name not in shapes:
                if len(shapes) >= limits.JSON_COLUMNS:
                    self.overflowed = True
                    continue
                shapes[name] = Shape()
            shapes[name].add(value)

    def settle(self, nothing: pa.DataType) -> None:
        found = {name: shape.arrow_type(nothing) for name, shape in self.shapes.items()}
        self._mixed = [name for name, kind in found.items() if kind is None]
        self.types = {name: pa.string() if kind is None else kind for name, kind in found.items()}

    def wide_integers(self) -> frozenset[str]:
        return frozenset(name for name, shape in self.shapes.items() if not shape.exact_in_float)

    def fit(self, cells: Record) -> None:
        for name in self._mixed:
            if name in cells:
                cells[name] = as_text(cells[name])

    def misfits(self, cells: Record) -> list[str]:
        return [
            name
            for name, value in cells.items()
            if name not in self.types or not fits(value, self.types[name])
        ]


class JsonTable(Table):
    """A file is scanned whole for its types. A pipe's come from its first row."""

    def __init__(
        self, manifest: Manifest, options: InputOptions, notes: Notes, read: Callable[[], Iterable[Entry]]
    ) -> None:
        super().__init__(manifest, options, notes)
        self._read = read
        self._columns = Columns()
        if self.streamed:
            self._start_stream()
        else:
            self._scan()

    def columns(self) -> dict[str, pa.DataType]:
        return self._columns.types

    def entries(self) -> Iterator[Entry]:
        return iter(self._read())

    def carry(self, row: Row, layout: Layout) -> None:
        drop_uncarried(row.cells, layout)
        cells = row.cells = valid_cells(row.cells)
        self._columns.fit(cells)
        if self.streamed:
            if misfits := self._columns.misfits(cells):
                row.extra = json_text({name: cells.pop(name) for name in misfits})
        elif self._columns.overflowed and not cells.keys() <= self._columns.types.keys():
            row.cells = {name: value for name, value in cells.items() if name in self._columns.types}
            self.fail(
                row, RowError("too_large", f"the manifest is past the limit of {limits.JSON_COLUMNS} columns")
            )

    def _learn(self, record: Record) -> Layout:
        layout = self.layout_of(tuple(record))
        self.look_for_video(record, layout)
        drop_uncarried(record, layout)
        self._columns.add(valid_cells(record))
        return layout

    def _scan(self) -> None:
        sample: Record = {}
        seen: Layout | None = None
        with_media: Layout | None = None
        for _, record in self.entries():
            self.total += 1
            if isinstance(record, RowError):
                continue
            if not record.keys() <= sample.keys() and len(sample) < limits.JSON_COLUMNS:
                sample |= {name: value for name, value in record.items() if name not in sample}
            seen = self._learn(record)
            with_media = with_media or (seen if seen.media else None)
        self._columns.settle(pa.null())
        self.wide_integers = self._columns.wide_integers()
        if seen is not None:
            layout = Layout(list(sample), self.options)
            if self.total == 1:
                self._refuse_wrapper(sample, layout)
            layout.rivals = with_media.rivals if with_media else []  # rows may each use another name
            self.check(without_surrogates(sample), layout)

    def _refuse_wrapper(self, record: Record, layout: Layout) -> None:
        """One object with the rows somewhere inside it, as web APIs and COCO's annotations have."""
        firsts = {name: cell[0] if isinstance(cell, list) and cell else cell for name, cell in record.items()}
        if any(name_in(firsts[column.name]) or is_inline(firsts[column.name]) for column in layout.media):
            return
        for name, first in firsts.items():
            is_list = isinstance(record[name], list) and isinstance(first, dict)
            if is_list and not layout.text and any(is_known(key, self.options) for key in first):
                query = shlex.quote(f".[{json.dumps(name)}][]")
                raise VlmbatchError(
                    f"{self.manifest.name} is one object, with its rows under {name!r}; "
                    f"take them out with: jq -c {query}"
                )

    def _start_stream(self) -> None:
        entries, first = self.entries(), []
        for place, record in entries:
            first.append((place, record))
            if not isinstance(record, RowError):
                self._learn(Escaped(record))
                break
            if len(first) == _MOST_ERRORS_FIRST:
                break
        self.streamed = self.has_video = bool(first)
        self._columns.settle(pa.string())
        self.wide_integers = frozenset(self._columns.types)
        self._read = lambda: chain(first, entries)
