"""What is checked before the model loads, and the check of labels against known ones."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.inputs import Dataset
from vlmbatch.inputs.columns import find_column
from vlmbatch.job.sinks import wanted_settings
from vlmbatch.job.spec import Job
from vlmbatch.results import formats
from vlmbatch.rows import Record, Row
from vlmbatch.store import journal
from vlmbatch.store.store import Store


def check_paths(job: Job, dataset: Dataset) -> None:
    """A run must not write what it, or the next one, would read."""
    if (output := job.output) is not None:
        same = (path for path in job.also_reads if os.path.realpath(path) == os.path.realpath(output))
        if dataset.covers(output) or any(same):
            raise UsageError(f"The output {output} is also an input; name another file.")
    for folder in job.draws_in:
        if dataset.covers(folder / "drawn.jpg"):
            raise UsageError(f"The images drawn in {folder} would become inputs; name a folder outside them.")


def check_output(output: Path, job: Job) -> None:
    """Raises what a real run would, and leaves nothing behind."""
    formats.check_name(output)
    if output.exists() or journal.path_for(output).exists():
        Store(output, wanted_settings(job), job.overwrite).close()


def check_columns(job: Job, names: Sequence[str]) -> None:
    job.task.check_columns(names)
    if job.truth_column is not None and find_column(names, job.truth_column) is None:
        has = f"it has {', '.join(names)}" if names else "that needs a manifest"
        raise UsageError(f"The input has no column {job.truth_column!r} for --truth-column; {has}.")


def expects_video(job: Job, dataset: Dataset, first: Row) -> bool:
    """A pipe cannot be scanned, so its first row and the flags must tell."""
    if not dataset.streamed:
        return dataset.has_video
    flags = (job.media.frames, job.media.fps, job.media.segment)
    return job.reading.media != "image" or any(flags) or any(media.kind == "video" for media in first.media)


class Truth:
    """Thread-safe."""

    def __init__(self, column: str) -> None:
        from vlmbatch.tasks.accuracy import Accuracy

        self._column, self._accuracy, self._lock = column, Accuracy(), threading.Lock()

    def add(self, row: Row, records: list[Record]) -> None:
        with self._lock:
            for record in records:
                if record["error"] is None:
                    self._accuracy.add(row.cell(self._column), record.get("labels", record.get("label")))

    def lines(self) -> list[str]:
        return list(self._accuracy.lines())
