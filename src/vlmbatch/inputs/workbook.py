"""The parts and cells of an .xlsx file, in the usual namespaces or the strict ones.

openpyxl streams a cell's formula or its result but not both, and neither links nor merged cells. It also
refuses a workbook over details of its styles. So only its helpers for dates and references are used.
"""

import datetime
import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.inputs import limits
from vlmbatch.inputs.formulas import LinkFormulas
from vlmbatch.inputs.names import is_url, unreadable

Element = Any  # of lxml
MOST_ROWS, MOST_COLUMNS = 2**20, 2**14  # Excel's limits
TOP_ROWS = 300  # with cells, among which a header or a link's fixed beginning is looked for
_ESCAPE = re.compile(r"_x00([01][0-9A-F]|5F)_")  # as Excel stores a carriage return, or the `_` of `_x000D_`
_EAST_ASIAN_DATES = dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd")  # built-in formats


class Cell(NamedTuple):
    text: str
    format: str = "General"
    problem: str = ""  # why it has no value. Its text is then its formula, or an error such as #N/A.
    link: str | None = ""  # where it leads; None if a formula says so that cannot be followed
    is_merged: bool = False  # with the cell above it


class Area(NamedTuple):
    """A range of cells. Columns count from 0, and rows from 1."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def of(cls, reference: str) -> "Area":
        left, top, right, bottom = range_boundaries(reference)
        return cls((left or 1) - 1, top or 1, (right or MOST_COLUMNS) - 1, bottom or MOST_ROWS)


class Sheet(NamedTuple):
    title: str
    part: str
    is_visible: bool
    position: int  # among all tabs


class Relation(NamedTuple):
    kind: str  # such as `worksheet` or `hyperlink`
    target: str  # a part's name, or an address


SheetRow = tuple[int, dict[int, Cell]]  # its number, and its cells by column


def cell_name(column: int, row: int) -> str:
    return f"{get_column_letter(column + 1)}{row}"


@contextmanager
def open_workbook(path: str, name: str) -> Iterator["Workbook"]:
    """Damage shows as the parts are read, so it is explained for the whole block."""
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise unreadable(name, error) from error
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise _refusal(name, _what_else(path)) from error
    try:
        with archive:
            yield Workbook(archive, name)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise _refusal(name, "its compressed data is damaged; fetch or save it again") from error
    except etree.XMLSyntaxError as error:
        raise _refusal(name, f"its XML is damaged ({describe(error)}); save it again") from error


def _refusal(name: str, cause: str) -> VlmbatchError:
    return VlmbatchError(f"Cannot read {name} as an Excel workbook: {cause}.")


def _what_else(path: str) -> str:
    with open(path, "rb") as file:
        head = file.read(2**24)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        is_encrypted = "EncryptedPackage".encode("utf-16-le") in head
        return (
            "it has a password; save it without"
            if is_encrypted
            else "it is an old .xls file; save it as .xlsx"
        )
    if head.startswith(b"PK"):
        return "it is cut short or damaged; fetch or save it again"
    if head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
        return "it is a web page or XML; open it, and save it as .xlsx"
    return "it is another kind of file; if it is CSV, name it .csv" if head else "it has 0 bytes"


class Workbook:
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        # The names of parts match in any letter case, and some programs write them with backslashes.
        self._names = {one.replace("\\", "/").lower(): one for one in archive.namelist()}
        parts = archive.infolist()
        if any(part.flag_bits & 1 for part in parts):
            raise _refusal(name, "it has a password; save it without")
        if sum(p.file_size for p in parts if p.filename.endswith((".xml", ".rels"))) > limits.WORKBOOK_BYTES:
            limit = f"{limits.WORKBOOK_BYTES / 2**30:g} GiB"
            raise VlmbatchError(f"{name} unpacks to more than the limit of {limit}; save the sheet as CSV.")
        self.main = self.related("", "officeDocument") or self._names.get("xl/workbook.xml", "")
        if self.main.endswith(".bin") or "content.xml" in self._names:
            kind = "an .xlsb" if self.main else "an OpenDocument"
            raise _refusal(name, f"it is {kind} file; save it as .xlsx")
        if not self.main or (root := self.parse(self.main)).find("{*}sheets") is None:
            raise _refusal(name, "it is a zip file with no workbook in it")
        relations = self.relations(self.main)
        tabs = ((tab, relations.get(relation_id(tab))) for tab in root.iterfind("{*}sheets/{*}sheet"))
        self.sheets = [
            Sheet(tab.get("name", ""), found.target, tab.get("state", "visible") == "visible", position)
            for position, (tab, found) in enumerate(tabs)
            if found and found.kind == "worksheet"
        ]
        self._epoch = MAC_EPOCH if is_set(root.find("{*}workbookPr"), "date1904") else WINDOWS_EPOCH
        # A writer that calculates nothing stores 0 for each formula, and asks Excel to calculate on opening.
        self._stores_zeros = is_set(root.find("{*}calcPr"), "fullCalcOnLoad")

    def parse(self, part: str) -> Element:
        with self.open(part) as file:
            return etree.parse(file, etree.XMLParser(resolve_entities=False)).getroot()

    def relations(self, part: str) -> dict[str, Relation]:
        folder = posixpath.dirname(part.replace("\\", "/"))
        relations = {}
        for one in self.parse(listing) if (listing := self.relations_part(part)) else ():
            target = one.get("Target", "")
            if one.get("TargetMode") != "External":
                target = posixpath.normpath(posixpath.join("/", folder, target.replace("\\", "/"))).lstrip(
                    "/"
                )
                target = self._names.get(target.lower(), target)
            relations[one.get("Id")] = Relation(one.get("Type", "").rpartition("/")[2], target)
        return relations

    def relations_part(self, part: str) -> str | None:
        folder, name = posixpath.split(part.replace("\\", "/").lower())
        return self._names.get(posixpath.join(folder, "_rels", f"{name}.rels"))

    def related(self, part: str, kind: str) -> str | None:
        """Names the first part of a kind that belongs to `part`, if the file has it."""
        targets = (one.target for one in self.relations(part).values() if one.kind == kind)
        return next((target for target in targets if target.lower() in self._names), None)

    def outline(self, sheet: Sheet) -> Element:
        """Returns the sheet's XML without its rows."""
        with self.open(sheet.part) as file:
            parser = etree.iterparse(file, tag="{*}row", resolve_entities=False)
            for _, row in parser:
                _discard_before(row)
        for data in parser.root.iterfind("{*}sheetData"):
            del data[:]
        return parser.root

    def row_elements(self, sheet: Sheet) -> Iterator[tuple[int, Element]]:
        number = 0
        for row in self._elements(sheet.part, "row"):
            if row.getparent().tag.endswith("sheetData"):
                written = row.get("r", "").removesuffix(".0") or str(number + 1)
                if not written.isdecimal() or not 1 <= float(written) <= MOST_ROWS:
                    raise self.damage(sheet, f"a row numbered {written!r:.20}")
                number = int(written)
                yield number, row

    def cell_elements(self, sheet: Sheet, row: Element) -> Iterator[tuple[int, Element]]:
        column = -1
        for element in row.iterchildren("{*}c"):
            letters = element.get("r", "").rstrip("0123456789")
            try:
                column = column_index_from_string(letters) - 1 if letters else column + 1
            except ValueError as error:
                raise self.damage(sheet, f"a cell named {element.get('r')!r}") from error
            yield column, element

    def rows(self, sheet: Sheet) -> Iterator[SheetRow]:
        """Yields the rows that have any text, with links, and with merged cells in each of their rows."""
        outline, relations = self.outline(sheet), self.relations(sheet.part)
        merges, links = _Areas(), _Areas()
        try:
            for one in outline.iterfind("{*}mergeCells/{*}mergeCell[@ref]"):
                merges.add(Area.of(one.get("ref")), None)
            for one in outline.iterfind("{*}hyperlinks/{*}hyperlink[@ref]"):
                if found := relations.get(relation_id(one)):
                    links.add(
                        Area.of(one.get("ref")),
                        found.target if is_url(found.target) else unquote(found.target),
                    )
        except ValueError as error:
            raise self.damage(sheet, f"a range named {one.get('ref')!r}") from error
        first: dict[int, tuple[int, Cell]] = {}  # by column: the cell that began the last merge, and its row
        for number, cells in self.plain_rows(sheet):
            for area, link in links.at(number):
                for column in (one for one in cells if area.left <= one <= area.right and cells[one].text):
                    cells[column] = cells[column]._replace(link=link)
            for area, _ in merges.at(number):
                if area.top == number and area.left in cells:
                    first[area.left] = number, cells[area.left]
                elif area.left in first and first[area.left][0] == area.top:
                    cells[area.left] = first[area.left][1]._replace(is_merged=True)
            yield number, cells

    def plain_rows(self, sheet: Sheet) -> Iterator[SheetRow]:
        """Does as `rows` without the links and merges that follow the rows, so the first come at once."""
        formulas = LinkFormulas()
        top: dict[int, dict[int, Cell]] = {}

        def text_at(column: int, row: int) -> str | None:
            known = cells if row == number else top.get(row)
            cell = None if known is None else known.get(column, Cell(""))
            return cell.text if cell and not cell.problem and cell.format in ("General", "@", "0") else None

        for number, row in self.row_elements(sheet):
            cells, written = {}, []
            for column, element in self.cell_elements(sheet, row):
                try:
                    cell, formula = self._cell(element)
                except (ValueError, IndexError) as error:
                    raise self.damage(sheet, f"a damaged cell, {cell_name(column, number)}") from error
                if cell.text or cell.format == "@":
                    cells[column] = cell
                if formula is not None:
                    written.append((column, formula))
            for column, formula in written:
                call = formulas.call(formula, cell_name(column, number), text_at)
                if call and column in cells and (cell := cells[column]).text:
                    is_picture = call.function == "IMAGE" and call.address
                    cells[column] = (
                        Cell(call.address or "") if is_picture else cell._replace(link=call.address)
                    )
            if any(cell.text for cell in cells.values()):
                if len(top) < TOP_ROWS:
                    top[number] = cells
                yield number, cells

    def _cell(self, element: Element) -> tuple[Cell, Element | None]:
        value, formula, kind = "", None, element.get("t", "n")
        for child in element:
            match str(child.tag)[-2:]:
                case "}v":
                    value = value or child.text or ""
                case "}f":
                    formula = child
                case "is":
                    value, kind = _text_of(child), "inlineStr"
        format = self._formats.get(element.get("s", "0"), "General")
        is_missing = not value and kind not in ("str", "inlineStr")
        if formula is not None and (is_missing or (value == "0" and kind == "n" and self._stores_zeros)):
            problem = "has a formula that was never calculated; open the workbook in Excel, and save it"
            return Cell(f"={formula.text or ''}", format, problem), formula
        if kind == "e" and value:
            is_picture = formula is None and element.get("vm") is not None
            return Cell(
                value, format, "holds a picture" if is_picture else f"holds the error {value}"
            ), formula
        return Cell(value and self._text(value, kind, format), format), formula

    def _text(self, value: str, kind: str, format: str) -> str:
        if kind == "s":
            return self._strings[int(value)]
        if kind == "b":
            return "FALSE" if value.strip() in ("0", "false") else "TRUE"
        try:
            if kind == "d":
                return _date_text(from_ISO8601(value))
            if kind != "n":
                return _unescaped(value)
            number = int(value) if value.lstrip("-").isdecimal() else float(value)
            if format in self._date_formats:
                return _date_text(from_excel(number, self._epoch, self._date_formats[format]))
            text = str(int(number)) if abs(number) < 1e21 and number == int(number) else f"{number:.15g}"
        except (ValueError, OverflowError):  # not what its type says, or no date that exists
            return value
        # A code such as 00101 is often a number whose format pads it.
        return text if format.strip("0") else text.zfill(len(format))

    @cached_property
    def _strings(self) -> list[str]:
        part = self.related(self.main, "sharedStrings") or self._names.get("xl/sharedstrings.xml")
        return [_unescaped(_text_of(one)) for one in self._elements(part, "si")] if part else []

    @cached_property
    def _formats(self) -> dict[str, str]:
        """The number format of each style."""
        if not (part := self.related(self.main, "styles")):
            return {}
        styles = self.parse(part)
        codes = {str(number): code for number, code in (_EAST_ASIAN_DATES | BUILTIN_FORMATS).items()}
        codes |= {one.get("numFmtId"): one.get("formatCode") for one in styles.iterfind("{*}numFmts/*")}
        used = (codes.get(one.get("numFmtId")) or "General" for one in styles.iterfind("{*}cellXfs/{*}xf"))
        return {str(number): code for number, code in enumerate(used)}

    @cached_property
    def _date_formats(self) -> dict[str, bool]:
        """The formats of dates and times, and whether each shows a duration."""
        return {one: is_timedelta_format(one) for one in set(self._formats.values()) if is_date_format(one)}

    def _elements(self, part: str, tag: str) -> Iterator[Element]:
        with self.open(part) as file:
            for _, element in etree.iterparse(file, tag=f"{{*}}{tag}", resolve_entities=False):
                yield element
                _discard_before(element)

    def open(self, part: str) -> Any:
        try:
            return self.archive.open(part)
        except KeyError as error:
            raise _refusal(self.name, f"its part {part} is missing; save it again") from error
        except (OSError, ValueError) as error:  # its place or name in the zip file is wrong
            raise zipfile.BadZipFile(part) from error

    def damage(self, sheet: Sheet, what: str) -> VlmbatchError:
        return _refusal(self.name, f"the sheet {sheet.title!r} has {what}")


class _Areas:
    """Ranges, each with a value, to be looked up by rising row numbers."""

    def __init__(self) -> None:
        self._by_top: dict[int, list[tuple[Area, Any]]] = defaultdict(list)
        self._open: list[tuple[Area, Any]] = []
        self._row = 0

    def add(self, area: Area, value: Any) -> None:
        self._by_top[area.top].append((area, value))

    def at(self, row: int) -> list[tuple[Area, Any]]:
        while self._by_top and self._row < row:
            self._row += 1
            self._open += self._by_top.pop(self._row, ())
        self._open = [one for one in self._open if one[0].bottom >= row]
        return self._open


def relation_id(element: Element) -> str:
    return next((value for name, value in element.items() if name.endswith("}id")), "")


def is_set(element: Element | None, name: str) -> bool:
    return element is not None and element.get(name) in ("1", "true")


def _discard_before(element: Element) -> None:
    while (earlier := element.getprevious()) is not None and earlier.tag == element.tag:
        element.getparent().remove(earlier)


def _text_of(string: Element) -> str:
    """Joins the runs of a string, without the readings that Japanese text has beside it."""
    return "".join(one.text or "" for one in string.iter("{*}t") if not one.getparent().tag.endswith("}rPh"))


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text) if "_x00" in text else text


def _date_text(value: object) -> str:
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value)[:10] if is_day else str(value)
