"""Read one open file in several places at once."""

import io
import os
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any


class View(io.BufferedIOBase):
    """Reads `file` from a position of its own. Closing it leaves the file open."""

    def __init__(self, file: IO[bytes], lock: AbstractContextManager[Any] | None = None) -> None:
        self.file, self._lock = file, lock or nullcontext()
        self._position = 0

    def read(self, size: int | None = -1) -> bytes:
        with self._lock:
            self.file.seek(self._position)
            data = self.file.read(-1 if size is None else size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            with self._lock:
                offset += self.file.seek(0, os.SEEK_END)
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        with self._lock:  # a download moves from memory to the disk
            return self.file.fileno()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)
