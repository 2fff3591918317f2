"""Media that lies inside a manifest. Results do not copy it, so it is looked up there again."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs import open_inputs
from vlmbatch.inputs.names import is_url
from vlmbatch.options import InputOptions
from vlmbatch.results.schema import carried_names
from vlmbatch.rows import Media, Record, Row
from vlmbatch.store.reader import ResultFile

_MANIFEST = re.compile(
    r"(.*?\.(?:csv|tsv|txt|lst|list|json|jsonl|ndjson|parquet|pq)(?:\.gz)?$)|(.*?\.(?:tar|tar\.gz|tgz))(?:#|$)",
    re.IGNORECASE | re.DOTALL,
)


def is_manifest(source: str) -> bool:
    return _MANIFEST.match(source) is not None and not is_url(source)


class InlineMedia:
    """Quick while rows are asked for in input order. It finds nothing rather than another row's media."""

    def __init__(self, results: ResultFile) -> None:
        self._columns = set(results.schema.names)
        self._written = os.path.getmtime(results.path)
        self._stack = ExitStack()
        self._path: str | None = None
        self._dataset: Iterable[Row] = ()
        self._places: dict[tuple[str | None, str], int | None] = {}  # None where two rows look alike
        self._rows: Iterator[Row] = iter(())
        self._place = -1
        self._row = Row("")

    def close(self) -> None:
        self._stack.close()

    def find(self, row: Record) -> Media:
        match = _MANIFEST.match(row["source"])
        assert match
        if (path := match[1] or match[2]) != self._path:
            self._open(path)
        place = self._places.get((row["source"], row["id"]))
        if place is None:
            raise RowError("not_found", f"Its inline data cannot be found again in {path}.")
        if place < self._place:
            self._rows, self._place = iter(self._dataset), -1
        while self._place < place:
            self._row, self._place = next(self._rows), self._place + 1
        return self._row.media[0]

    def _open(self, path: str) -> None:
        self.close()
        self._path, self._places = path, {}
        if not os.path.isfile(path) or os.path.getmtime(path) > self._written:
            return  # rows may have moved since the run
        try:
            dataset = self._stack.enter_context(open_inputs([path], InputOptions()))
            if not self._columns.issuperset(carried_names(dataset.schema.names).values()):
                return  # the run took its ids or its media from other columns than we would
            places: dict[tuple[str | None, str], int | None] = {}
            for place, row in enumerate(dataset):
                places[row.source, row.id] = (
                    None if (row.source, row.id) in places or not row.media else place
                )
        except VlmbatchError:
            return
        self._dataset, self._rows, self._place, self._places = dataset, iter(dataset), -1, places
