"""Excel workbooks. A sheet becomes the lines of a CSV file, so that it is read by the same rules."""

import csv
import datetime
import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.inputs import limits
from vlmbatch.inputs.delimited import MOST_TITLE_LINES
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.text import Line

_MOST_ROWS = 2**20  # Excel's own limit
_ESCAPED_CONTROL = re.compile(r"_x00([01][0-9A-F])_")  # as Excel stores a carriage return


class SheetManifest(Manifest):
    """The first visible sheet that has a known column name near its top, or else the first with any cell."""

    place = "row"
    is_table = True

    def __init__(self, file: Manifest, path: str, is_name: Callable[[str], bool], stack: ExitStack) -> None:
        super().__init__(file.name, file.scope, file.root, file.options, file.notes, file.path)
        # The workbook is slow to parse, and may be saved again during the run, so its text is copied once.
        self._copy = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="vlmbatch-"))  # noqa: SIM115
        self._width = 0
        try:
            with warnings.catch_warnings(action="ignore"), ExitStack() as files:
                for cells in self._chosen_rows(path, is_name, files):
                    self._width = max(self._width, len(cells))
                    self._copy.write(json.dumps(cells) + "\n")
            self._copy.flush()
        except VlmbatchError:
            raise
        except Exception as error:  # a damaged workbook fails anywhere in openpyxl, zipfile or the XML parser
            cause = f"{describe(error)}; if it has a password, save it without"
            raise VlmbatchError(f"Cannot read {self.name} as an Excel workbook: {cause}.") from error

    def lines(self, *, as_names: bool = False, nul: bool = False) -> Iterator[Line]:
        if not as_names:
            yield 0, "sep=,"
        with open(self._copy.name) as copy:
            for number, line in enumerate(copy, 1):
                if cells := json.loads(line):
                    text = io.StringIO()
                    csv.writer(text).writerow(cells + [""] * (self._width - len(cells)))
                    yield number, text.getvalue()

    def _chosen_rows(
        self, path: str, is_name: Callable[[str], bool], files: ExitStack
    ) -> Iterator[list[str]]:
        import openpyxl

        def load(data_only: bool) -> Any:
            file = files.enter_context(open(path, "rb"))  # noqa: SIM115
            return files.enter_context(
                closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only))
            )

        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
        if size > limits.WORKBOOK_BYTES:
            limit = f"{limits.WORKBOOK_BYTES / 2**30:g} GiB"
            raise VlmbatchError(
                f"{self.name} unpacks to more than the limit of {limit}; save the sheet as CSV."
            )
        filled = {}
        for sheet in load(data_only=True).worksheets:
            top = islice(_cells(sheet), MOST_TITLE_LINES * 10) if sheet.sheet_state == "visible" else ()
            if texts := [_text(cell) for row in top for cell in row if cell.value is not None]:
                filled[sheet] = sum(map(is_name, texts[:1000])) > 0
        if not filled:
            return iter(())
        chosen = max(filled, key=filled.__getitem__)
        if others := ", ".join(repr(sheet.title) for sheet in filled if sheet is not chosen):
            self.note(f"{self.name}: reading the sheet {chosen.title!r}, and not {others}.")
        return _rows(chosen, lambda: load(data_only=False)[chosen.title])


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    return islice(sheet.iter_rows(), _MOST_ROWS)


def _rows(sheet: Any, with_formulas: Callable[[], Any]) -> Iterator[list[str]]:
    """Yield each row's text. A formula gives its stored result, or itself where no program worked it out."""
    formulas: Iterator[tuple[int, tuple[Any, ...]]] | None = None
    for number, row in enumerate(_cells(sheet)):
        # Only cells that are in the file have a coordinate.
        if any(cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate") for cell in row):
            formulas = formulas or enumerate(_cells(with_formulas()))
            written = next(cells for at, cells in formulas if at == number)
            pairs = zip(row, written, strict=True)
            row = tuple(
                other if (cell.value, cell.data_type) == (None, "n") else cell for cell, other in pairs
            )
        texts = [_text(cell) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        yield texts


def _text(cell: Any) -> str:
    value = getattr(cell.value, "text", cell.value)  # an array formula is an object
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        text = str(int(value)) if abs(value) < 1e21 and value == int(value) else f"{value:.15g}"
        # A code such as 00101 is often a number whose format pads it.
        return text.zfill(len(cell.number_format)) if not cell.number_format.strip("0") else text
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), str(value))
