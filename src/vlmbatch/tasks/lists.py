"""Files of labels, questions or classes, as people save them: lines, a table, JSON or YAML."""

import csv
import json
import logging
import os
import re
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError
from vlmbatch.inputs import limits
from vlmbatch.inputs.delimited import DELIMITERS, MOST_TITLE_LINES, CsvLine, sniff
from vlmbatch.inputs.names import extension
from vlmbatch.inputs.text import read_text
from vlmbatch.options import InputOptions
from vlmbatch.rows import column_key

_WORKBOOKS = ("xlsx", "xlsm")
TABLES = ("csv", "tsv", *_WORKBOOKS)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | {0xA0: " "}
_COMMENT = re.compile(r'```|#+(\s|$)|//\s|"?sep=.\W*$|[-=]{3,}$')
_MARKER = re.compile(r"([-*•]|\d+[.)])\s+")
_JSON = re.compile(r'\[\s*["{\]]|\{\s*(["}]|$)')
_JSON_COMMENT = re.compile(
    r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*(?:```|#)[^\n]*', re.S | re.M
)
_JSON_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')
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
    text = _sheet_text(name, headings) if extension(name) in _WORKBOOKS else read_text(path, encoding)
    items = _parse_list(text, name, headings, detail, separators)
    _check_length(name, len(items), limits.LIST_ITEMS)
    return items


def _check_length(name: str, length: int, most: int) -> None:
    if length > most:
        raise UsageError(f"{name} is longer than the limit of {limits.LIST_ITEMS:,} items.")


def _sheet_text(path: str, headings: tuple[str, ...]) -> str:
    from vlmbatch.inputs.manifest import Manifest
    from vlmbatch.inputs.readers.xlsx import SheetManifest

    file = Manifest.from_path(path, InputOptions(), [])
    with ExitStack() as stack:
        sheet = SheetManifest(file, path, lambda cell: column_key(cell) in headings, stack)
        rows = {number: str(line) for number, line in sheet.lines() if number}
    return "\n".join(rows.get(number, "").rstrip() for number in range(1, max(rows, default=0) + 1))


def _parse_list(
    text: str, name: str, headings: tuple[str, ...], detail: str, separators: str
) -> list[ListItem]:
    _check_length(
        name, text.count("\n"), 10 * limits.LIST_ITEMS
    )  # before the work; an item may take several lines
    if extension(name) in ("yaml", "yml"):
        return _from_json(_parse_yaml(text, name, headings), name, headings, detail)
    whole = ["" if _COMMENT.match(line.lstrip()) else line for line in text.translate(_INVISIBLE).split("\n")]
    numbered = enumerate(map(str.strip, whole), 1)
    lines = [(f"{name}, line {number}", line) for number, line in numbered if line.strip(f'{DELIMITERS} "')]
    if extension(name) in ("jsonl", "ndjson"):
        return _from_json([parse_json(line, place) for place, line in lines], name, headings, detail)
    if extension(name) == "json" or _JSON.match("".join(line for _, line in lines[:2])):
        return _from_json(parse_json(text, name), name, headings, detail)
    if (separators or extension(name) in TABLES) and (
        line := _find_header(whole, headings, detail, separators)
    ):
        header = [column_key(cell) for cell in line.cells]
        heading = next(one for one in headings if one in header)
        if header == ["name"]:  # which may as well be the first label
            _warn_of_heading(f"{name}, line {line.number}", line.text)
        return _under_header(
            _rows(whole, line.number, line.delimiter, name), header, heading, detail, line.delimiter
        )
    if separators:
        readings = (_rows(whole, 0, separator, name) for separator in separators)
        rows = max(readings, key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
        filled = ((place, [cell for cell in cells if cell]) for place, cells in rows)
        return [ListItem(place, cells[0], tuple(cells[1:])) for place, cells in filled if cells]
    if lines and column_key(lines[0][1].strip(",;:")) in headings:
        _warn_of_heading(*lines.pop(0))
    if all(_MARKER.match(line) for _, line in lines):
        lines = [(place, line.split(None, 1)[1]) for place, line in lines]
    return [_from_line(place, line) for place, line in lines]


def parse_json(text: str, name: str) -> Any:
    """Parse JSON that may have comments, a comma before a bracket or a Markdown fence."""
    for noise in (_JSON_COMMENT, _JSON_LAST_COMMA):  # blanked, so that an error's line and column still hold
        text = noise.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        return json.loads(text.strip("\ufeff\x1a"))
    except json.JSONDecodeError as error:
        place = f"{name}, line {error.lineno}, column {error.colno}"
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


def _find_header(lines: list[str], headings: tuple[str, ...], detail: str, separators: str) -> CsvLine | None:
    """Find the line that names the columns. Under other lines it must stand out, as `name` may be a label."""
    above: CsvLine | None = None
    candidates = sniff(
        enumerate(lines, 1), lambda cell: column_key(cell) in headings, separators + DELIMITERS
    )
    for line in islice(candidates, MOST_TITLE_LINES + 1):
        keys = [column_key(cell) for cell in line.cells]
        before, after = lines[line.number - 2], "".join(lines[line.number : line.number + 1])
        opens_block = not before.strip(f"{DELIMITERS} ") and after.strip(f"{DELIMITERS} ")
        stands_out = above is None or opens_block or detail in keys or above.width < line.width
        if stands_out and any(heading in keys for heading in headings):
            return line
        above = line
    return None


def _warn_of_heading(place: str, text: str) -> None:
    logging.getLogger("vlmbatch").warning("%s: %r is taken for a heading; repeat it to keep it.", place, text)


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


def _rows(lines: list[str], skip: int, delimiter: str, name: str) -> list[tuple[str, list[str]]]:
    reader = csv.reader((f"{line}\n" for line in lines[skip:]), delimiter=delimiter, skipinitialspace=True)
    return [(f"{name}, line {skip + reader.line_num}", [cell.strip() for cell in cells]) for cells in reader]


def _under_header(
    rows: list[tuple[str, list[str]]], header: list[str], heading: str, detail: str, delimiter: str
) -> list[ListItem]:
    items = []
    for place, cells in rows:
        if len(header) == 1:  # then a comma is part of the text
            cells = [f"{delimiter} ".join(filter(None, cells))]
        row = dict(zip(header, cells, strict=False))
        items.append(ListItem(place, row.get(heading, ""), (row.get(detail, ""), *cells[len(header) :])))
    return [item for item in items if item.text or any(item.details)]
