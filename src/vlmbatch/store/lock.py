"""The lock that keeps a second run from an output. SQLite's own last only for a transaction."""

import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from vlmbatch.errors import VlmbatchError
from vlmbatch.store.journal import NO_LOCKS

log = logging.getLogger("vlmbatch")

_WAIT_SECONDS = 900  # for corrections to be written to a very large file


class OutputBusy(VlmbatchError):
    def __init__(self, output: Path) -> None:
        super().__init__(f"Another run is already writing {output}; `vlmbatch status` shows its progress.")


class OutputLock:
    """A hidden file of its own, as on NFS and macOS a `flock` of the journal would shut SQLite out.

    One who only writes corrections turns it into a shared lock. Nobody else can take it then either,
    but a run can tell that it is no run, and waits.
    """

    def __init__(self, output: Path, is_run: bool = False) -> None:
        self._path = _path_for(output)
        for _ in range(5):  # `is_running` takes it for an instant
            self.file = open(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666), "rb")  # noqa: SIM115
            with suppress(BlockingIOError, FileNotFoundError):
                take(self.file.fileno())
                if os.path.samestat(os.fstat(self.file.fileno()), self._path.stat()):  # else just released
                    if not is_run:
                        take(self.file.fileno(), fcntl.LOCK_SH)
                    return
            self.file.close()
            time.sleep(0.03)
        raise OutputBusy(output)

    @classmethod
    def for_run(cls, output: Path) -> "OutputLock":
        """Waits for corrections to be written, and for no other run."""
        start, has_said = time.monotonic(), False
        while True:
            try:
                return cls(output, is_run=True)
            except OutputBusy:
                if is_running(output) or time.monotonic() > start + _WAIT_SECONDS:
                    raise
            if not has_said:
                log.info(f"Waiting for corrections to be written to {output}.")
            has_said = True

    def release(self) -> None:
        if not self.file.closed:
            with self.file, suppress(OSError):
                if not os.fstat(self.file.fileno()).st_size:  # else it has rows; see uncommitted.py
                    self._path.unlink()


def take(descriptor: int, mode: int = fcntl.LOCK_EX) -> None:
    """Raises BlockingIOError if another process has the file. Where there are no locks, all go unguarded."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise


def is_running(output: Path) -> bool:
    try:
        with open(_path_for(output), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _path_for(output: Path) -> Path:
    real = Path(os.path.realpath(output))
    return real.with_name(f".{real.name}.lock")
