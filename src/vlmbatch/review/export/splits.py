"""Which rows of a training set are held out for validation."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from vlmbatch.review.rows import ReviewRow, manifest_of


class Split:
    """Splits by a hash of the id, so that new rows move no old one. A file's rows stay together."""

    def __init__(
        self, rows: Iterable[tuple[ReviewRow, Sequence[str]]], fraction: float, seed: int | None
    ) -> None:
        """Each row comes with the classes that must occur in both parts, if any."""
        self._draws: dict[object, float] = {}
        classes: dict[str, set[object]] = defaultdict(set)
        for row, names in rows:
            digest = hashlib.sha256(f"{seed or 0} {row.stored_id}".encode()).digest()
            self._draws.setdefault(_file_of(row), int.from_bytes(digest[:6]) / 2**48)
            for name in names or [""]:
                classes[name].add(_file_of(row))
        self._held_out = {file for file, draw in self._draws.items() if draw < fraction}
        for files in classes.values() if fraction else ():
            self._held_out.add(min(files, key=self._draws.__getitem__))
        for files in classes.values():  # training comes first, where a class has only one file
            self._held_out.discard(max(files, key=self._draws.__getitem__))

    def is_held_out(self, row: ReviewRow) -> bool:
        return _file_of(row) in self._held_out


def _file_of(row: ReviewRow) -> object:
    source = row.get("source")
    return source if source and not manifest_of(source) else (source, row.stored_id)
