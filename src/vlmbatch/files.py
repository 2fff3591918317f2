"""Writing files so that a crash leaves the old one or the new one, and knowing them again."""

import contextlib
import errno
import fcntl
import grp
import hashlib
import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from vlmbatch.rows import Record


def file_id(path: str | Path) -> tuple[int | str, ...]:
    """Gives a key that all names of one file share: links, and on a Mac other cases and Unicode forms.

    A file that does not exist is known by its folder and its name.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        real = Path(os.path.realpath(path))
        return file_id(real) if os.path.exists(real) else (*file_id(real.parent), real.name)
    return status.st_dev, status.st_ino


def path_below(real_path: str, folder: str | Path) -> str | None:
    """Gives the part of a path that is below `folder`, by whatever name, or None if it lies elsewhere."""
    path, wanted = Path(real_path), file_id(folder)
    top = next((one for one in (path, *path.parents) if file_id(one) == wanted), None)
    return None if top is None else "/".join(path.parts[len(top.parts) :])


class SharedFolderError(PermissionError):
    """Other users could have put anything in this part of the cache folder, machine code included."""


def cache_folder(kind: str) -> Path:
    """Returns the folder for one kind of what can be made again, or raises OSError. It may be read-only."""
    chosen = os.environ.get("VLMBATCH_CACHE_HOME")
    home = Path(os.path.expanduser(chosen)).absolute() if chosen else platformdirs.user_cache_path("vlmbatch")
    for folder in (home, home / kind):
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not is_private(folder.stat()):
            advice = "set VLMBATCH_CACHE_HOME to a folder that only you can write to"
            raise SharedFolderError(errno.EACCES, f"other users can write to {folder}; {advice}")
    return home / kind


def is_private(status: os.stat_result) -> bool:
    """Tells whether only this user, and root, can write to a file or folder."""
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
        return False
    if not status.st_mode & stat.S_IWGRP:
        return True
    try:  # many systems give each user a group of their own, and let it write
        group, user = grp.getgrgid(status.st_gid), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user}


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
        status = os.fstat(file.fileno())
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "sha256": digest}


def find_signature(path: Path, known: list[Record]) -> Record | None:
    """The latest of `known` that describes the file. It is read only if its time has changed."""
    status = path.stat()
    fitting = [each for each in reversed(known) if each["size"] == status.st_size]
    if not fitting:
        return None
    if fitting[0]["mtime_ns"] == status.st_mtime_ns:
        return fitting[0]
    digest = signature(path)["sha256"]
    return next((each for each in fitting if each["sha256"] == digest), None)
