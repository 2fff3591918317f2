"""Which rows of a training set are held out for validation."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from vlmbatch.inputs.inline import manifest_of
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.rows import ReviewRow


def held_out(job: ExportJob, rows: Iterable[tuple[ReviewRow, Sequence[str]]]) -> set[object]:
    """Chooses files by a hash of the id, so that new rows move no old one. `file_of` gives a row's.

    Each row comes with the classes that must occur in both parts, if any.
    """
    draws: dict[object, float] = {}
    classes: dict[str, set[object]] = defaultdict(set)
    for row, names in rows if job.val_fraction else ():
        digest = hashlib.sha256(f"{job.options.seed or 0} {row.stored_id}".encode()).digest()
        draws.setdefault(file_of(row), int.from_bytes(digest[:6]) / 2**48)
        for name in names or [""]:
            classes[name].add(file_of(row))
    chosen = {file for file, draw in draws.items() if draw < job.val_fraction}
    chosen |= {min(files, key=draws.__getitem__) for files in classes.values()}
    # Training comes first, where a class has only one file.
    return chosen - {max(files, key=draws.__getitem__) for files in classes.values()}


def file_of(row: ReviewRow) -> object:
    """Gives a key that the rows about one file share."""
    source = row.get("source")
    return source if source and not manifest_of(source) else (source, row.stored_id)
