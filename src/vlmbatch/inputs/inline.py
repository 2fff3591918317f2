"""Finds again the media that a run read from inside a manifest or a shard."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.names import format_extension, is_url, unescaped
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row

_MANIFEST = re.compile(
    r"(.*?\.(?:csv|tsv|txt|lst|list|json|jsonl|ndjson|parquet|pq|xlsx)(?:\.gz)?$)"
    r"|(.*?\.(?:tar|tar\.gz|tgz))(?:#|$)",
    re.IGNORECASE | re.DOTALL,
)


def manifest_of(source: str) -> str | None:
    """Returns the path of the manifest or archive, if the source is media stored inside one."""
    match = None if is_url(source) else _MANIFEST.match(source)
    return match and (match[1] or match[2])


class InlineMedia:
    """For results with these `columns`, `written` at that time. It is fastest in input order.

    It never guesses between rows.
    """

    def __init__(self, columns: Collection[str], written: float) -> None:
        self._columns, self._written = {re.sub(r"\A(input_)+", "", name) for name in columns}, written
        self._stack = ExitStack()
        self._path: str | None = None
        self._dataset: Iterable[Row] = ()
        self._positions: dict[tuple[str | None, str], int | None] = {}  # None where two rows look alike
        self._rows: Iterator[Row] = iter(())
        self._position, self._row = -1, Row("")
        self._rows_before = 0  # in the earlier parts of its folder

    def close(self) -> None:
        self._stack.close()
        self._path = None

    def find(self, source: str, id: str) -> Row | RowError:
        if (path := unescaped(manifest_of(source) or source)) != self._path:
            self._open(path)
        if (position := self._position_of(source, id)) is None:
            return RowError("not_found", f"Its inline data cannot be found again in {manifest_of(source)}.")
        if position < self._position:
            self._rows, self._position = iter(self._dataset), -1
        while self._position < position:
            self._row, self._position = next(self._rows), self._position + 1
        return self._row

    def _position_of(self, source: str, id: str) -> int | None:
        """Rows without an id are numbered from the start of their file, or of its folder of parts."""
        own = self._positions.get((source, id))
        if not (self._rows_before and id.isdecimal()):
            return own
        if int(id) <= self._rows_before:
            self._rows_before = 0
            return own
        return self._positions.get((source, str(int(id) - self._rows_before))) if own is None else None

    def _open(self, path: str) -> None:
        from vlmbatch.inputs.dataset import open_inputs

        self.close()
        self._path, self._positions, self._rows_before = path, {}, 0
        if not os.path.isfile(path) or os.path.getmtime(path) > self._written:
            return  # rows may have moved since the run
        try:
            dataset = self._stack.enter_context(open_inputs([path], InputOptions()))
            if any(re.sub(r"\A(input_)+", "", name) not in self._columns for name in dataset.schema.names):
                return  # the run took its ids or its media from other columns than we would
            positions: dict[tuple[str | None, str], int | None] = {}
            for position, row in enumerate(dataset):
                is_unclear = (row.source, row.id) in positions or not row.media
                positions[row.source, row.id] = None if is_unclear else position
        except VlmbatchError:
            return
        self._dataset, self._rows, self._position, self._positions = dataset, iter(dataset), -1, positions
        if format_extension(path) in ("parquet", "pq"):
            self._rows_before = _rows_in_earlier_parts(path)


def _rows_in_earlier_parts(path: str) -> int:
    """Gives 0 for a file whose rows have ids."""
    import pyarrow.parquet as pq

    folder, count, schema = os.path.dirname(path), 0, pq.read_schema(path)
    for name in os.listdir(folder) if "id" not in map(str.lower, schema.names) else ():
        if name < os.path.basename(path) and format_extension(name) == format_extension(path):
            with suppress(OSError, pa.ArrowException), pq.ParquetFile(os.path.join(folder, name)) as part:
                count += part.metadata.num_rows if part.schema_arrow.names == schema.names else 0
    return count
