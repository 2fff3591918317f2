"""The result file of `search` or `duplicates`. It is written whole, as there is nothing to resume."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from vlmbatch import files
from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.results import formats
from vlmbatch.results.values import json_line
from vlmbatch.rows import Record
from vlmbatch.store import journal, open_results

_OWN_COLUMN = {"search": "query", "duplicates": "group"}
_PLACES = {"page": pa.int64(), "start": pa.float64(), "end": pa.float64()}
_OPTIONAL = {"duplicates": ("keep", "width", "height", "bytes", "corrected", "original")}


def hits_table(hits: list[Record], places: Collection[str]) -> pa.Table:
    """`places` names the columns that say which page or segment a hit is."""
    columns = dict.fromkeys(("query", "id", "source"), pa.string()) | {"score": pa.float64()}
    columns |= {name: _PLACES[name] for name in places if name in _PLACES}
    return pa.Table.from_pylist([hit | {"id": str(hit["id"])} for hit in hits], pa.schema(columns))


def check_output(path: Path, task: str, overwrite: bool, inputs: Sequence[str]) -> None:
    """An earlier result of the same command may be replaced, and anything else only with `overwrite`."""
    formats.check_name(path)
    if files.file_id(path) in map(files.file_id, inputs):
        raise UsageError(f"The output {path} is also an input; name another file.")
    if journal.path_for(path).exists():
        raise VlmbatchError(f"{path} is the output of a task, with its journal beside it; name another file.")
    if overwrite or not path.exists() or not path.stat().st_size:
        return
    with suppress(VlmbatchError):
        names = set(open_results(path).schema.names) - {"start", "end", "page", *_OPTIONAL.get(task, ())}
        if names == {_OWN_COLUMN[task], "id", "source", "score"}:
            return
    raise VlmbatchError(f"{path} exists, and is no result of {task}; name another file, or add --overwrite.")


def write_output(table: pa.Table, path: Path, task: str) -> None:
    rows = table.to_pylist()
    try:
        (target := Path(os.path.realpath(path))).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as file:
            if formats.is_parquet(path):
                formats.write_parquet(file, [rows], table.schema, {"format": 1, "settings": {"task": task}})
            else:
                file.writelines(map(json_line, rows))
    except OSError as error:
        raise VlmbatchError(f"Cannot write {path}: {error.strerror or describe(error)}.") from error
