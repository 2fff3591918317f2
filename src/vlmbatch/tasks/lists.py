"""Files of labels, questions or classes, as people save them: lines, a table, JSON or YAML."""

import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs import limits
from vlmbatch.inputs.delimited import CsvRows, CsvTable
from vlmbatch.inputs.header import DELIMITERS, HeaderFinder
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import extension
from vlmbatch.inputs.readers import WORKBOOKS
from vlmbatch.inputs.text import COMMENT_MARKS, Line, read_text
from vlmbatch.options import InputOptions
from vlmbatch.rows import column_key, find_column

TABLES = ("csv", "tsv", *WORKBOOKS)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | {0xA0: " "}
_COMMENT = re.compile(r'```|#+(\s|$)|//\s|"?sep=.\W*$|[-=]{3,}$')
_MARKER = re.compile(r"([-*•]|\d+[.)])\s+")
_JSON = re.compile(r'\[\s*["{\]]|\{\s*(["}]|$)')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"[,;]*|“([^“”]*)”')


class ListItem(NamedTuple):
    place: str  # for messages
    text: str
    details: tuple[str, ...] = ()  # the value that goes with it, then any cells that have no column
    is_bare: bool = False  # a line without quotes, so that it may hold several cells


def read_questions(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    questions = [item.text for item in read_list(path, encoding, ("question", "questions")) if item.text]
    if not questions:
        raise UsageError(f"{path} has no questions.")
    return questions


def read_list(
    path: str | os.PathLike[str],
    encoding: str | None,
    headings: tuple[str, ...],
    detail: str = "description",
    separators: str = "",
) -> list[ListItem]:
    """Read a list whose column or JSON key has one of `headings`, the likeliest first.

    `detail` names the column that goes with it. With `separators`, lines have cells even without a header.
    """
    name = os.fspath(path)
    text = _sheet_text(name, headings) if extension(name) in WORKBOOKS else read_text(path, encoding)
    if text.count("\n") <= 10 * limits.LIST_ITEMS:  # before the work; an item may take several lines
        items = _parse_list(text, name, headings, detail, separators)
        if len(items) <= limits.LIST_ITEMS:
            return items
    raise UsageError(f"{name} is longer than the limit of {limits.LIST_ITEMS:,} items.")


def _sheet_text(path: str, headings: tuple[str, ...]) -> str:
    from vlmbatch.inputs.readers.xlsx import SheetManifest

    file = Manifest.from_path(path, InputOptions(), [])
    with ExitStack() as stack:
        sheet = SheetManifest(file, path, lambda cell: column_key(cell) in headings, stack)
        rows = {number: str(line) for number, line in sheet.lines() if number}
    return "\n".join(rows.get(number, "").rstrip() for number in range(1, max(rows, default=0) + 1))


def _parse_list(
    text: str, name: str, headings: tuple[str, ...], detail: str, separators: str
) -> list[ListItem]:
    ending = extension(name)
    if ending in ("yaml", "yml"):
        return _from_json(_parse_yaml(text, name, headings), name, headings, detail)
    whole = ["" if _COMMENT.match(line.lstrip()) else line for line in text.translate(_INVISIBLE).split("\n")]
    lines = {at: line for at, line in enumerate(map(str.strip, whole), 1) if line.strip(f'{DELIMITERS} "')}
    if ending in ("jsonl", "ndjson"):
        return _from_json([parse_json(line, name, at) for at, line in lines.items()], name, headings, detail)
    if ending == "json" or _JSON.match("".join(list(lines.values())[:2])):
        return _from_json(parse_json(text, name), name, headings, detail)
    numbered = [(number, f"{line.rstrip(' ')}\n") for number, line in enumerate(whole, 1)]
    finder = HeaderFinder(lambda cell: column_key(cell) in headings, lambda cell: column_key(cell) == detail)
    if separators or ending in TABLES:
        top = list(finder.top_lines(numbered, separators + DELIMITERS))
        # A line under others must stand out from them to be the header, as `name` may be a label.
        top[1:] = (
            line
            for above, line in pairwise(top)
            if above.width < line.width
            or line.has(finder.is_key)
            or (line.number - 1 not in lines and line.number + 1 in lines)
        )
        if header := finder.find(top):
            if [column_key(cell) for cell in header.cells] == ["name"]:
                _warn_of_heading(name, header.number, header.text)
            return _from_table(CsvTable(name, numbered, header, padded=True), name, headings, detail)
    if separators:
        return _from_cells(numbered, name, separators)
    if lines and finder.is_name(lines[first := min(lines)].strip(",;:")):
        _warn_of_heading(name, first, lines.pop(first))
    if all(map(_MARKER.match, lines.values())):
        lines = {number: line.split(None, 1)[1] for number, line in lines.items()}
    return [_from_line(f"{name}, line {number}", line) for number, line in lines.items()]


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """Parse JSON. As in a manifest, a line that is a comment or a Markdown fence is passed over."""
    lines = ("" if line.lstrip().startswith(COMMENT_MARKS) else line for line in text.split("\n"))
    try:
        return json.loads("\n".join(lines).strip("\ufeff\x1a"))
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{place}: this is not valid JSON ({error.msg.lower()}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{name} has too long a number, or is nested too deeply.") from error


def _parse_yaml(text: str, name: str, headings: tuple[str, ...]) -> Any:
    """Return the list in a YAML file, which may be among other settings, as in Ultralytics' `data.yaml`."""
    import yaml

    try:
        # The base loader keeps `no` and `007` as text.
        value = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{name} is not valid YAML: {' '.join(str(error).split())}.") from error
    if isinstance(value, dict):
        lists = {column_key(key): one for key, one in value.items() if isinstance(one, list | dict)}
        if {"train", "val"} & value.keys() and not lists.keys() & headings:
            raise UsageError(f"{name} has no list under {' or '.join(headings[:4])}.")
        value = next((lists[heading] for heading in headings if heading in lists), value)
    if isinstance(value, dict) and all(key.isdecimal() for key in value):
        return list(value.values())  # classes by their numbers
    return value or []


def _warn_of_heading(name: str, number: int, text: str) -> None:
    message = "%s, line %d: %r is taken for a heading; repeat it to keep it."
    logging.getLogger("vlmbatch").warning(message, name, number, text)


def _from_line(place: str, line: str) -> ListItem:
    if quoted := _QUOTED.fullmatch(line):
        return ListItem(place, (quoted[1] or quoted[2] or "").replace('""', '"').strip())
    return ListItem(place, line.rstrip(",;"), is_bare=True)


def _from_json(value: Any, name: str, headings: tuple[str, ...], detail: str) -> list[ListItem]:
    inner = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else None
    value = inner if isinstance(inner, list | dict) else value
    if not isinstance(value, list | dict):
        raise UsageError(f"{name} must hold a JSON list.")
    items = []
    for number, item in enumerate(value.items() if isinstance(value, dict) else value, 1):
        if isinstance(item, dict):
            cells = {column_key(key): cell for key, cell in item.items()}
            item = next((cells[key] for key in headings if key in cells), None), cells.get(detail)
        text, other = item if isinstance(item, tuple) else (item, None)
        if not isinstance(text, str | int) or not isinstance(other, str | None):
            raise UsageError(
                f"{name}, item {number}: a {headings[0]} and its {detail} must be text in quotes."
            )
        items.append(ListItem(f"{name}, item {number}", str(text).strip(), ((other or "").strip(),)))
    return [item for item in items if item.text]


def _from_table(table: CsvTable, name: str, headings: tuple[str, ...], detail: str) -> list[ListItem]:
    heading = next(filter(None, (find_column(table.names, one) for one in headings)), "")
    columns = heading, find_column(table.names, detail) or ""
    items = []
    for place, record in table:
        if isinstance(record, RowError):
            raise UsageError(f"{name}, {place}: {record}.")
        text, other = ((record.get(column) or "").strip() for column in columns)
        items.append(ListItem(f"{name}, {place}", text, (other,)))
    return [item for item in items if item.text or any(item.details)]


def _from_cells(lines: Sequence[Line], name: str, separators: str) -> list[ListItem]:
    """Read a table with no header, by the separator that splits most of its lines."""
    readings = (list(CsvRows(iter(lines), separator, padded=True)) for separator in separators)
    rows = max(readings, key=lambda rows: sum(isinstance(row, list) and len(row) > 1 for _, row in rows))
    items = []
    for number, row in rows:
        if isinstance(row, RowError):
            raise UsageError(f"{name}, line {number}: {row}.")
        if cells := [cell.strip() for cell in row if cell.strip()]:
            items.append(ListItem(f"{name}, line {number}", cells[0], tuple(cells[1:])))
    return items
