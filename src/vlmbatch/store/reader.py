"""Reading an output back: JSONL and Parquet alike, never whole."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.readers import first_bytes, is_parquet
from vlmbatch.inputs.values import JsonColumns, without_surrogates
from vlmbatch.options import InputOptions
from vlmbatch.results.formats import METADATA_KEY
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record
from vlmbatch.store import journal

log = logging.getLogger("vlmbatch")

# Any task can add `embedding`, so it comes last.
_TASK_OF_COLUMN = {
    "caption": "caption",
    "scores": "classify",
    "label": "classify",
    "labels": "classify",
    "answers": "ask",
    "data": "ask",
    "boxes": "localize",
    "embedding": "embed",
}


class ResultFile:
    """The output of a run. `settings` is None for a file that has none, such as saved stdout."""

    def __init__(self, path: Path, settings: Record | None) -> None:
        self.path = path
        self.settings = settings

    @property
    def task(self) -> str | None:
        if self.settings is not None:
            return self.settings.get("task")
        return next((task for name, task in _TASK_OF_COLUMN.items() if name in self.schema.names), None)

    @cached_property
    def schema(self) -> pa.Schema:
        raise NotImplementedError

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        """Yield each row's `columns`, or all, as JSON holds them: ISO 8601 times, bytes as base64."""
        raise NotImplementedError


def open_results(path: str | os.PathLike[str]) -> ResultFile:
    path = Path(path)
    if not path.is_file():
        cause = "is not an ordinary file" if path.exists() else "does not exist"
        raise VlmbatchError(f"{path} {cause}; name the .jsonl or .parquet file of a run.")
    if is_parquet(first_bytes(Manifest.from_path(str(path), InputOptions(), []))):
        return _ParquetResults(path)
    return _JsonlResults(path)


class _ParquetResults(ResultFile):
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        try:
            with open(path, "rb") as file:
                schema = pq.read_schema(file)
            about = json.loads((schema.metadata or {}).get(METADATA_KEY, "{}"))
        except (OSError, ValueError, pa.ArrowException) as error:
            raise VlmbatchError(f"Cannot read {path}: {describe(error)}.") from error
        journal.check_format(about.get("format", 0), path)
        if "id" not in schema.names:
            raise VlmbatchError(f"{path} has no column id, so it is not the output of a run.")
        super().__init__(path, about.get("settings"))
        self.schema = schema.remove_metadata()

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        import pyarrow.parquet as pq

        encode = encoder(self.schema)
        try:
            with open(self.path, "rb") as file:
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                for batch in parquet.iter_batches(512, columns=columns, use_threads=False):
                    yield from map(encode, batch.to_pylist())
        except (OSError, ValueError, pa.ArrowException) as error:
            raise VlmbatchError(f"Cannot read {self.path}: {describe(error)}.") from error


class _JsonlResults(ResultFile):
    def __init__(self, path: Path) -> None:
        self._notes = journal.read_notes(journal.path_for(path))
        self._warned = False
        super().__init__(path, self._notes.settings.values if self._notes.settings else None)
        next(self._records(), None)

    @cached_property
    def schema(self) -> pa.Schema:
        written = files.find_signature(self.path, self._notes.outputs)
        if written is not None and "schema" in written:
            return journal.read_schema(written["schema"])
        columns = JsonColumns(limit=math.inf)
        for record in self._records():
            columns.add(record)
        return pa.schema(columns.settle(pa.string()))

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[Record]:
        names = self.schema.names if columns is None else columns
        return ({name: record.get(name) for name in names} for record in self._records())

    def _records(self) -> Iterator[Record]:
        for number, line in Manifest.from_path(str(self.path), InputOptions(), []).lines():
            place = f"{self.path}, line {number}"
            if not isinstance(line, str):
                raise VlmbatchError(f"{place}: {line}.")
            if not line.strip("\x1a \t\r\n"):
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                if number > 1 and not line.endswith(("\n", "\r")):
                    self._warn_once(f"{place} is cut off, and is left out.")
                    return
                raise VlmbatchError(f"{place} is not JSON; results have one object on each line.") from error
            if not isinstance(record, dict) or "id" not in record:
                raise VlmbatchError(f"{place} has no id, so it is not the output of a run.")
            yield without_surrogates(record) if "\\ud" in line or "\\uD" in line else record

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            log.warning(message)
        self._warned = True
