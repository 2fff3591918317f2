"""Open a `Media` as a seekable binary file, within what the options allow."""

from __future__ import annotations

import errno
import io
import os
import stat
import threading
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from vlmbatch.errors import RowError, describe
from vlmbatch.media import limits
from vlmbatch.media.locations import data_url_bytes, file_url_path, is_remote, scheme_of
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

if TYPE_CHECKING:
    from vlmbatch.media.download import Downloader

# Many of fsspec's other protocols (local, zip, tar, git, reference, the caches) read this machine's files.
_STORES = frozenset(("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss", "hf", "memory"))
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_MOST_KEPT = 64  # a bound for videos whose segments are never all asked for


class Sources:
    def __init__(self, options: MediaOptions) -> None:
        self._no_remote = options.no_remote
        self._allowed = [Path(os.path.realpath(os.path.expanduser(path))) for path in options.allow_paths]
        self._lock = threading.Lock()
        self._downloader: Downloader | None = None
        self._kept: dict[str | None, tuple[_SharedFile, int]] = {}  # by URL, with the uses left

    def open(self, media: Media) -> IO[bytes]:
        if media.data is not None:
            return io.BytesIO(media.data)
        if not media.location:
            raise RowError("not_found", "it has neither a location nor data")
        match scheme_of(media.location):
            case "":
                return self._open_path(media.location)
            case "file":
                return self._open_path(file_url_path(media.location))
            case "data":
                return io.BytesIO(data_url_bytes(media.location))
        limit = limits.IMAGE_BYTES if media.kind == "image" else limits.RECORDING_BYTES
        return self._open_url(media.location, limit)

    def keep(self, media: Media, file: IO[bytes], uses: int) -> None:
        """Hold on to a download until `release` has been called `uses` times."""
        if not is_remote(media):
            return
        with self._lock:
            shared, left = self._kept.get(media.location) or (_SharedFile(file), 0)
            self._kept[media.location] = shared, left + uses
            if len(self._kept) > _MOST_KEPT:
                self._kept.pop(next(iter(self._kept)))[0].close()

    def release(self, media: Media) -> None:
        with self._lock:
            if kept := self._kept.pop(media.location, None):
                shared, left = kept
                if left > 1:
                    self._kept[media.location] = shared, left - 1
                else:
                    shared.close()

    def close(self) -> None:
        with self._lock:
            while self._kept:
                self._kept.popitem()[1][0].close()
            if self._downloader:
                self._downloader.close()

    def _open_path(self, path: str) -> IO[bytes]:
        try:
            if self._allowed:
                path = self._confined(path)
            _require_regular(os.stat(path).st_mode)  # merely opening a device can have effects
            # Should the file be swapped meanwhile, these flags keep out a symlink and a wait on a FIFO.
            flags = os.O_NONBLOCK | (os.O_NOFOLLOW if self._allowed else 0)
            return open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags))
        except ValueError as error:
            raise RowError("not_found", "it is not a valid path") from error
        except PermissionError as error:
            raise RowError("not_allowed", "there is no permission to read it") from error
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                raise RowError("not_found", "there is no such file") from error
            raise RowError("fetch", f"it cannot be read ({error.strerror or describe(error)})") from error

    def _confined(self, path: str) -> str:
        # Twice: at a symlink loop, realpath gives up and leaves the rest of the path unresolved.
        real = os.path.realpath(path)
        if os.path.realpath(real) != real or not any(Path(real).is_relative_to(f) for f in self._allowed):
            raise RowError("not_allowed", "it is outside the folders given by --allow-path")
        return real

    def _open_url(self, url: str, limit: int) -> IO[bytes]:
        if self._no_remote:
            raise RowError("not_allowed", "--no-remote forbids downloads")
        scheme = scheme_of(url)
        is_http = url.lower().startswith(("http://", "https://"))
        if self._allowed and not is_http and (scheme not in _STORES or "::" in url):
            raise RowError(
                "not_allowed", "with --allow-path, a URL must be http(s) or a plain object store's"
            )
        from vlmbatch.media.download import Downloader

        with self._lock:
            if url in self._kept:
                return io.BufferedReader(_SharedFile(self._kept[url][0]))
            downloader = self._downloader = self._downloader or Downloader()
        return downloader.fetch(url, limit, is_http)


def _require_regular(mode: int) -> None:
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
        raise RowError("unsupported", f"it is {what}, not a file")


class _SharedFile(io.RawIOBase):
    """A reader with a position of its own on an open file, which may have no name any more."""

    def __init__(self, file: IO[bytes] | io.RawIOBase) -> None:
        self._descriptor = os.dup(file.fileno())
        file.flush()
        self._position = 0

    def fileno(self) -> int:
        return self._descriptor

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = os.pread(self._descriptor, len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, os.fstat(self._descriptor).st_size)[whence]
        return self._position

    def close(self) -> None:
        if not self.closed and hasattr(self, "_descriptor"):
            os.close(self._descriptor)
        super().close()
