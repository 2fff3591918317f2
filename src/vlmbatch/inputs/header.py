"""Tell a table from a list of paths, and find the table's header and separator."""

import csv
import os
import re
from collections.abc import Iterator
from itertools import islice, tee
from typing import NamedTuple

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.columns import is_known, names_media
from vlmbatch.inputs.lines import Line
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, extension, is_url, looks_like_media
from vlmbatch.options import InputOptions

_DELIMITERS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_MOST_TITLE_LINES = 30
_LONGEST_HEADER = 100_000


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    titled: bool = False  # there is other text above it

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


Readings = Iterator[tuple[str, list[Header]]]  # each line with text on it, split at every delimiter


def find_header(lines: Iterator[Line], manifest: Manifest, options: InputOptions) -> Header | None:
    """None for a list of paths. A pipe is read no further than its first row."""
    readings, again = tee(islice(_readings(lines, manifest), _MOST_TITLE_LINES + 1))
    return _above_media(readings, manifest, options) or _by_names(again, manifest, options)


def _readings(lines: Iterator[Line], manifest: Manifest) -> Readings:
    delimiters = _DELIMITERS if manifest.ending != "tsv" else "\t,;|"
    titled = False
    for number, text in lines:
        if not isinstance(text, str) or not text.strip(" \t\r\n,;"):
            continue
        text = text.rstrip("\r\n")[:_LONGEST_HEADER]
        if not titled and (hint := _EXCEL_HINT.fullmatch(text)):
            delimiters = hint[1]
            continue
        yield text, [Header(number, mark, _cells(text, mark), titled) for mark in delimiters]
        titled = True


def _above_media(readings: Readings, manifest: Manifest, options: InputOptions) -> Header | None:
    """The line whose media column really has media under it, as `File,export.csv` above a table has not."""
    candidates: list[tuple[Header, list[int]]] = []
    for _, splits in readings:
        for header, places in candidates:
            row = next(split.cells for split in splits if split.delimiter == header.delimiter)
            fits = not "".join(row[len(header.cells) :]).strip()
            if fits and any(looks_like_media(row[place]) for place in places if place < len(row)):
                return header
        widest = max(splits, key=lambda split: len(split.cells))
        places = [place for place, cell in enumerate(widest.cells) if names_media(cell, options)]
        if places and widest.width > 1 and not any(map(looks_like_media, widest.cells)):
            candidates.append((widest, places))
        elif manifest.streamed:
            break
    return None


def _by_names(readings: Readings, manifest: Manifest, options: InputOptions) -> Header | None:
    above: list[Header] = []
    lone: Header | None = None  # one known name alone may yet be a title, such as "Photos"
    for text, splits in readings:
        if any(looks_like_media(cell) for split in splits for cell in split.cells):
            return lone or _without_known_name(text, splits, above, manifest)
        known = [split for split in splits if any(is_known(cell, options) for cell in split.cells)]
        if known:
            header = max(known, key=lambda split: len(split.cells))
            if header.width > 1:
                return header
            lone = header if lone is None or not _is_text(lone) else lone
        elif lone is not None and (manifest.streamed or _is_text(lone)):
            return lone
        elif lone is None and not above and not _is_table(manifest) and _exists(text, manifest):
            return None
        above.append(max(splits, key=lambda split: len(split.cells)))
    return lone or _likeliest(above, manifest)


def _cells(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter))
    if any(cell.lstrip().startswith('"') for cell in cells):
        return [" " + cell for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    return cells


def _is_text(header: Header) -> bool:
    return "".join(header.cells).strip().lower() in ("prompt", "question", "text")


def _is_table(manifest: Manifest) -> bool:
    return manifest.ending in ("csv", "tsv")


def _exists(text: str, manifest: Manifest) -> bool:
    return os.path.lexists(os.path.join(manifest.root, text))


def _without_known_name(
    text: str, splits: list[Header], above: list[Header], manifest: Manifest
) -> Header | None:
    """The rows have begun, and no header was recognised."""
    row = max(splits, key=lambda split: len(split.cells))
    for line in reversed(above):
        if (line.delimiter, len(line.cells)) == (row.delimiter, len(row.cells)) and (
            row.width > 1 or _is_table(manifest)
        ):
            return line
    whole = text.strip().strip('"')
    one_name = (extension(whole) in KINDS or is_url(whole)) and not _is_table(manifest)
    if one_name or row.width == 1 or whole[:5].lower() == "data:" or _exists(whole, manifest):
        return None
    if above:
        return _likeliest(above, manifest)
    raise VlmbatchError(
        f"{manifest.name} has several columns but no header; add a first line that names them, "
        "such as image,label."
    )


def _likeliest(lines: list[Header], manifest: Manifest) -> Header | None:
    """The header, where no name is known. It is only used to say which columns there are."""
    widest = max(lines, key=lambda line: line.width, default=None)
    return widest if widest and (widest.width > 1 or _is_table(manifest)) else None
