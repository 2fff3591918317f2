"""The file that says which class each phrase belongs to, and in which order the classes come."""

import csv
import io
import json
import re
import unicodedata
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.inputs.text import read_text

_NO_DATA = re.compile(r"^ *(```|#\s|//|sep=).*", re.MULTILINE)  # fences, comments and Excel's hint
_SEPARATORS = "\t=:;,"
_HEADER = ("phrase", "class")
Pairs = list[tuple[str, str]]
Lines = list[tuple[int, list[str]]]


def compared(phrase: str) -> str:
    """The form in which two phrases, or two classes, are the same."""
    return " ".join(unicodedata.normalize("NFKC", phrase).casefold().split())


def read_class_map(path: Path) -> Pairs:
    """A JSON object from phrase to class, or lines of `phrase,class`, or lines of class names alone."""
    text = _NO_DATA.sub("", read_text(path))
    pairs = _json_pairs(text, path) if text.lstrip().startswith(("{", "[")) else _line_pairs(text, path)
    names: dict[str, str] = {}
    for phrase, name in pairs:
        if compared(first := names.setdefault(compared(phrase), name)) != compared(name):
            raise UsageError(f"{path} gives {phrase!r} two classes: {first!r} and {name!r}.")
    return pairs


def _json_pairs(text: str, path: Path) -> Pairs:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    pairs = list(value.items()) if isinstance(value, dict) else [(name, name) for name in value]
    for phrase, name in pairs:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"{path}: the class of {phrase!r} must be a name, not {json.dumps(name)}.")
    return [(phrase, name.strip()) for phrase, name in pairs]


def _line_pairs(text: str, path: Path) -> Pairs:
    pairs = []
    for number, cells in _data_lines([_split(text, separator) for separator in _SEPARATORS]):
        if len(filled := [cell for cell in cells if cell]) > 2:
            raise UsageError(
                f"{path}, line {number}: it has {len(filled)} cells, not a phrase and its class."
            )
        if filled:
            pairs.append((filled[0], filled[-1]))
    if not pairs:
        raise UsageError(f"{path} names no class.")
    return pairs


def _split(text: str, separator: str) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in line]) for line in reader]


def _data_lines(readings: list[Lines]) -> Lines:
    """Those under a header, cut to its two columns. Without one, the reading that splits the most lines."""
    for lines in readings:
        for place, (_, cells) in enumerate(lines):
            names = [compared(cell) for cell in cells]
            if set(_HEADER) <= set(names):
                wanted = [names.index(name) for name in _HEADER]
                return [
                    # Cells past the header's are kept, so that a stray separator is reported.
                    (number, [*(row[at] for at in wanted if at < len(row)), *row[len(names) :]])
                    for number, row in lines[place + 1 :]
                ]
    return max(readings, key=lambda lines: sum(len(cells) > 1 for _, cells in lines))
