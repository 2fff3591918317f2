"""Keeps compiled kernels and packed weights in the user's cache folder, so that later runs start quickly.

An entry is one file: a checksum, a JSON header, and arrays that are mapped into memory, which lets processes
share them. Files appear whole, by a rename, and never change. One that is missing, damaged or cannot be
written only costs time. So does one that another user could have written, which is never read.
"""

import functools
import json
import logging
import os
import shutil
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from vlmbatch.errors import UsageError
from vlmbatch.files import SharedFolderError, cache_folder, is_private

Fields = dict[str, Any]  # arrays, and values that JSON can hold

_KINDS = ("kernels", "weights", "checks")
_LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "VLMBATCH_CACHE_HOME_GB", "10"
_LEAST_FREE_DISK = 1 << 30  # a run's results matter more than its next start
_PREFIX = struct.Struct("<QQ")  # the checksum of all that follows it, and the header's length
_ALIGNMENT = 64
_STARTED = time.time() - 1  # file times are coarser than the clock
_log = logging.getLogger("vlmbatch")


def cached(kind: str, key: object, make: Callable[[], Fields]) -> Fields:
    """Returns what `make` gives, from the cache if it is there. `key` must name all that it depends on."""
    if (found := read(kind, key)) is not None:
        return found
    made = make()
    return (read(kind, key) or made) if write(kind, key, made) else made


def read(kind: str, key: object) -> Fields | None:
    try:
        path = _path(kind, key)
        with pa.memory_map(str(path)) as file:  # unlike Python's own, it holds no descriptor for each map
            if not is_private(os.fstat(file.fileno())):  # left from a time when the folder was open
                return None
            memory = memoryview(file.read_buffer())
        checksum, length = _PREFIX.unpack_from(memory)
    except (OSError, ValueError, struct.error):
        return None
    if checksum != xxhash.xxh3_64_intdigest(memory[8:], _seed(path)):
        _log.debug("The cached file %s is damaged, and is made again.", path)
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as used
    fields, arrays = json.loads(bytes(memory[_PREFIX.size : _PREFIX.size + length]))
    offset = _PREFIX.size + length
    for name, (dtype, shape) in arrays.items():
        offset += -offset % _ALIGNMENT
        fields[name] = np.ndarray(shape, dtype, memory, offset)
        offset += fields[name].nbytes
    return dict(fields)


def write(kind: str, key: object, fields: Fields) -> bool:
    """Stores an entry if there is room for it, and says whether it did."""
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in fields.items() if name not in arrays}
    header = json.dumps([plain, {name: (one.dtype.str, one.shape) for name, one in arrays.items()}]).encode()
    pieces: list[Any] = [_PREFIX.pack(0, len(header))[8:], header]
    size = _PREFIX.size + len(header)
    for array in arrays.values():
        pieces += [bytes(-size % _ALIGNMENT), array.ravel().view(np.uint8)]
        size += len(pieces[-2]) + array.nbytes
    try:
        path = _path(kind, key)
        if not _allowance(path.parents[1], _limit()).take(size):
            return False
        checksum = xxhash.xxh3_64(seed=_seed(path))
        for piece in pieces:
            checksum.update(piece)
        _publish(path, [struct.pack("<Q", checksum.intdigest()), *pieces])
    except SharedFolderError as error:
        _warn_once(f"The cache folder is not used, so every start is slow: {error.strerror}.")
        return False
    except OSError as error:
        _log.debug("Nothing can be kept in the cache folder: %s", error)
        return False
    return True


@functools.cache
def source_digest(*paths: Path) -> str:
    """Identifies the code in these files and folders, for a key."""
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


class _DiskAllowance:
    """Keeps the folder within its size limit, by deleting the files that were used longest ago."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._files = []
        for file in (file for kind in _KINDS for file in (folder / kind).glob("*")):
            with suppress(FileNotFoundError):
                self._files.append((file.stat().st_mtime, file.stat().st_size, file))
        self._files.sort(reverse=True)
        self._left = limit - sum(size for _, size, _ in self._files)

    def take(self, size: int) -> bool:
        """Makes room for a file. What this run has used stays, or a large model would evict itself."""
        with self._lock:
            while self._left < size and self._files:
                _, held, file = self._files.pop()
                with suppress(FileNotFoundError):
                    if file.stat().st_mtime >= _STARTED:
                        continue
                    file.unlink()
                self._left += held
            if self._left < size or shutil.disk_usage(self._folder).free < size + _LEAST_FREE_DISK:
                return False
            self._left -= size
            return True


_allowance = functools.cache(_DiskAllowance)
_warn_once = functools.cache(_log.warning)


def _limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    try:
        return float(text) * 1e9
    except ValueError:
        raise UsageError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}.") from None


def _path(kind: str, key: object) -> Path:
    identity = repr((source_digest(Path(__file__).parent), key))
    return cache_folder(kind) / xxhash.xxh3_128_hexdigest(identity.encode())


def _seed(path: Path) -> int:
    """Ties a checksum to the file's name, so that a whole file under another name is not trusted."""
    return int(path.name[:16], 16)


def _publish(path: Path, pieces: list[Any]) -> None:
    """Writes a file under a name of its own first. The checksum makes a sync needless."""
    descriptor, draft = tempfile.mkstemp(".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
