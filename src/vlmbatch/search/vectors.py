"""The vectors of a collection: those of an `embed` result, or ones that are made and kept for its media."""

import fcntl
import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vlmbatch import files
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.options import OutputOptions
from vlmbatch.results.formats import is_parquet
from vlmbatch.run.job import Job
from vlmbatch.search.pixels import EmbedWithThumbnail
from vlmbatch.store import ResultFile, journal, open_results

log = logging.getLogger("vlmbatch")

_PLACE_COLUMNS = ("id", "source", "start", "end", "page")
_ROWS_AT_ONCE = 8192
_UNUSED_SECONDS = 180 * 24 * 3600  # after which kept vectors are deleted


class Vectors:
    """The rows of a result file that have an embedding."""

    def __init__(self, results: ResultFile, is_empty: bool = False) -> None:
        self.results, self._is_empty = results, is_empty
        self.places = pa.schema(field for field in results.schema if field.name in _PLACE_COLUMNS)

    def batches(self, *more: str) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Gives where some rows are from, with `more` columns, and their vectors."""
        if self._is_empty or "embedding" not in self.results.schema.names:
            return
        for table in self._tables([*self.places.names, *more, "embedding"]):
            table = table.filter(pc.is_valid(table["embedding"]))
            if len(table):
                numbers = pc.list_flatten(table["embedding"]).to_numpy().astype(np.float32, copy=False)
                yield table.drop_columns("embedding"), numbers.reshape(len(table), -1)

    def _tables(self, names: list[str]) -> Iterator[pa.Table]:
        if is_parquet(self.results.path):
            with pq.ParquetFile(self.results.path) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names):
                    yield pa.table(batch)
            return
        rows, schema = self.results.rows(names), pa.schema(map(self.results.schema.field, names))
        while some := list(islice(rows, _ROWS_AT_ONCE // 8)):
            yield pa.Table.from_pylist(some, schema)


def given_vectors(inputs: Sequence[str]) -> Vectors | None:
    """Returns None unless the input is a result with embeddings. Any other table is a manifest."""
    found = []
    for name in inputs:
        if Path(name).suffix.lower() in (".jsonl", ".parquet") and os.path.isfile(name):
            with suppress(VlmbatchError):
                if {"embedding", "error_kind"} <= set((results := open_results(name)).schema.names):
                    found.append(Vectors(results))
    if found and len(inputs) > 1:
        raise UsageError(f"{found[0].results.path} holds embeddings, so give it alone; `merge` joins shards.")
    return found[0] if found else None


@contextmanager
def kept_vectors(job: Job, embed: Callable[[Job], object]) -> Iterator[Vectors]:
    """Runs `embed` into a file in the cache, so that only what is new or changed is encoded.

    The job's model is resolved. Each set of inputs, read in one way by one model, has a file of its own.
    """
    places = [os.path.abspath(name) if "://" not in name else name for name in job.run.inputs or ["."]]
    identity = [places, repr(job.input), job.settings().values]
    job = replace(job, task=EmbedWithThumbnail())
    name = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:24] + ".parquet"
    with ExitStack() as stack:
        path = files.cache_folder() / "vectors" / name
        try:
            _claim(path, stack)
        except OSError as error:
            log.warning(f"The vectors cannot be kept in {path.parent}: {error.strerror}.")
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
        embed(replace(job, output=OutputOptions(path, prune=True, progress=job.output.progress)))
        # A run without inputs prunes nothing, so the file then has the rows of the one before.
        inputs = journal.read_notes(journal.path_for(path)).inputs or {}
        yield Vectors(open_results(path), is_empty=not inputs.get("count"))


def _claim(path: Path, stack: ExitStack) -> None:
    """Keeps other searches from the file until it has been read, and deletes files that are long unused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context(open(path.with_suffix(".lock"), "w"))  # noqa: SIM115
    os.utime(lock.fileno())
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.info("Waiting for another search of the same inputs.")
        fcntl.flock(lock, fcntl.LOCK_EX)
    for other in path.parent.glob("*.lock"):
        if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
            for stale in path.parent.glob(f"{other.stem}.*"):
                stale.unlink(missing_ok=True)
