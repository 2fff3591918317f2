"""The journal as a file: its lock, appending to it, and replacing it."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from vlmbatch import files
from vlmbatch.errors import VlmbatchError
from vlmbatch.store.journal import path_for


def is_running(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class JournalFile:
    """Open for writing. Holding it is what keeps a second run away."""

    def __init__(self, output: Path) -> None:
        self.path = path_for(output)
        self.file = self._open(output)
        self.end = 0
        self._unsynced = False

    def _open(self, output: Path) -> BinaryIO:
        for _ in range(5):  # `status` takes the lock for an instant
            file = open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "rb")  # noqa: SIM115
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                _lock(file)
                if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):  # else it was just rewritten
                    return file
            file.close()
            time.sleep(0.03)
        raise VlmbatchError(f"Another run is already writing {output}; `vlmbatch status` shows its progress.")

    def continue_at(self, end: int) -> None:
        """Cut off a torn last line."""
        if os.fstat(self.file.fileno()).st_size != end:
            os.ftruncate(self.file.fileno(), end)
        self.end = end

    def append(self, line: bytes) -> int:
        """Returns the line's offset. What a failed write leaves behind, the next one covers."""
        offset, written = self.end, 0
        while written < len(line):
            written += os.pwrite(self.file.fileno(), line[written:], offset + written)
        self.end += written
        self._unsynced = True
        return offset

    def sync(self) -> None:
        if self._unsynced:
            self._unsynced = False  # first, as another thread may append meanwhile
            files.sync(self.file.fileno())

    def rewrite(self, lines: Iterable[bytes]) -> None:
        with contextlib.ExitStack() as on_failure:
            with files.replacing(self.path) as draft:
                # The duplicate keeps the lock, which must be held before the file takes the journal's name.
                successor = on_failure.enter_context(open(os.dup(draft.fileno()), "rb"))
                _lock(successor)
                draft.writelines(lines)
                end = draft.tell()
            on_failure.pop_all()
        self.file.close()
        self.file, self.end, self._unsynced = successor, end, False

    def close(self) -> None:
        with self.file:
            if not self.file.closed and os.fstat(self.file.fileno()).st_size == 0:
                self.path.unlink(missing_ok=True)


def _lock(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks. A run there goes unguarded.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
