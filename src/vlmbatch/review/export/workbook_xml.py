"""Copies a workbook with columns added to one sheet. Parts that need no change are copied as they are."""

import copy
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from lxml import etree
from openpyxl.utils import get_column_letter

from vlmbatch.errors import UsageError
from vlmbatch.inputs.workbook import MOST_COLUMNS, Area, Element, Sheet, Workbook, cell_name, is_set

CellValue = str | bool | float | None
_CONTENT_TYPES = "[Content_Types].xml"
_WITHOUT_MACROS = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"
_TEXT_FORMAT = "49"  # so that `00101` stays text when it is retyped
_LONGEST_TABLE_HEADER = 255
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class WorkbookCopy:
    """`rows` has the new cells by row number. The first is the header, and `last` its last column so far."""

    def __init__(
        self, book: Workbook, sheet: Sheet, last: int, rows: Mapping[int, Sequence[CellValue]]
    ) -> None:
        self._book, self._sheet, self._last, self._rows = book, sheet, last, rows
        self._header_row = min(rows)
        self._headers = [str(name) for name in rows[self._header_row]]
        self._outline = book.outline(sheet)
        self._changed: dict[str, Element | None] = {}  # by part; None leaves it out
        relations = book.relations(sheet.part).values()
        tables = {one.target: book.parse(one.target) for one in relations if one.kind == "table"}
        try:
            self.columns = self._free_columns([Area.of(table.get("ref")) for table in tables.values()])
            # Unless a table or filter takes in the new columns, sorting by it parts them from their rows.
            joined = [*(self._extend_table(*table) for table in tables.items()), self._extend_filter()]
            self.sorts_along = all(joined) and self.columns.start - 1 in self._used
            self._set_widths()
            self._move_drawings()
        except (ValueError, TypeError, AttributeError) as error:  # a number or range is missing, or is none
            raise book.damage(sheet, "a damaged table, filter, column width or drawing") from error

    def drop_macros(self) -> bool:
        """Excel refuses an .xlsx file that has macros. Returns whether there were any."""
        book = self._book
        types = self._changed[_CONTENT_TYPES] = book.parse(_CONTENT_TYPES)
        for one in types.iterfind("*[@ContentType]"):
            if "macroEnabled.main" in one.get("ContentType"):
                one.set("ContentType", _WITHOUT_MACROS)
        if not (macros := book.related(book.main, "vbaProject")) or not (
            part := book.relations_part(book.main)
        ):
            return False
        listing = self._changed[part] = book.parse(part)
        listing[:] = [one for one in listing if not one.get("Type", "").endswith("/vbaProject")]
        dropped = [macros, *(one.target for one in book.relations(macros).values())]
        types[:] = [one for one in types if one.get("PartName", "").lstrip("/") not in dropped]
        self._changed |= dict.fromkeys([*dropped, book.relations_part(macros) or macros])
        return True

    def write(self, file: IO[bytes]) -> None:
        book = self._book
        part = book.related(book.main, "styles")
        styles = _Styles(book.parse(part) if part else None)
        if part:
            self._changed[part] = styles.root
        with zipfile.ZipFile(file, "w") as archive:
            # The styles come last, as the sheet adds to them.
            for old in sorted(book.archive.infolist(), key=lambda one: one.filename == part):
                name = old.filename
                if name in self._changed and self._changed[name] is None:
                    continue
                new = zipfile.ZipInfo(name, old.date_time)
                new.compress_type, new.external_attr = zipfile.ZIP_DEFLATED, old.external_attr
                new.file_size = old.file_size + (self._added_bytes() if name == self._sheet.part else 0)
                with archive.open(new, "w") as target:  # which takes the size for a hint to use Zip64
                    if name == self._sheet.part:
                        target.writelines(self._sheet_xml(styles))
                    elif name in self._changed:
                        target.write(_document(self._changed[name]))
                    else:
                        with book.open(name) as source:
                            shutil.copyfileobj(source, target)

    def _added_bytes(self) -> int:
        return sum(100 + 4 * len(str(value)) for values in self._rows.values() for value in values)

    def _free_columns(self, tables: list[Area]) -> range:
        """Finds the first columns after the header that have nothing in them from there down."""
        used = self._used = {
            column
            for number, row in self._book.row_elements(self._sheet)
            if number >= self._header_row
            for column, cell in self._book.cell_elements(self._sheet, row)
            if len(cell)
        }
        merges = (Area.of(one.get("ref")) for one in self._outline.iterfind("{*}mergeCells/*[@ref]"))
        for area in (*merges, *tables):
            if any(number in self._rows for number in range(area.top, area.bottom + 1)):
                used.update(range(area.left, area.right + 1))
        for start in range(self._last + 1, MOST_COLUMNS - len(self._headers) + 1):
            if used.isdisjoint(columns := range(start, start + len(self._headers))):
                return columns
        raise UsageError(f"{self._book.name} has no room for more columns; choose some with --columns.")

    def _has_header(self, element: Element) -> bool:
        area = Area.of(element.get("ref"))
        return area.top <= self._header_row <= area.bottom and area.left <= self._last

    def _widen(self, element: Element) -> None:
        area = Area.of(element.get("ref"))
        last = cell_name(max(area.right, self.columns[-1]), area.bottom)
        element.set("ref", f"{cell_name(area.left, area.top)}:{last}")

    def _extend_table(self, part: str, table: Element) -> bool:
        if not self._has_header(table):
            return True
        area, columns = Area.of(table.get("ref")), table.find("{*}tableColumns")
        is_plain = table.get("tableType", "worksheet") == "worksheet" and table.get("headerRowCount") != "0"
        is_beside = (area.top, area.right + 1) == (self._header_row, self.columns.start)
        if not (is_plain and is_beside) or max(map(len, self._headers)) > _LONGEST_TABLE_HEADER:
            return False
        first = 1 + max(int(column.get("id", 0)) for column in columns)
        for number, name in enumerate(self._headers, first):
            name = _escaped(name).replace("\n", "_x000a_").replace("\t", "_x0009_")
            _add(columns, "tableColumn", id=str(number), name=name)
        columns.set("count", str(len(columns)))
        for element in (table, *table.iterfind("{*}autoFilter"), *table.iterfind(".//{*}sortState")):
            self._widen(element)
        self._changed[part] = table
        return True

    def _extend_filter(self) -> bool:
        if (filter := self._outline.find("{*}autoFilter[@ref]")) is None or not self._has_header(filter):
            return True
        area = Area.of(filter.get("ref"))
        if area.right + 1 < self.columns.start:
            return False
        for element in (filter, *self._outline.iterfind(".//{*}sortState[@ref]")):
            self._widen(element)
        main, last = (
            self._book.parse(self._book.main),
            get_column_letter(max(area.right, self.columns[-1]) + 1),
        )
        wanted = f"[@name='_xlnm._FilterDatabase'][@localSheetId='{self._sheet.position}']"
        for name in main.iterfind(f"{{*}}definedNames/*{wanted}"):
            name.text = re.sub(r"(?<=:\$)[A-Z]+(?=(\$\d+)?$)", last, name.text or "")
            self._changed[self._book.main] = main
        return True

    def _set_widths(self) -> None:
        outline, first, last = self._outline, self.columns.start + 1, self.columns.stop  # counted from 1
        for dimension in outline.iterfind("{*}dimension[@ref]"):
            self._widen(dimension)
        if (widths := outline.find("{*}cols")) is None:
            outline.find("{*}sheetData").addprevious(widths := _add(outline, "cols"))
        for old in list(widths.iterfind("{*}col")):  # one may span our columns, or hide them
            low, high = int(old.get("min")), int(old.get("max"))
            widths.remove(old)
            for start, end in ((low, min(high, first - 1)), (max(low, last + 1), high)):
                if start <= end:
                    _add(widths, "col", **dict(old.attrib) | {"min": str(start), "max": str(end)})
        for at, number in enumerate(range(first, last + 1)):
            width = _width(values[at] for values in self._rows.values())
            _add(widths, "col", min=str(number), max=str(number), width=str(width), customWidth="1")
        widths[:] = sorted(widths.iterfind("{*}col"), key=lambda one: int(one.get("min")))

    def _move_drawings(self) -> None:
        """If a chart or picture would cover the new columns, those to the right make way, as in Excel."""
        if not (part := self._book.related(self._sheet.part, "drawing")):
            return
        drawing = self._book.parse(part)
        anchors = [
            (int(start.findtext("{*}col")), start.getparent())
            for start in drawing.iter("{*}from")
            if int(start.getparent().findtext("{*}to/{*}row", "1048576")) + 1 >= self._header_row
        ]
        if any(column in self.columns for column, _ in anchors):
            for anchor in (anchor for column, anchor in anchors if column >= self.columns.start):
                for corner in anchor.iterfind("*/{*}col"):
                    corner.text = str(min(int(corner.text) + len(self.columns), MOST_COLUMNS - 1))
            self._changed[part] = drawing

    def _sheet_xml(self, styles: "_Styles") -> Iterator[bytes]:
        """Streams the rows into the outline, so that a long sheet is never held as a tree."""
        data = self._outline.find("{*}sheetData")
        data.text = None
        data.append(etree.ProcessingInstruction("rows", "here"))
        head, _, tail = _document(self._outline).partition(b"<?rows here?>")
        # lxml repeats the sheet's namespaces on a row that is written alone.
        declared = [f' xmlns{f":{key}" if key else ""}="{url}"'.encode() for key, url in data.nsmap.items()]
        yield head
        for number, row in self._book.row_elements(self._sheet):
            if number in self._rows:
                self._fill(row, number, styles)
            tag, _, rest = etree.tostring(row, encoding="utf-8", with_tail=False).partition(b">")
            for declaration in declared:
                tag = tag.replace(declaration, b"")
            yield b"%b>%b" % (tag, rest)
        yield tail

    def _fill(self, row: Element, number: int, styles: "_Styles") -> None:
        row.attrib.pop("spans", None)
        position, style = 0, "0"
        for column, cell in list(self._book.cell_elements(self._sheet, row)):
            if column in self.columns:
                row.remove(cell)
            elif column > self.columns.start:
                cell.set("r", cell_name(column, number))
            else:
                position = row.index(cell) + 1
                style = cell.get("s", "0") if column <= self._last else style
        for column, value in reversed(list(zip(self.columns, self._rows[number], strict=True))):
            if value is None and style == "0":
                continue
            like = style if number == self._header_row else styles.beside(style, value)
            row.insert(position, cell := _add(row, "c", r=cell_name(column, number), s=like))
            if isinstance(value, bool):
                cell.set("t", "b")
                _add(cell, "v").text = str(int(value))
            elif isinstance(value, float):
                _add(cell, "v").text = repr(value).removesuffix(".0")
            elif value is not None:
                cell.set("t", "inlineStr")
                text = _add(
                    _add(cell, "is"), "t", **{"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
                )
                text.text = _escaped(value)


class _Styles:
    """Adds styles that suit the user's table: the font, fill and border of the cell to the left."""

    def __init__(self, root: Element | None) -> None:
        self.root: Element = root
        self._known: Element = None if root is None else root.find("{*}cellXfs")
        self._added: dict[tuple[str, bool, bool], str] = {}

    def beside(self, style: str, value: CellValue) -> str:
        key = style, isinstance(value, str), isinstance(value, str) and "\n" in value
        if key not in self._added:
            self._added[key] = self._add(*key)
        return self._added[key]

    def _add(self, style: str, is_text: bool, has_lines: bool) -> str:
        known = [] if self._known is None else self._known.findall("{*}xf")
        if not style.isdecimal() or int(style) >= len(known):
            return "0"
        new = copy.deepcopy(known[int(style)])
        fonts, font = self.root.findall("{*}fonts/*"), new.get("fontId")
        if any(str(at) == font and one.find("{*}u") is not None for at, one in enumerate(fonts)):  # of a link
            new.set("fontId", "0")
        new.attrib.pop("quotePrefix", None)
        new.set("numFmtId", _TEXT_FORMAT if is_text else "0")
        if new.get("xfId"):  # a named style, such as Hyperlink or Currency
            new.set("xfId", "0")
        new.attrib.update(
            {f"apply{one}": "1" for one in ("NumberFormat", "Font", "Fill", "Border", "Alignment")}
        )
        if (alignment := new.find("{*}alignment")) is None:
            new.insert(0, alignment := _add(new, "alignment"))
        vertical, wraps = alignment.get("vertical"), has_lines or is_set(alignment, "wrapText")
        alignment.attrib.clear()
        alignment.attrib.update({"vertical": vertical or "bottom", "wrapText": str(int(wraps))})
        self._known.append(new)
        self._known.set("count", str(len(known) + 1))
        return str(len(known))


def _width(values: Iterator[object]) -> int:
    """In characters, with room for a filter's button."""
    lines = (line for value in values if isinstance(value, str) for line in value.split("\n"))
    return min(max(8, max(map(len, lines), default=0)) + 4, 60)


def _add(parent: Element, tag: str, /, **attributes: str) -> Element:
    """Appends a child in its parent's namespace."""
    return etree.SubElement(parent, f"{parent.tag.rpartition('}')[0]}}}{tag}".lstrip("}"), attributes)


def _escaped(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _document(root: Element) -> bytes:
    return etree.tostring(root.getroottree(), encoding="UTF-8", xml_declaration=True, standalone=True)
