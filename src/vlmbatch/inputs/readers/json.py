"""JSON manifests: a row on each line, the items of an array, or objects that span lines."""

import json
import re
import shlex
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs import limits
from vlmbatch.inputs.columns import ColumnRoles, is_inline, is_known, lift_nested, name_in
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.table import ManifestSource, PlacedRecord, drop_uncarried
from vlmbatch.inputs.text import COMMENT_MARKS, too_long
from vlmbatch.inputs.values import JsonColumns, json_text, without_surrogates
from vlmbatch.rows import Record, Row

# Not ijson, which refuses the NaN and the large integers that Python and pandas write.
_decode = json.JSONDecoder().raw_decode
_BETWEEN_ITEMS = re.compile(r"(?:[\s,\ufeff]+|(?:```|#|//)[^\r\n]*[\r\n])*+")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MOST_ERRORS_FIRST = 100  # lines of a pipe to wait through for a row that shows the columns


class _EscapedRecord(dict[str, Any]):
    """A record whose text may hold half a surrogate pair. Only these are searched for one."""

    __slots__ = ()


class JsonSource(ManifestSource):
    """A file is scanned whole for its types. A pipe's come from its first row."""

    def __init__(self, manifest: Manifest, read: Callable[[Manifest], Iterator[PlacedRecord]]) -> None:
        super().__init__(manifest)
        self._read = read
        self._json = JsonColumns()
        if self.streamed:
            self._start_stream()
        else:
            self._scan_file()

    def records(self) -> Iterator[PlacedRecord]:
        records, options = self._read(self.manifest), self.manifest.options
        if options.image_column is None and options.id_column is None:
            return records
        return (
            (place, lift_nested(one, options) if isinstance(one, dict) else one) for place, one in records
        )

    def carry(self, row: Row, roles: ColumnRoles) -> None:
        cells = row.cells = _carried(row.cells, roles)
        self._json.convert(cells)
        if self.streamed:
            if misfits := self._json.misfits(cells):
                row.extra = json_text({name: cells.pop(name) for name in misfits})
                if len(self.late_columns) < limits.JSON_COLUMNS:
                    self.late_columns.update(misfits)
        elif self._json.is_full and (error := self._json.drop_excess(cells)):
            self.fail(row, error)

    def _scan_file(self) -> None:
        sample: Record = {}
        with_media: ColumnRoles | None = None
        previous: ColumnRoles | None = None
        for record, roles in self.scan():
            if roles is not previous and len(sample) < limits.JSON_COLUMNS:  # its keys may be new
                sample |= {name: value for name, value in record.items() if name not in sample}
            previous, with_media = roles, with_media or (roles if roles.media else None)
            self._json.add(_carried(record, roles))
        self.columns = self._json.settle(pa.null())
        self.wide_integers = self._json.wide_integers()
        if sample:
            roles = ColumnRoles(list(sample), self.manifest.options)
            if self.total == 1 and not roles.is_result:
                self._refuse_wrapper(sample, roles)
            roles.unused = with_media.unused if with_media else []  # rows may each use another name
            self.check(without_surrogates(sample), roles)

    def _refuse_wrapper(self, record: Record, roles: ColumnRoles) -> None:
        """Refuse one object with the rows somewhere inside it, as web APIs and COCO's annotations have."""
        firsts = {name: cell[0] if isinstance(cell, list) and cell else cell for name, cell in record.items()}
        if any(name_in(firsts[column.name]) or is_inline(firsts[column.name]) for column in roles.media):
            return
        for name, first in firsts.items():
            is_list = isinstance(record[name], list) and isinstance(first, dict)
            if is_list and not roles.text and any(is_known(key, self.manifest.options) for key in first):
                query = shlex.quote(f".[{json.dumps(name)}][]")
                raise VlmbatchError(
                    f"{self.manifest.name} is one object, with its rows under {name!r}; "
                    f"take them out with: jq -c {query}"
                )

    def _start_stream(self) -> None:
        self.streamed = self.has_video = False  # until there is a row
        for _, record in islice(self.records(), _MOST_ERRORS_FIRST):
            self.streamed = self.has_video = True
            if not isinstance(record, RowError):
                self.places = (roles := self.roles_of(record)).places
                self._json.add(_carried(record, roles))
                break
        self.columns = self._json.settle(pa.string())
        self.wide_integers = frozenset(self.columns)


def _carried(record: Record, roles: ColumnRoles) -> Record:
    drop_uncarried(record, roles)
    return without_surrogates(record) if type(record) is _EscapedRecord else record


def json_lines(manifest: Manifest) -> Iterator[PlacedRecord]:
    for number, text in manifest.lines():
        if isinstance(text, RowError):
            yield f"line {number}", text
        elif (text := text.strip()) and not text.startswith(COMMENT_MARKS):
            # Lines that were cut out of an array still end with its commas.
            yield f"line {number}", _as_record(parse_value(text.removesuffix(",")), text)


def json_items(manifest: Manifest) -> Iterator[PlacedRecord]:
    """Read arrays, or objects that follow one another as `jq` prints them. A broken item is the last."""
    texts = manifest.texts()
    text, at, line, number = "", 0, 1, 1
    inside = ended = False
    try:
        while True:
            start = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            mark = text[at : at + 1]
            if mark == "]" or (mark == "[" and not inside):
                inside, at = mark == "[", at + 1
                continue
            if ended and not mark:
                break
            try:
                value, end = _decode(text, at)
                if not ended and isinstance(value, int | float) and len(text) - end < 3:
                    raise json.JSONDecodeError("The number may go on", text, end)
            except json.JSONDecodeError as error:
                rest = text[error.pos :]
                if ended or "\n" in rest or (len(rest) > 1024 and not error.msg.startswith("Unterminated")):
                    raise
                if len(text) - at > limits.LINE_BYTES:
                    raise too_long() from error
                # Doubling what a file has read keeps a long item from being parsed many times.
                more = _read_more(texts, 1 if manifest.pipe is not None else len(text) - at)
                text, at, ended = text[at:] + (more or "\n"), 0, not more
                continue
            item = text[at:end]
            yield f"line {line}, item {number}", _as_record(_within_depth(value, item), item)
            line, at, number = line + item.count("\n"), end, number + 1
        if inside:
            raise RowError("manifest", "the array is cut off here, without its closing ]")
    except (RowError, ValueError, RecursionError) as error:
        cause = _as_row_error(error)
        yield f"line {line}, item {number}", RowError(cause.kind, f"{cause}, so nothing after it is read")


def _read_more(texts: Iterator[str], size: int) -> str:
    """Read at least `size` characters, and on to where an item may end."""
    parts, total = [], 0
    for text in texts:
        parts.append(text)
        total += len(text)
        if total > limits.LINE_BYTES or (total >= size and any(mark in text for mark in '}]"')):
            break
    return "".join(parts)


def parse_value(text: str) -> Any:
    """Return the JSON value of a text with no space around it, or the RowError that says why it has none."""
    try:
        value, end = _decode(text)  # twice as fast as `json.loads`
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except (ValueError, RecursionError) as error:
        return _as_row_error(error)
    return value if len(text) <= 2 * limits.JSON_DEPTH else _within_depth(value, text)


def _as_record(value: Any, text: str) -> Record | RowError:
    if isinstance(value, dict):
        return _EscapedRecord(value) if "\\u" in text and _SURROGATE.search(text) else value
    if isinstance(value, str):
        return _as_record({"path": value}, text)
    if isinstance(value, RowError):
        return value
    return RowError("manifest", f"expected a JSON object, found {json.dumps(value):.40}")


def _as_row_error(error: Exception) -> RowError:
    if isinstance(error, RecursionError):
        return RowError(
            "too_large", f"the JSON is nested deeper than the limit of {limits.JSON_DEPTH} levels"
        )
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return RowError("manifest", f"not valid JSON ({cause})")
    return error if isinstance(error, RowError) else RowError("too_large", "a number has too many digits")


def _within_depth(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") <= limits.JSON_DEPTH:
        return value
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        parts = (part for one in level for part in (one.values() if isinstance(one, dict) else one))
        level = [part for part in parts if isinstance(part, dict | list)]
    return _as_row_error(RecursionError()) if level else value
