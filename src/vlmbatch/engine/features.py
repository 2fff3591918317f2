"""Encodes each distinct visual once: recent features are kept in memory, and all on disk if asked."""

import hashlib
import io
import logging
import sqlite3
import time
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vlmbatch.engine.plan import Plan
from vlmbatch.engine.requests import Features, Visual
from vlmbatch.engine.runner import Runner
from vlmbatch.errors import describe

HostFeatures = dict[str, np.ndarray]
_log = logging.getLogger("vlmbatch")
_LOCK_SECONDS = 5
_FEATURES = "SELECT arrays FROM features WHERE key = ?"
_OLDEST = "SELECT key FROM uses ORDER BY time LIMIT 1"
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, arrays BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS oldest ON uses (time);
"""


class DiskCache:
    """Keeps up to `size` bytes of the features used last. Trouble with it costs speed, never a row."""

    def __init__(self, folder: Path, size: int, model: str) -> None:
        self._path, self._size, self._model = folder / "features-1.sqlite", size, model
        self._database: sqlite3.Connection | None = None
        self._warned, self._is_writable = False, True
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._database = self._open()
        except (OSError, sqlite3.Error) as error:
            self._warn(error)

    def get(self, key: str) -> HostFeatures | None:
        key = self._key(key)
        try:
            found = self._database.execute(_FEATURES, (key,)).fetchall() if self._database else None
            if not found:
                return None
            with np.load(io.BytesIO(found[0][0])) as archive:  # a zip file, so checksummed
                arrays = dict(archive)
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, OSError, EOFError) as error:
            self._warn(error)
            if isinstance(error, sqlite3.OperationalError):  # or every row would wait for a lock
                self.close()
            return None
        self._write(key, None)
        return arrays

    def put(self, key: str, arrays: HostFeatures) -> None:
        if all(np.isfinite(array).all() for array in arrays.values()):
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, **arrays)
            self._write(self._key(key), buffer.getvalue())

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _open(self, is_retry: bool = False) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=_LOCK_SECONDS)
        try:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'oldest'").fetchall():
                database.executescript(_SCHEMA)  # it writes, and a read-only cache can still be read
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
        if not (self._database and self._is_writable):
            return
        try:
            with self._database as database:
                database.execute("REPLACE INTO uses VALUES (?, ?)", (key, time.time()))
                if arrays is not None:
                    database.execute("REPLACE INTO features VALUES (?, ?)", (key, arrays))
                while _bytes(database) > self._size and (oldest := database.execute(_OLDEST).fetchone()):
                    database.execute("DELETE FROM features WHERE key = ?", oldest)
                    database.execute("DELETE FROM uses WHERE key = ?", oldest)
        except sqlite3.Error as error:
            self._is_writable = not isinstance(error, sqlite3.OperationalError)
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            _log.warning(
                "The cache %s is not working (%s); the run goes on without it.", self._path, describe(error)
            )
        self._warned = True


def _bytes(database: sqlite3.Connection) -> int:
    names = ("page_count", "freelist_count", "page_size")
    pages, unused, size = (database.execute(f"PRAGMA {name}").fetchall()[0][0] for name in names)
    return int((pages - unused) * size)


class Encoder:
    def __init__(self, runner: Runner, disk: DiskCache | None, keeps_pixels: bool) -> None:
        """With `keeps_pixels`, a visual can be encoded again until its features are confirmed."""
        self._runner, self._disk, self._keeps_pixels = runner, disk, keeps_pixels
        self._unsaved: set[str] = set()
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._bytes = 0
        self.tiles = 0.0  # that have gone through the vision tower

    def encode(self, visuals: Sequence[Visual], plan: Plan) -> None:
        """Gives every visual its features."""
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
                    self._unsaved.add(visual.key)
                self._give(missing[visual.key], features, plan)

    def take_unsaved(self, visuals: Iterable[Visual]) -> dict[str, HostFeatures]:
        """Brings the features that the disk lacks to the host, for `confirm` to save."""
        fresh = {one.key: one.features for one in visuals if one.features and one.key in self._unsaved}
        self._unsaved -= fresh.keys()
        to_host = self._runner.to_host
        return {key: {name: to_host(one) for name, one in own.items()} for key, own in fresh.items()}

    def confirm(self, visuals: Iterable[Visual], unsaved: dict[str, HostFeatures]) -> None:
        """Takes the visuals' features as sound: the device has reported no fault since it computed them."""
        for visual in visuals:
            visual.pixels = None
        for key, arrays in unsaved.items():
            assert self._disk
            self._disk.put(key, arrays)

    def forget(self, visuals: Iterable[Visual] = ()) -> None:
        """Drops the recent features, and those of the visuals that are not confirmed."""
        self._recent.clear()
        self._bytes = 0
        for visual in visuals:
            if visual.pixels is not None:
                visual.features = None

    def _look_up(self, key: str) -> Features | None:
        if key in self._recent:
            return self._recent[key]
        stored = self._disk.get(key) if self._disk else None
        return stored and {name: self._runner.from_host(array) for name, array in stored.items()}

    def _give(self, duplicates: list[Visual], features: Features, plan: Plan) -> None:
        for visual in duplicates:
            visual.features, visual.pixels = features, visual.pixels if self._keeps_pixels else None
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
