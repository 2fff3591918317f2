"""Reads the result columns of a workbook that `export` gave back, as lines for `correct`."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vlmbatch.correct.cells import PREFIX
from vlmbatch.correct.pairing import Input, Pairing, SheetMatcher, SheetPart
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.workbook import Cell, cell_name, open_workbook
from vlmbatch.rows import Record, find_column
from vlmbatch.store.reader import ResultFile

# Its place, its cells, and how many earlier rows of the results have the same id, source, page and start.
PairedLine = tuple[str, Record, int]


def paired_lines(
    path: Path, results: ResultFile, carried: set[str], headers: list[str]
) -> list[PairedLine] | None:
    """`headers` are those that count. Returns None for any other sheet, whose rows are then known by `id`."""
    own = [name for name in results.schema.names if name in carried]
    wanted = [name for name in results.schema.names if name in {"id", "source", "page", "start", *own}]
    matcher = SheetMatcher(results.rows(wanted), own, results.settings)
    with open_workbook(str(path), str(path)) as book:
        pairing = matcher.pair(book)
    if pairing is None:
        return None
    added = _added_columns(pairing)
    names = [*added, *([] if pairing.id_column is None else [pairing.header[pairing.id_column]])]
    if find_column(names, "id") and any(name in added for name in ("source", "page", "start")):
        return None
    ours = {name: column for name, column in added.items() if find_column(headers, name)}
    return list(_lines(path, pairing, ours, matcher.inputs)) if ours else None


def _added_columns(pairing: Pairing) -> dict[str, int]:
    """Finds the columns that the manifest lacked. `result_label` is ours, if a `label` was added too."""
    taken, added = {*pairing.places.values(), pairing.id_column}, {}
    for column, name in sorted(pairing.header.items(), key=lambda item: len(item[1])):
        if column not in taken:
            added[name] = column
            while name.startswith(PREFIX):
                added[name := name.removeprefix(PREFIX)] = column
    return added


def _lines(path: Path, pairing: Pairing, ours: dict[str, int], inputs: list[Input]) -> Iterator[PairedLine]:
    seen, twins = Counter[tuple[str, str | None, SheetPart]](), {}
    for one in inputs:
        for part in one.parts:
            twins[one, part] = seen[one.id, one.source, part]
            seen[one.id, one.source, part] += 1
    for number, row in pairing.rows:
        place, cells = f"{path}, row {number}", {name: row.get(at, Cell("")) for name, at in ours.items()}
        for name, cell in cells.items():
            if cell.problem:
                raise VlmbatchError(f"{path}: cell {cell_name(ours[name], number)} {cell.problem}.")
        texts = {name: cell.text for name, cell in cells.items()}
        found = pairing.inputs.get(number)
        if found is None and any(texts.values()):
            raise VlmbatchError(f"{place}: no row of the results has its id, media and prompt.")
        # A cell that was emptied keeps the text format that the export gave it. One never filled has none.
        if found is None or not any(cell.text or cell.format == "@" for cell in cells.values()):
            continue
        for part, given in _by_part(place, found.parts, texts).items():
            picks = {"id": found.id, "source": found.source, **part._asdict()}
            yield place, given | picks, twins[found, part]


def _by_part(place: str, parts: list[SheetPart], texts: dict[str, str]) -> dict[SheetPart, Record]:
    """Splits the cells of an input that has several pages or segments. A line that was deleted is no edit."""
    if len(parts) == 1:
        return {parts[0]: texts}
    marks, split = {part.mark: part for part in parts}, dict[SheetPart, Record]()
    pattern = re.compile(f"^({'|'.join(map(re.escape, marks))})", re.MULTILINE)
    for name, text in texts.items():
        before, *pieces = pattern.split(text)
        if name == "corrected":
            continue
        if before.strip() or len(set(pieces[::2])) < len(pieces[::2]):
            raise VlmbatchError(
                f"{place}: {name} must give each part once, after its mark, such as {parts[0].mark}."
            )
        for mark, value in zip(pieces[::2], pieces[1::2], strict=True):
            split.setdefault(marks[mark], {})[name] = value.strip()
    return split
