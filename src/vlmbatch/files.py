"""Writing files so that a crash leaves the old one or the new one, and knowing them again."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from vlmbatch.rows import Record


def cache_folder() -> Path:
    """Returns the folder for what can be made again. It may not exist yet, and may be read-only."""
    chosen = os.environ.get("VLMBATCH_CACHE_HOME")
    return Path(os.path.expanduser(chosen)).absolute() if chosen else platformdirs.user_cache_path("vlmbatch")


def sync(descriptor: int) -> None:
    """Wait until the data is on the disk. On macOS, fsync stops at the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def draft_path(path: Path) -> Path:
    # A fixed name, so that crashes leave one draft at most. The journal's lock keeps two writers apart.
    return path.with_name(f".{path.name}.tmp")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, whole, if the block ends well."""
    draft = draft_path(path)
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "x+b") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            sync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            sync(folder)
        finally:
            os.close(folder)


def signature(path: Path) -> Record:
    with open(path, "rb") as file:
        stat = os.fstat(file.fileno())
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "sha256": digest}


def find_signature(path: Path, known: list[Record]) -> Record | None:
    """The latest of `known` that describes the file. It is read only if its time has changed."""
    stat = path.stat()
    fitting = [each for each in reversed(known) if each["size"] == stat.st_size]
    if not fitting:
        return None
    if fitting[0]["mtime_ns"] == stat.st_mtime_ns:
        return fitting[0]
    digest = signature(path)["sha256"]
    return next((each for each in fitting if each["sha256"] == digest), None)
