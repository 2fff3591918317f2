"""The vectors of a collection: those of an `embed` result, or ones that are made and kept for its media."""

import fcntl
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmbatch import cache, files
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.models.encoders import DualEncoder
from vlmbatch.models.prompter import PreparedMedia, Preprocessor
from vlmbatch.options import OutputOptions
from vlmbatch.run.job import Job
from vlmbatch.search.given import GivenResult
from vlmbatch.store import journal, open_results
from vlmbatch.store.migrate import read_journal
from vlmbatch.tasks.base import Sample, Work
from vlmbatch.tasks.embed import Embed
from vlmbatch.tasks.vectors import unit

log = logging.getLogger("vlmbatch")

_PARTS, _PART_TYPE = "part_embeddings", "<f2"  # a column that only kept vectors have
_CLOSE_SECONDS = 1.5


class Batch(NamedTuple):
    """Some rows. Each has its own vector, and after it those of its frames or images, if they are known."""

    places: pa.Table  # where the rows are from
    vectors: np.ndarray
    starts: np.ndarray  # of each row's vectors
    is_mean: np.ndarray  # marks the vectors of videos whose frames' are not known


class Vectors:
    """The rows of a result file that have an embedding."""

    def __init__(self, given: GivenResult, is_empty: bool = False) -> None:
        self.results, self._given, self._is_empty = given.file, given, is_empty
        self.places = given.places

    def batches(self) -> Iterator[Batch]:
        schema = self.results.schema
        if self._is_empty or "embedding" not in schema.names:
            return
        optional = [name for name in ("frame_times", _PARTS) if name in schema.names]
        for table in self._given.tables([*self.places, *optional, "embedding"]):
            if len(table := table.filter(pc.is_valid(table["embedding"]))):
                yield _batch(table, table.drop_columns(["embedding", *optional]))


class EmbedWithParts(Embed):
    """Also keeps the vector of each frame or image, as their mean hides what only some of them show."""

    def columns(self, model: Preprocessor | None) -> list[pa.Field]:
        return [*super().columns(model), pa.field(_PARTS, pa.binary())]

    def work(self, sample: Sample[PreparedMedia, None], model: Preprocessor) -> Work[None]:
        yield from super().work(sample, model)
        if isinstance(model, DualEncoder) and len(sample.pooled) > 1:
            parts = _steadied(np.array(sample.pooled), sample.record.get("frame_times") or [])
            sample.record[_PARTS] = parts.astype(_PART_TYPE).tobytes()


def _steadied(vectors: np.ndarray, times: Sequence[float]) -> np.ndarray:
    """Averages each two frames that are close in time, as one alone can look like something by chance."""
    if len(times) != len(vectors):
        return vectors
    is_pair = np.diff(times) <= _CLOSE_SECONDS
    is_alone = ~(np.append(is_pair, False) | np.append(False, is_pair))
    return unit(np.vstack([(vectors[:-1] + vectors[1:])[is_pair], vectors[is_alone]]))


def _batch(table: pa.Table, places: pa.Table) -> Batch:
    numbers = pc.list_flatten(table["embedding"]).to_numpy().astype(np.float32, copy=False)
    vectors, is_mean = numbers.reshape(len(table), -1), np.zeros(len(table), bool)
    if "frame_times" in table.column_names:
        is_mean = pc.list_value_length(table["frame_times"]).fill_null(0).to_numpy() > 1
    if _PARTS not in table.column_names or table[_PARTS].null_count == len(table):
        return Batch(places, vectors, np.arange(len(table)), is_mean)
    own = [
        np.vstack([vector, np.frombuffer(parts or b"", _PART_TYPE).reshape(-1, len(vector))])
        for vector, parts in zip(vectors, table[_PARTS].to_pylist(), strict=True)
    ]
    counts = np.array([len(one) for one in own])
    return Batch(places, np.vstack(own), counts.cumsum() - counts, np.repeat(is_mean & (counts == 1), counts))


def given_vectors(given: Sequence[GivenResult | None]) -> Vectors | None:
    """Returns None unless the input is a result with embeddings. Of any other, the pictures are encoded."""
    found = [Vectors(one) for one in given if one and one.has_vectors]
    if found and len(given) > 1:
        raise UsageError(f"{found[0].results.path} holds embeddings, so give it alone; `merge` joins shards.")
    return found[0] if found else None


@contextmanager
def kept_vectors(job: Job, embed: Callable[[Job], object]) -> Iterator[Vectors]:
    """Runs `embed` into a file in the cache, so that only what is new or changed is encoded.

    The job's model is resolved. Each set of inputs, read in one way by one model, has a file of its own.
    """
    places = [os.path.abspath(name) if "://" not in name else name for name in job.run.inputs or ["."]]
    identity = [
        places,
        {one.name: getattr(job.input, one.name) for one in job.input.declared()},
        job.settings().published,
    ]
    job = replace(job, steps=(replace(job.steps[0], task=EmbedWithParts()),))
    name = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:24] + ".parquet"
    with ExitStack() as stack:
        try:
            _claim(path := files.cache_folder("vectors") / name, stack)
            _drop_damaged(path)
        except OSError as error:
            log.warning(f"The vectors cannot be kept: {error.strerror}.")
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
        embed(replace(job, output=OutputOptions(path, prune=True, progress=job.output.progress)))
        # A run without inputs prunes nothing, so the file then has the rows of the one before.
        results = open_results(path)
        yield Vectors(GivenResult(results), is_empty=not (results.journal and results.journal.notes.present))


def _claim(path: Path, stack: ExitStack) -> None:
    """Keeps other searches from the file until it has been read, and deletes files that are long unused."""
    lock = stack.enter_context(open(path.with_suffix(".lock"), "w"))  # noqa: SIM115
    os.utime(lock.fileno())
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.info("Waiting for another search of the same inputs.")
        fcntl.flock(lock, fcntl.LOCK_EX)
    cache.drop_unused(path.parent)


def _drop_damaged(path: Path) -> None:
    """A run refuses an output that has changed, which here holds nobody's work."""
    known = None
    with suppress(VlmbatchError), read_journal(path) as kept:
        if kept.notes.settings and kept.query("PRAGMA quick_check(1)") == [("ok",)]:
            known = {one["sha256"] for one in kept.notes.outputs}
    if known is None:
        path.unlink(missing_ok=True)
        journal.path_for(path).unlink(missing_ok=True)
    elif not path.exists() or files.signature(path)["sha256"] not in known:
        path.write_bytes(b"")  # which the run fills from the journal, with nothing encoded again
