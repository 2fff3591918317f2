"""Gives the workbook that a run read back in a new file, with the results beside their rows."""

import filecmp
import logging
import os
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from vlmbatch.correct.cells import PREFIX
from vlmbatch.correct.pairing import Input, Pairing, SheetMatcher, SheetPart
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.files import file_id
from vlmbatch.inputs.names import extension, unescaped
from vlmbatch.inputs.readers import WORKBOOKS
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.inputs.workbook import Workbook, open_workbook
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.sheet_columns import (
    SheetColumn,
    chosen_columns,
    distinct,
    excel_value,
    fitted,
    sheet_file,
    sheet_rows,
    spread,
    values_of,
    workbook_path,
)
from vlmbatch.review.export.workbook_xml import CellValue, WorkbookCopy
from vlmbatch.review.results import field_reader
from vlmbatch.review.rows import ReviewRow, as_text
from vlmbatch.rows import column_key

log = logging.getLogger("vlmbatch")
_PLACE = re.compile(r"^.*?, row \d+: ")  # in an error, and out of date once the sheet is sorted


def fill_workbook(job: ExportJob) -> str | None:
    """Returns what the export holds, or None if there is no workbook to give back."""
    results, is_named = job.results, job.options.workbook is not None
    if is_named and results.group_column == "query":
        raise UsageError(
            f"{results.path} has a row for each hit, so it needs a sheet of its own; drop --workbook."
        )
    columns = _added_columns(job)
    scopes = {unescaped(one.scope): None for one in results.file.origins() if one.is_present}
    books = [scope for scope in scopes if extension(scope) in WORKBOOKS]
    if not is_named and not (columns and books):
        if job.options.moved_to:
            raise UsageError(
                "--moved-to does not apply to --to xlsx, unless it gives back the run's workbook."
            )
        return None
    with ExitStack() as stack:
        try:
            if not columns:
                raise UsageError(f"{results.path} has no result for a sheet; name some with --columns.")
            path = job.options.workbook or _find_workbook(job, list(scopes))
            book = stack.enter_context(open_workbook(str(path), str(path)))
            matcher = SheetMatcher(_rows_from(job, path), results.own_columns, results.file.settings)
            if (pairing := matcher.pair(book)) is None:
                raise VlmbatchError(f"{path} has no header with a row of {results.path} under it.")
        except VlmbatchError as error:
            if is_named:
                raise
            log.warning(
                f"{error} So the export is a new workbook; --workbook names one to add the results to."
            )
            return None
        return _write(job, book, path, matcher, pairing, columns)


def _added_columns(job: ExportJob) -> list[SheetColumn]:
    """Returns none where --columns describes a whole table, by naming `id` or one of the user's columns."""
    results = job.results
    if job.columns:
        columns, identifying = chosen_columns(job), {"id", "source", *results.own_columns}
        is_table = not job.options.workbook and any(column.column in identifying for column in columns)
        return [] if is_table else distinct(columns)
    if results.group_column:
        return []
    main = [step.column for step in results.steps if step.column and step.main != "embedding"]
    return distinct(spread(results, main))


def _find_workbook(job: ExportJob, scopes: list[str]) -> Path:
    """Looks where the run read it, and where it is if it moved along with the results or the media."""
    if len(scopes) > 1:
        raise VlmbatchError(f"The run had {len(scopes):,} inputs.")
    old, here = Path(scopes[0]), job.results.path.absolute().parent

    def under(folder: Path | None) -> list[Path]:
        return [folder.joinpath(*old.parts[at:]) for at in range(1, len(old.parts))] if folder else []

    places = [*under(job.options.moved_to), old, *under(here), *under(here.parent)[:-1]]
    if found := next(filter(os.path.isfile, places), None):
        return Path(os.path.relpath(found)) if found.is_relative_to(Path.cwd()) else found
    raise VlmbatchError(f"{old} is no longer there.")


def _rows_from(job: ExportJob, path: Path) -> Iterator[ReviewRow]:
    """Reads the results that may be this workbook's. In another, the same cells may mean other files."""
    file, wanted = job.results.file, file_id(path)
    scopes = {one.scope for one in file.origins()}
    same = {scope for scope in scopes if file_id(unescaped(scope)) == wanted}
    same = same or {scope for scope in scopes if os.path.basename(unescaped(scope)) == path.name} or scopes
    ours = {(one.id, one.source) for one in file.origins() if one.scope in same} if same != scopes else None
    for row in job.results.rows(["id", "source", "page", "start", *job.results.own_columns], every=True):
        if ours is None or (row.stored_id, row["source"]) in ours or (row.stored_id, row.location) in ours:
            yield row


def _write(
    job: ExportJob,
    book: Workbook,
    path: Path,
    matcher: SheetMatcher,
    pairing: Pairing,
    columns: list[SheetColumn],
) -> str:
    ending = ".xlsm" if path.suffix.lower() == ".xlsm" else ".xlsx"
    output = workbook_path(job, ending)
    if file_id(output) == file_id(path):
        raise UsageError(f"{output} is the workbook that is to be copied; name another output with -o.")
    if not job.columns and "error" in job.results.schema.names:
        columns = [*columns, SheetColumn("error", "error", field_reader("error"))]
    rows = _cells(job, path, matcher, pairing, columns)
    if not job.columns and columns[-1].column == "error" and not any(cells[-1] for cells in rows.values()):
        columns, rows = columns[:-1], {number: cells[:-1] for number, cells in rows.items()}
    job.exported = len(rows)
    _note_the_rest(job, matcher, pairing)
    headers = _headers(job, pairing, columns)
    copy = WorkbookCopy(book, pairing.sheet, max(pairing.header), {pairing.header_row: headers} | rows)
    if not copy.sorts_along:
        log.warning(
            f"The new columns cannot join the table or filter of {path}; select them too when you sort."
        )
    if output.suffix.lower() != ending and copy.drop_macros():
        log.warning(f"{output} cannot hold the macros of {path}; an output that ends in .xlsm keeps them.")
    with sheet_file(job, columns, output) as file:
        copy.write(file)
    named = ", ".join(headers) if len(headers) < 6 else counted(len(headers), "column")
    return f"{counted(job.exported, 'row')} in {output}, a copy of {path} with {named} added"


def _headers(job: ExportJob, pairing: Pairing, columns: list[SheetColumn]) -> list[str]:
    theirs = [*pairing.header.values(), *map(job.results.manifest_name, job.results.own_columns)]
    taken, headers = set(map(column_key, theirs)), []
    for name in (column.header.strip() for column in columns):
        while column_key(name) in taken:
            name = PREFIX + name
        taken.add(column_key(name))
        headers.append(fitted(job, name, f"row {pairing.header_row}"))
    return headers


def _cells(
    job: ExportJob, path: Path, matcher: SheetMatcher, pairing: Pairing, columns: list[SheetColumn]
) -> dict[int, list[CellValue]]:
    numbers = {one: number for number, one in pairing.inputs.items()}
    waiting: dict[Hashable, deque[Input]] = defaultdict(deque)
    for one in matcher.inputs:
        for part in one.parts:
            waiting[one.id, one.source, one.cells, part].append(one)
    keys = [at for at, name in enumerate(matcher.own) if name in matcher.keys]
    found: dict[int, dict[SheetPart, list[object]]] = defaultdict(dict)
    folders = {os.path.dirname(unescaped(one.scope)) for one in job.results.file.origins()}
    is_elsewhere = os.path.dirname(os.path.realpath(path)) not in folders
    for row in sheet_rows(job, columns):
        identity = matcher.identity(row)
        owner = waiting[identity].popleft() if waiting.get(identity) else None
        if owner and not any(owner.cells[at] for at in keys) and row.get("error_kind") == "manifest":
            continue  # a row of totals, say
        if owner is None or (number := numbers.get(owner)) is None:
            job.skip(f"{path} does not have the row, or its id, media or prompt changed", row.name)
        elif is_elsewhere and _names_another_file(job, path, row, matcher.media):
            job.skip(f"the row of {path} names another file by the same name", row.name)
        elif (has_changed := job.results.has_changed(row)) and number in pairing.edited:
            job.skip("both the row and its file changed after the run", row.name)
        else:
            if has_changed:
                job.note("Results may be out of date for", "the file changed after the run", row.name)
            row["error"] = row.get("error") and _PLACE.sub("", row["error"], count=1)
            found[number][identity[-1]] = values_of(job, row, columns)
    return {number: _joined(job, number, pairing.inputs[number], parts) for number, parts in found.items()}


def _names_another_file(job: ExportJob, path: Path, row: ReviewRow, media: list[str]) -> bool:
    """Relative paths start at the workbook, so in another folder `IMG_1.jpg` may be another photo."""
    cells = (str(row[name]).strip() for name in media)
    named = next((path.parent / cell for cell in cells if cell and os.path.isfile(path.parent / cell)), None)
    if named is None or not row.path:
        return False
    is_other = job.results.file.changed_since_run(row.stored_id, row["source"], str(named))
    if is_other is None:
        return os.path.isfile(row.path) and not filecmp.cmp(row.path, named, shallow=False)
    return is_other


def _joined(job: ExportJob, number: int, one: Input, parts: dict[SheetPart, list[object]]) -> list[CellValue]:
    """Gives each page or segment a line of the cell, as new rows would shift the user's formulas."""
    cells: list[CellValue] = []
    for values in zip(*parts.values(), strict=True):
        shown = [None if value is None else excel_value(value, pa.null()) for value in values]
        cell = shown[0]
        if len(one.parts) > 1:
            lines = zip(parts, values, shown, strict=True)
            cell = "\n".join(
                f"{part.mark} {text if isinstance(text, str) else as_text(value)}"
                for part, value, text in lines
                if text is not None
            )
        cells.append(
            cell if isinstance(cell, bool | float) else fitted(job, str(cell or ""), f"row {number}") or None
        )
    return cells


def _note_the_rest(job: ExportJob, matcher: SheetMatcher, pairing: Pairing) -> None:
    keys = [pairing.places[name] for name in matcher.keys]
    for number, cells in pairing.rows:
        if number not in pairing.inputs and any(cells[at].text for at in keys if at in cells):
            job.note("Left empty", "the results have nothing for the row as it is now", f"row {number}")
        if any(
            text != without_secrets(text) for cell in cells.values() for text in (cell.text, cell.link or "")
        ):
            job.note("Copied", "your own cells stay as they are, with their URLs' secrets", f"row {number}")
