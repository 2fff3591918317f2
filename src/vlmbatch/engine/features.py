"""Encodes each distinct visual once: recent features are kept in memory, and all on disk if asked."""

import hashlib
import io
import logging
import sqlite3
import time
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vlmbatch.engine.plan import Plan
from vlmbatch.engine.requests import Features, Visual
from vlmbatch.engine.runner import Runner
from vlmbatch.errors import VlmbatchError, describe

_log = logging.getLogger("vlmbatch")
_OLDEST = "SELECT key FROM uses ORDER BY time LIMIT 1"
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, arrays BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS oldest ON uses (time);
"""


class DiskCache:
    """Past `size` bytes, the features used longest ago go. Trouble costs speed, never a row."""

    def __init__(self, folder: Path, size: int, model: str) -> None:
        self._path, self._size, self._model = folder / "features-1.sqlite", size, model
        self._warned = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._database = self._open()
        except (OSError, sqlite3.Error) as error:
            raise VlmbatchError(f"The cache folder {folder} cannot be used: {describe(error)}.") from error

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        key = self._key(key)
        try:
            found = self._database.execute("SELECT arrays FROM features WHERE key = ?", (key,)).fetchall()
            if not found:
                return None
            with np.load(io.BytesIO(found[0][0])) as archive:  # a zip file, so checksummed
                arrays = dict(archive)
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, OSError, EOFError) as error:
            self._warn(error)
            return None
        self._write(key, None)
        return arrays

    def put(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        if all(np.isfinite(array).all() for array in arrays.values()):
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, **arrays)
            self._write(self._key(key), buffer.getvalue())

    def close(self) -> None:
        self._database.close()

    def _open(self, is_retry: bool = False) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=30)
        try:
            database.executescript(_SCHEMA)
            # Not waiting for the disk risks only the cache in a power cut, and damage is noticed.
            database.execute("PRAGMA synchronous = OFF")
        except sqlite3.DatabaseError as error:
            database.close()
            if is_retry or isinstance(error, sqlite3.OperationalError):
                raise
            self._path.unlink(missing_ok=True)
            return self._open(is_retry=True)
        return database

    def _key(self, key: str) -> str:
        return hashlib.sha256(f"{self._model}\n{key}".encode()).hexdigest()

    def _write(self, key: str, arrays: bytes | None) -> None:
        try:
            with self._database as database:
                database.execute("REPLACE INTO uses VALUES (?, ?)", (key, time.time()))
                if arrays is not None:
                    database.execute("REPLACE INTO features VALUES (?, ?)", (key, arrays))
                while self._bytes() > self._size and (oldest := database.execute(_OLDEST).fetchone()):
                    database.execute("DELETE FROM features WHERE key = ?", oldest)
                    database.execute("DELETE FROM uses WHERE key = ?", oldest)
        except sqlite3.Error as error:
            self._warn(error)

    def _bytes(self) -> int:
        names = ("page_count", "freelist_count", "page_size")
        pages, unused, size = (self._database.execute(f"PRAGMA {name}").fetchall()[0][0] for name in names)
        return int((pages - unused) * size)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            _log.warning(
                "The cache %s is not working (%s); images are encoded anew.", self._path, describe(error)
            )
        self._warned = True


class Encoder:
    def __init__(self, runner: Runner, disk: DiskCache | None) -> None:
        self._runner, self._disk = runner, disk
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._bytes = 0
        self.tiles = 0.0  # that have gone through the vision tower

    def encode(self, visuals: Sequence[Visual], plan: Plan) -> None:
        """Gives every visual its features, and lets go of its pixels."""
        missing: dict[str, list[Visual]] = {}
        for visual in visuals:
            if visual.features is None:
                missing.setdefault(visual.key, []).append(visual)
        for key in list(missing):
            if (known := self._look_up(key)) is not None:
                self._give(missing.pop(key), known, plan)
        for batch in _batches([duplicates[0] for duplicates in missing.values()], plan.step_tiles):
            for visual, features in zip(batch, self._runner.encode(batch), strict=True):
                self.tiles += visual.tiles
                if self._disk and features:
                    self._disk.put(
                        visual.key, {name: self._runner.to_host(one) for name, one in features.items()}
                    )
                self._give(missing[visual.key], features, plan)

    def forget(self) -> None:
        self._recent.clear()
        self._bytes = 0

    def _look_up(self, key: str) -> Features | None:
        if key in self._recent:
            return self._recent[key]
        stored = self._disk.get(key) if self._disk else None
        return stored and {name: self._runner.from_host(array) for name, array in stored.items()}

    def _give(self, duplicates: list[Visual], features: Features, plan: Plan) -> None:
        for visual in duplicates:
            visual.features, visual.pixels = features, None
        key = duplicates[0].key
        if features and key not in self._recent:
            self._recent[key] = features
            self._bytes += _size(features)
        if features:
            self._recent.move_to_end(key)
        while self._bytes > plan.feature_bytes:
            self._bytes -= _size(self._recent.popitem(last=False)[1])


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())


def _batches(visuals: list[Visual], most_tiles: float) -> Iterator[list[Visual]]:
    batch: list[Visual] = []
    for visual in visuals:
        if batch and sum(one.tiles for one in batch) + visual.tiles > most_tiles:
            yield batch
            batch = []
        batch.append(visual)
    if batch:
        yield batch
