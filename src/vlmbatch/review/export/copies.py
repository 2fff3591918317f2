"""Copies of originals, which take no room on a disk that can share blocks between files."""

import contextlib
import ctypes
import fcntl
import functools
import os
import shutil
import sys
from pathlib import Path

_FICLONE = 0x40049409  # from linux/fs.h


def copy_original(original: str | Path, copy: Path) -> None:
    """Makes a file of its own, so no write to it reaches the original. It is as private as that is."""
    status = os.stat(original)
    mode = status.st_mode & 0o666 | 0o600
    # A clone of a file that is locked in the Finder would be locked too.
    if sys.platform == "darwin" and not status.st_flags and _clone_on_apfs(original, copy):
        copy.chmod(mode)
        return
    opener = functools.partial(os.open, mode=mode)
    with open(original, "rb") as source, open(copy, "xb", opener=opener) as file:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # Btrfs, XFS and ZFS can, within one disk
                fcntl.ioctl(file, _FICLONE, source.fileno())
                return
        shutil.copyfileobj(source, file, 1 << 20)


def _clone_on_apfs(original: str | Path, copy: Path) -> bool:
    return ctypes.CDLL(None).clonefile(os.fsencode(os.path.realpath(original)), os.fsencode(copy), 0) == 0
