"""The rows of a result, as inputs. Each is about the file, the page or the segment that it was about."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vlmbatch.errors import RowError
from vlmbatch.inputs.columns import ColumnRoles, is_blank, items_of, name_in
from vlmbatch.inputs.inline import InlineMedia, manifest_of
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import is_url, shown, unescaped
from vlmbatch.inputs.table import ManifestRow, kind_in, locate, require_text
from vlmbatch.options import InputOptions
from vlmbatch.rows import Media, MediaKind, Record, Row, find_column


class ResultRow(ManifestRow):
    __slots__ = ()

    def cell(self, name: str) -> Any:
        found = find_column(self.place, name) if name not in self.cells else None
        return self.place[found] if found else super().cell(name)

    def check_cells(self, used_cells: Callable[[Row], Record]) -> None:
        """A prompt with a hole where a result should be would get an answer to another question."""
        if not is_blank(error := self.cells.get("error")):
            for name in (name for name, value in used_cells(self).items() if is_blank(value)):
                raise RowError("manifest", f"It has no {name}, as it failed in the earlier run: {error}")


class ResultReader:
    """For the rows of one manifest that have these `names`."""

    row_type = ResultRow

    def __init__(self, manifest: Manifest, names: list[str]) -> None:
        self._manifest = manifest
        self._inline = InlineMedia(names, os.path.getmtime(manifest.path) if manifest.path else time.time())
        # The manifest of the earlier run has left its own columns in the result.
        self._listed = ColumnRoles([name for name in names if name != "source"], InputOptions())

    def find_media(self, row: Row, roles: ColumnRoles) -> None:
        """Fills in the place, the media, the source and the stamp. The row's cells are its whole record."""
        record, source = row.cells, name_in(row.cells["source"])
        row.place = {name: _number(name, record[name]) for name in roles.places if name != "frame_times"}
        if not source.strip():
            return require_text(record, roles)
        if manifest_of(source) and record.get("error_kind") in ("manifest", "too_large"):
            raise RowError(record["error_kind"], f"the earlier run had: {str(record['error']).rstrip('.')}")
        if manifest_of(source):
            row.source, found = source, self._inline.find(source, str(record["id"]))
            if isinstance(found, RowError):
                row.error = found
            else:
                row.media, row.stamp = found.media, found.stamp
            return None
        is_video = row.place.get("end") is not None
        located = self._locate(record, unescaped(source), "video" if is_video else None)
        row.media, stamps = tuple(media for media, _ in located), [stamp for _, stamp in located]
        row.source, row.stamp = (
            shown(row.media[0].location or source),
            "|".join(stamps) if all(stamps) else "",
        )

    def _locate(self, record: Record, source: str, kind: MediaKind | None) -> list[tuple[Media, str]]:
        """`source` is only the first of a row's media. Its cell shows where the others' paths start."""
        options, root = self._manifest.options, self._manifest.root.rstrip("/") + "/"
        cells = self._listed.filled(record)
        named = [(name_in(item), column.kind) for column, cell in cells for item in items_of(column, cell)]
        start = _start_of(named[0][0], source) if named and all(name for name, _ in named) else None
        if start is None:  # as for a folder, in which the id is the path
            named = [(unescaped(str(record["id"])), None)]
            start = _start_of(named[0][0], source)
        if len(named) == 1:
            named = [(named[0][0] if start and options.root else source, kind or named[0][1])]
        elif start and not options.root:
            root = start
        return [locate(name, kind_in(name, own, options.media), root) for name, own in named]


def _start_of(name: str, source: str) -> str | None:
    """Gives a folder from which `name` leads to `source`. It is empty where any would do."""
    if name.strip() == source:
        return ""
    steps = os.path.normpath(name.strip().replace("\\", "/")).split("/")
    tail = "/" + "/".join(step for step in steps if step != "..")
    if is_url(source) or not source.endswith(tail):
        return None
    return source.removesuffix(tail) + "/" + "_/" * steps.count("..")


def _number(name: str, value: Any) -> float | None:
    """A table that has been through CSV or pandas has a page as text, or as a float."""
    if is_blank(value):
        return None
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)) and number >= (name == "page"):
            return int(number) if name == "page" else number
    raise RowError(
        "manifest", f"its {name} is {value!r:.60}, which is no {'page' if name == 'page' else 'time'}"
    )
