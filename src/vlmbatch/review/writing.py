"""What the report and the exports share as they write: locks, and the words for a write that failed."""

import contextlib
import errno
import fcntl
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from vlmbatch.errors import VlmbatchError, describe

log = logging.getLogger("vlmbatch")


def scratch_path(path: Path, ending: str) -> Path:
    """A fixed name, so that a repeat clears what a kill left. It is short, however long the file's is."""
    return path.with_name(f".vlmbatch-{zlib.crc32(os.fsencode(path.name)):08x}.{ending}")


@contextlib.contextmanager
def locked(path: Path, waiting: str = "") -> Iterator[None]:
    """Keeps other writers of `path` out. If one came first, it says `waiting` and waits."""
    lock = scratch_path(path, "lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only folder has no writers, and some disks have no locks
            while True:
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, descriptor)
                _wait_for(descriptor, waiting)
                with contextlib.suppress(FileNotFoundError):  # the writer before us may have removed it
                    if os.path.samestat(os.fstat(descriptor), lock.stat()):
                        stack.callback(_remove, lock)
                        break
        yield


def _wait_for(descriptor: int, waiting: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if waiting:
            log.info(waiting)
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _remove(lock: Path) -> None:
    with contextlib.suppress(OSError):
        lock.unlink()


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def cannot_write(path: str | Path, error: OSError) -> VlmbatchError:
    cause = error.strerror or describe(error)
    if is_disk_full(error):
        real = Path(os.path.realpath(path))
        disk = next(folder for folder in (real, *real.parents) if os.path.ismount(folder))
        cause = f"the disk at {disk} is full ({cause})"
    return VlmbatchError(f"Cannot write {path}: {cause}.")
