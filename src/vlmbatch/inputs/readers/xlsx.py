"""Excel workbooks. A sheet becomes the lines of a CSV file, so that its header is found by the same rules."""

import csv
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import ColumnRoles
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import is_url, looks_like_media
from vlmbatch.inputs.readers.csv import CsvSource
from vlmbatch.inputs.table import ManifestRow, PlacedRecord, locate
from vlmbatch.inputs.text import Line
from vlmbatch.inputs.workbook import TOP_ROWS, Cell, Sheet, SheetRow, Workbook, cell_name, open_workbook
from vlmbatch.rows import Record, Row, find_column

_EMPTY = Cell("")


class SheetManifest(Manifest):
    """The first visible sheet that has a known column name near its top, or else the first with any cell.

    With `names_media`, a cell under a known name stands for where its link leads. Without it, the sheet is a
    plain table, and a cell with no value under a known name is refused.
    """

    place = "row"
    is_table = True

    def __init__(
        self,
        file: Manifest,
        path: str,
        is_name: Callable[[str], bool],
        stack: ExitStack,
        names_media: bool = False,
    ) -> None:
        super().__init__(file.name, file.scope, file.root, file.options, file.notes, file.path)
        self._is_name, self._names_media, self._width = is_name, names_media, 0
        # The workbook is slow to parse, and may be saved again during the run, so its cells are copied once.
        # The copy is closed between reads, as a run may have more workbooks than it may have open files.
        try:
            with (
                open_workbook(path, self.name) as book,
                tempfile.NamedTemporaryFile("w", prefix="vlmbatch-", delete=False) as copy,
            ):
                self._copy = copy.name
                stack.callback(Path(copy.name).unlink, missing_ok=True)
                for number, cells in book.rows(sheet) if (sheet := self._chosen_sheet(book)) else ():
                    filled = [(column, *cell) for column, cell in cells.items() if cell.text]
                    self._width = max(self._width, max(filled)[0] + 1)
                    copy.write(json.dumps([number, filled]) + "\n")
        except OSError as error:
            cause = f"{error.strerror} in {tempfile.gettempdir()}"
            raise VlmbatchError(f"Cannot keep a temporary copy of {self.name}: {cause}.") from error

    def rows(self) -> Iterator[SheetRow]:
        with open(self._copy) as copy:
            for number, cells in map(json.loads, copy):
                yield number, {column: Cell._make(cell) for column, *cell in cells}

    def lines(self, *, as_names: bool = False, nul: bool = False) -> Iterator[Line]:
        if not as_names:
            yield 0, "sep=,"
        named: set[int] = set()
        for count, (number, cells) in enumerate(self.rows()):
            texts = [""] * self._width
            for column, cell in cells.items():
                if column in named and cell.problem and not self._names_media:
                    raise VlmbatchError(f"{self.name}: cell {cell_name(column, number)} {cell.problem}.")
                is_media = self._names_media and (column in named or as_names)
                texts[column] = self.address(cell) if is_media else cell.text
                if count < TOP_ROWS and self._is_name(cell.text):
                    named.add(column)
            csv.writer(line := io.StringIO()).writerow(texts)
            yield number, line.getvalue()

    def address(self, cell: Cell) -> str:
        """A link may lead to a product's page, or be left from before an edit, so a usable text wins."""
        if not cell.link or is_url(cell.text.strip()):
            return cell.text
        media, stamp = locate(cell.text, "image", self.root.rstrip("/") + "/")
        return cell.text if stamp and os.path.isfile(media.location or "") else cell.link

    def _chosen_sheet(self, book: Workbook) -> Sheet | None:
        ranks = {}
        for sheet in (one for one in book.sheets if one.is_visible):
            if top := list(islice(book.plain_rows(sheet), TOP_ROWS)):
                texts = (cell.text for _, cells in top for cell in cells.values())
                ranks[sheet] = any(map(self._is_name, islice(texts, 1000))), len(top) > 1
        if not ranks:
            if hidden := next((one for one in book.sheets if any(book.plain_rows(one))), None):
                raise VlmbatchError(
                    f"{self.name} has cells only in the hidden sheet {hidden.title!r}; unhide it."
                )
            return None
        chosen = max(ranks, key=ranks.__getitem__)
        if others := ", ".join(repr(sheet.title) for sheet in ranks if sheet is not chosen):
            self.note(f"{self.name}: reading the sheet {chosen.title!r}, and not {others}.")
        return chosen


class _SheetRecord(dict[str, Any]):
    problems: dict[str, str]  # by column: why its cell has no value


@dataclass(slots=True)
class _IncompleteRow(ManifestRow):
    """A row with cells that have no value, which is an error only if the run uses one."""

    problems: dict[str, str] = field(default_factory=dict)
    is_strict: bool = False

    def cell(self, name: str) -> Any:
        if (problem := self.problems.get(find_column(self.cells, name) or "")) and self.is_strict:
            raise RowError("manifest", f"{self.origin}: {problem}.")
        return None if problem else ManifestRow.cell(self, name)

    def check_cells(self, used_cells: Callable[[Row], Record]) -> None:
        used_cells(replace(self, is_strict=True))


class SheetSource(CsvSource):
    manifest: SheetManifest

    def records(self) -> Iterator[PlacedRecord]:
        assert self.roles is not None
        names, written = list(self.names), list(self.names.values())
        media = [names.index(column.name) for column in self.roles.media]
        for number, filled in self.manifest.rows():
            cells = [filled.get(column, _EMPTY) for column in range(len(names))]
            texts = [cell.text.strip() for cell in cells]
            # A header may be two rows high, or come again where tables were joined.
            is_header = (texts == written and len(names) > 1) or any(
                cells[at].is_merged and texts[at] == written[at] for at in media
            )
            if number <= self.header.number or is_header or not any(texts):
                continue
            record = _SheetRecord(zip(names, (cell.text for cell in cells), strict=True))
            record.problems = {}
            for column, cell in filled.items():
                if column in media and cell.link != "":
                    cell = self._followed(cell)
                    record[names[column]] = cell.text
                if cell.problem:
                    record.problems[names[column]] = f"cell {cell_name(column, number)} {cell.problem}"
                    record[names[column]] = "" if cell.text.startswith("=") else cell.text
            yield f"row {number}", record

    def row(self, place: str, record: Record, roles: ColumnRoles, number: int) -> Row:
        assert isinstance(record, _SheetRecord)
        row, problems = super().row(place, dict(record), roles, number), record.problems
        needed = [roles.id, *(column.name for column in roles.media), *(() if row.media else roles.text)]
        if problem := next((problems[name] for name in needed if name in problems), None):
            if roles.id is None or roles.id in problems:
                row.id = place
            row.media = ()
            self.fail(row, RowError("manifest", problem))
        elif problems:
            return _IncompleteRow(
                **{one.name: getattr(row, one.name) for one in fields(row)}, problems=problems
            )
        return row

    def _followed(self, cell: Cell) -> Cell:
        if cell.link:
            return Cell(cell.link if cell.problem else self.manifest.address(cell))
        if looks_like_media(cell.text) and not cell.problem:
            return cell
        return cell._replace(problem="has a link whose formula cannot be followed; give the address a column")
