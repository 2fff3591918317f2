"""Which row of a workbook each result belongs to, also after the sheet was sorted or edited.

Rows are known by their cells and never by their place, so the workbook needs no column of ours to be
filled in by `export`, or read back by `correct`.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from vlmbatch.inputs.columns import ColumnRoles, unique_names
from vlmbatch.inputs.names import absolute, is_url, local_path
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.inputs.values import as_text
from vlmbatch.inputs.workbook import TOP_ROWS, Cell, Sheet, SheetRow, Workbook
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, column_key, find_column

_PROMPT_COLUMNS = ("prompt", "question", "questions", "query", "queries", "text")
_EMPTY = Cell("")


class SheetPart(NamedTuple):
    """One row of results: an input, or one of its pages or segments."""

    page: int | None
    start: float | None

    @property
    def mark(self) -> str:
        """Begins its line in a cell that holds several parts."""
        if self.start is not None:
            return f"[{self.start // 60:.0f}:{f'{self.start % 60:06.3f}'.rstrip('0').rstrip('.')}]"
        return "" if self.page is None else f"[page {self.page}]"


@dataclass(slots=True, eq=False)
class Input:
    """A row of the manifest, as the results have it."""

    id: str
    source: str | None
    cells: tuple[str, ...]
    parts: list[SheetPart]


@dataclass
class Pairing:
    sheet: Sheet
    header_row: int
    header: dict[int, str]  # the names as written, by column
    places: dict[str, int]  # the column of each of the manifest's columns that the sheet has
    id_column: int | None
    rows: list[SheetRow]  # under the header
    inputs: dict[int, Input] = field(default_factory=dict)  # by row number
    edited: set[int] = field(default_factory=set)  # the rows among them whose other cells differ


class _Candidate(NamedTuple):
    """A row of the sheet, or an input of the results."""

    id: str
    cells: tuple[str, ...]
    owner: int | Input


class SheetMatcher:
    """Pairs a row with an input that has the same id, media and prompt cells, and one row at most."""

    def __init__(self, rows: Iterable[Record], own: Sequence[str], settings: Record | None) -> None:
        """`own` names the columns of `rows` that came from the manifest."""
        self.own = list(own)
        self.inputs: list[Input] = []
        for row in rows:
            id, source, cells, part = self.identity(row)
            last = self.inputs[-1] if self.inputs else None
            if last and (part.start or (part.page or 1) > 1) and (last.id, last.source) == (id, source):
                last.parts.append(part)
            else:
                self.inputs.append(Input(id, source, cells, [part]))
        self.media = self._media_columns()
        self.keys = self.own if settings is None else self._used_columns(settings)

    def identity(self, row: Record) -> tuple[str, str | None, tuple[str, ...], SheetPart]:
        cells = tuple(_plain(as_text(row.get(name)) or "") for name in self.own)
        page = None if "page" in self.own else row.get("page")
        return str(row["id"]), row.get("source"), cells, SheetPart(page, row.get("start"))

    def pair(self, book: Workbook) -> Pairing | None:
        """Takes the first sheet that has most of the rows, as a later one may be a backup of it."""
        found: list[Pairing] = []
        for sheet in sorted(book.sheets, key=lambda sheet: not sheet.is_visible):
            if pairing := self._layout(book, sheet):
                self._pair_rows(pairing, os.path.dirname(book.archive.filename or ""))
                found.append(pairing)
                if 2 * len(pairing.inputs) > len(self.inputs):
                    break
        best = max(found, key=lambda pairing: len(pairing.inputs), default=None)
        return best if best and best.inputs else None

    def _media_columns(self) -> list[str]:
        """An output does not record --image-column, so that column is known by the names in it."""
        found = {column.name for column in ColumnRoles(self.own, InputOptions()).media}
        for one in self.inputs:
            if name := _plain(one.source or "").rstrip("/").rpartition("/")[2]:
                found.update(column for column, cell in zip(self.own, one.cells, strict=True) if name in cell)
        return [name for name in self.own if name in found]

    def _used_columns(self, settings: Record) -> list[str]:
        """Names the columns that a result may depend on."""
        groups = [settings, *settings.get("steps", {}).values()]
        named = re.findall(r"\{([^{}]+)\}", json.dumps(settings, ensure_ascii=False))
        named += [group.get("text_column") or "" for group in groups]
        keys = set(map(column_key, [*named, *_PROMPT_COLUMNS]))
        return [
            name
            for name in self.own
            if name in self.media or not keys.isdisjoint(map(column_key, _earlier_names(name)))
        ]

    def _layout(self, book: Workbook, sheet: Sheet) -> Pairing | None:
        """Finds the header: the row with most of the manifest's names."""

        def rank(row: SheetRow) -> tuple[int, bool]:
            names = [cell.text.strip() for cell in row[1].values() if cell.text.strip()]
            return len(self._places(names)), len(names) > 1

        first = max(islice(book.plain_rows(sheet), TOP_ROWS), key=rank, default=None)
        if first is None or not self.keys or not rank(first)[0]:
            return None
        top = first[0]
        rows = [row for row in book.rows(sheet) if row[0] >= top]
        header = {column: cell.text.strip() for column, cell in rows[0][1].items() if cell.text.strip()}
        width = 1 + max(max(cells) for _, cells in rows)
        places = self._places(unique_names(header.get(column, "") for column in range(width)))
        if not places.keys() >= set(self.keys):
            return None
        others = {column: name for column, name in header.items() if column not in places.values()}
        return Pairing(sheet, top, header, places, self._id_column(others, rows[1:]), rows[1:])

    def _places(self, names: list[str]) -> dict[str, int]:
        free = {name: column for column, name in reversed(list(enumerate(names)))}
        places = {name: free.pop(name) for name in self.own if name in free}
        for name in (one for one in self.own if one not in places):
            found = (find_column(free, earlier) for earlier in _earlier_names(name))
            if header := next(filter(None, found), None):
                places[name] = free.pop(header)
        return places

    def _id_column(self, others: dict[int, str], rows: list[SheetRow]) -> int | None:
        """The id's column is not carried, and --id-column is not recorded, so it is known by its values."""
        if named := find_column(list(others.values()), "id"):
            return next(column for column, name in others.items() if name == named)
        ids = {_plain(one.id) for one in self.inputs if _plain(one.id) not in one.cells}
        hits = {at: len(ids & {_plain(cells.get(at, _EMPTY).text) for _, cells in rows}) for at in others}
        best = max(hits, key=hits.__getitem__, default=None)
        return best if best is not None and 2 * hits[best] > min(len(ids), len(rows)) else None

    def _pair_rows(self, pairing: Pairing, folder: str) -> None:
        shared = [at for at, name in enumerate(self.own) if name in pairing.places]
        has_ids = pairing.id_column is not None
        inputs = [
            _Candidate(_plain(one.id) if has_ids else "", tuple(one.cells[at] for at in shared), one)
            for one in self.inputs
        ]
        known = [{one.cells[at] for one in inputs} for at in range(len(shared))]
        files = [
            {one.source: one.cells[at] for one in self.inputs if one.source and self.own[at] in self.media}
            for at in shared
        ]
        columns = list(zip((pairing.places[self.own[at]] for at in shared), known, files, strict=True))
        rows = [
            _Candidate(
                "" if pairing.id_column is None else _plain(cells.get(pairing.id_column, _EMPTY).text),
                tuple(_as_read(cells.get(at, _EMPTY), seen, paths, folder) for at, seen, paths in columns),
                number,
            )
            for number, cells in pairing.rows
        ]
        keys = [at for at, one in enumerate(shared) if self.own[one] in self.keys]
        # Among rows that share a picture, the most telling cell that is left decides: an article number, say.
        others = sorted(set(range(len(shared))) - set(keys), key=lambda at: -len(known[at]))
        rounds = [[*keys, *others], *([*keys, at] for at in others), *([keys] if others else [])]
        for by_id in (True, False) if has_ids else (False,):
            rows = rows if by_id else [row for row in rows if not row.id]
            for compared in rounds:
                is_exact = compared is rounds[0]
                pairs = dict(_pairs(rows, inputs, compared, by_id, is_exact))
                pairing.inputs |= pairs
                pairing.edited.update(() if is_exact else pairs)
                taken = set(pairs.values())
                rows = [row for row in rows if row.owner not in pairs]
                inputs = [one for one in inputs if one.owner not in taken]


def _pairs(
    rows: list[_Candidate], inputs: list[_Candidate], columns: list[int], by_id: bool, is_exact: bool
) -> Iterator[tuple[int, Input]]:
    groups: dict[Hashable, tuple[list, list]] = defaultdict(lambda: ([], []))
    for side, candidates in enumerate((rows, inputs) if rows and inputs else ()):
        for one in candidates:
            groups[by_id and one.id, *(one.cells[at] for at in columns)][side].append(one)
    for alike, results in groups.values():
        # Equal cells may name different files, in the workbooks of two folders.
        are_twins = len({(one.cells, one.owner.source) for one in results}) == 1
        if are_twins and (is_exact or len(alike) == len(results)):
            yield from ((row.owner, one.owner) for row, one in zip(alike, results, strict=False))


def _earlier_names(name: str) -> Iterator[str]:
    """A manifest's column that has one of our names was given the prefix `input_`."""
    yield name
    while name.startswith("input_"):
        yield (name := name.removeprefix("input_"))


def _plain(text: str) -> str:
    return without_secrets(text.strip()).replace("\r\n", "\n")


def _as_read(cell: Cell, seen: set[str], written_as: dict[str, str], folder: str) -> str:
    """Returns what a run would have carried of a cell: its text, or the address of its link."""
    text = "" if cell.problem and cell.text.startswith("=") else _plain(cell.text)
    if not cell.link:
        return text
    if (link := _plain(cell.link)) not in seen:
        # A spreadsheet program rewrites a link to a file when it saves the workbook in another folder.
        link = written_as.get(absolute(os.path.join(folder, local_path(link) or link.replace("\\", "/"))), "")
    is_usable = text in seen and (is_url(text) or os.path.isfile(os.path.join(folder, text)))
    return link if link and not is_usable else text
