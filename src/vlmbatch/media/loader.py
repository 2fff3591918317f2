"""Open a `Media` within what the options allow, and decode it to pixels or samples."""

from __future__ import annotations

import errno
import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import IO, TYPE_CHECKING, cast

from vlmbatch.errors import RowError
from vlmbatch.files import path_below
from vlmbatch.inputs import names, redaction
from vlmbatch.media import limits, sampling
from vlmbatch.media.decoded import Clip, MinSize, Picture, Sound, Span, Word
from vlmbatch.media.readers import Readers
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

if TYPE_CHECKING:
    from vlmbatch.media.download import Download, Downloader

_MAX_VERSIONS = 4096  # far more files than a run has in flight
_INSTANT, _ONE_FRAME = 0.0002, MediaOptions(frames=1)  # the first in seconds
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class MediaLoader:
    """Fetches and decodes media. It is thread-safe, and its methods raise only RowError.

    `memory` is a number of bytes that the decodes in flight share; a decode waits until there is room.
    """

    def __init__(self, options: MediaOptions, memory: int | limits.MemoryBudget | None = None) -> None:
        self._options = options
        self._budget = memory if isinstance(memory, limits.MemoryBudget) else limits.MemoryBudget(memory)
        self._allowed = [os.path.realpath(os.path.expanduser(path)) for path in options.allow_paths]
        self._lock = threading.Lock()
        self._downloader: Downloader | None = None
        self._readers = Readers(self._budget)
        self._versions: dict[str | None, _Version] = {}  # of the files that were split into parts

    def load(
        self,
        media: Media,
        min_size: MinSize | None = None,
        span: Span | None = None,
        page: int | None = None,
        frames: MediaOptions | None = None,
    ) -> Picture | Clip | Sound:
        """Fetch and decode. An "image" that proves to be a video gives a Clip; a "video" always does.

        `min_size(width, height)` of the upright original gives the smallest size that the model needs.
        Decoding may shrink the image, but never below that. `page` counts from 1, which is the default.
        `frames` says how to sample a video, in the place of the loader's own options.
        """
        with _as_row_error(media):
            if _is_pixels(media):
                return self._load_pixels(media, min_size)
            with self._reading(media, is_part=span is not None or page is not None) as file:
                return self._decode(media, file, min_size, span, page, frames or self._options)

    def frame(self, media: Media, time: float | None, page: int | None, min_size: MinSize | None) -> Picture:
        """Decode one upright picture. Of a video, it is the frame at `time`, or else the middle one."""
        span = None if time is None or media.kind != "video" else (time, time + _INSTANT)
        if isinstance(decoded := self.load(media, min_size, span, page, _ONE_FRAME), Sound):
            raise RowError("unsupported", "It is a sound.")
        return decoded.frames[0] if isinstance(decoded, Clip) else decoded

    def segments(self, media: Media) -> list[Span]:
        """List the spans that `options.segment` gives. For a download, see `holding`."""
        if _is_pixels(media):
            return [(0.0, 0.0)]
        from vlmbatch.media.formats import open_video

        with _as_row_error(media), self._reading(media) as file:
            self._pin_version(media, file)
            with self._readers.borrow(media.location, file, open_video) as video:
                return sampling.segments(video.duration if video else 0.0, self._options.segment)

    def page_count(self, media: Media) -> int | None:
        """Count the pages of a PDF or TIFF, or return None. For a download, see `holding`."""
        if media.kind != "image" or _is_pixels(media):
            return None
        from vlmbatch.media.formats import open_document

        with _as_row_error(media), self._reading(media) as file:
            self._pin_version(media, file)
            with self._readers.borrow(media.location, file, open_document) as document:
                return document.count if document else None

    def words(self, media: Media, page: int | None = None) -> list[Word]:
        """List the words of a PDF page's own text. Other media have none."""
        if media.kind != "image" or _is_pixels(media):
            return []
        from vlmbatch.media.formats import open_document

        with (
            _as_row_error(media),
            self._reading(media, is_part=page is not None) as file,
            self._readers.borrow(media.location, file, open_document, keep=bool(page)) as document,
        ):
            limits.check_page(page or 1, document.count if document else 1)
            return document.words(page or 1) if document else []

    @contextmanager
    def holding(self, media: Media) -> Iterator[None]:
        """Download it once for all the calls within the block, and free what they kept at its end."""
        with ExitStack() as stack:
            if media.location:
                stack.callback(self._readers.drop, media.location)
            if media.location and is_remote(media):
                with _as_row_error(media):
                    downloader = self._downloader_for(media.location)
                    stack.enter_context(downloader.holding(media.location, _byte_limit(media)))
            yield

    def check(self, media: Media) -> None:
        """Raise what `load` would. Only decoding shows damage, so this decodes, at the smallest size."""
        self.load(media, lambda width, height: (1, 1))

    def close(self) -> None:
        """Cancel downloads, and free what was kept."""
        self._readers.close()
        with self._lock:
            if self._downloader:
                self._downloader.close()

    def open(self, media: Media) -> IO[bytes]:
        """Open the bytes of a file, URL or inline value as a seekable file."""
        if media.data is not None:
            return io.BytesIO(media.data)
        if not media.location:
            raise RowError("not_found", "it has neither a location nor data")
        match names.scheme_of(media.location):
            case "":
                return self._open_path(media.location)
            case "file":
                return self._open_path(names.file_url_path(media.location))
            case "data":
                return io.BytesIO(names.data_url_bytes(media.location))
        return self._downloader_for(media.location).fetch(media.location, _byte_limit(media))

    @contextmanager
    def reading(self, media: Media) -> Iterator[IO[bytes]]:
        """Open it for a reader of its metadata. Any failure within the block names the file."""
        with _as_row_error(media), self._reading(media) as file:
            yield file

    @contextmanager
    def _reading(self, media: Media, is_part: bool = False) -> Iterator[IO[bytes]]:
        """Open it, and blame the disk or the server rather than the content where they may be at fault."""
        with self.open(media) as file:
            version = self._versions.get(media.location) if is_part else None
            watched = file.watched(version, media.kind) if isinstance(file, _LocalFile) else nullcontext()
            try:
                with watched:
                    yield file
            except Exception as error:
                cause = limits.row_error(error)
                if cause.kind == "fetch":  # a reader may have kept what it misread
                    self._readers.drop(media.location)
                if cause.kind == "decode" and is_remote(media) and cast("Download", file).is_doubtful():
                    raise RowError("fetch", cause.message) from error
                raise

    def _pin_version(self, media: Media, file: IO[bytes]) -> None:
        """See to it that all the segments or pages of a file come from one version of it."""
        if isinstance(file, _LocalFile):
            with self._lock:
                self._versions.pop(media.location, None)
                self._versions[media.location] = file.version
                if len(self._versions) > _MAX_VERSIONS:
                    del self._versions[next(iter(self._versions))]

    def _open_path(self, path: str) -> IO[bytes]:
        try:
            if self._allowed:
                path = self._confined(path)
            if not stat.S_ISREG(mode := os.stat(path).st_mode):  # merely opening a device can have effects
                what = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
                raise RowError("unsupported", f"it is {what}, not a file")
            # Should the file be swapped meanwhile, these flags keep out a symlink and a wait on a FIFO.
            flags = os.O_NONBLOCK | (os.O_NOFOLLOW if self._allowed else 0)
            return _LocalFile(io.FileIO(path, opener=lambda name, mode: os.open(name, mode | flags)))
        except ValueError as error:
            raise RowError("not_found", "it is not a valid path") from error
        except PermissionError as error:
            raise RowError("fetch", "there is no permission to read it") from error
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                raise RowError("not_found", "there is no such file") from error
            raise limits.read_error(error) from error

    def _confined(self, path: str) -> str:
        # Twice: at a symlink loop, realpath gives up and leaves the rest of the path unresolved.
        real = os.path.realpath(path)
        if os.path.realpath(real) != real or all(path_below(real, one) is None for one in self._allowed):
            raise RowError("not_allowed", "it is outside the folders given by --allow-path")
        return real

    def _downloader_for(self, url: str) -> Downloader:
        if self._options.no_remote:
            raise RowError("not_allowed", "--no-remote forbids downloads")
        from vlmbatch.media.download import Downloader, is_http

        if (
            self._allowed
            and not is_http(url)
            and (names.scheme_of(url) not in names.BUCKET_SCHEMES or "::" in url)
        ):
            raise RowError(
                "not_allowed", "with --allow-path, a URL must be http(s) or a plain object store's"
            )
        with self._lock:
            self._downloader = self._downloader or Downloader(self._options.user_agent)
            return self._downloader

    def _load_pixels(self, media: Media, min_size: MinSize | None) -> Picture | Clip:
        from vlmbatch.media.images import decode_inline

        if media.kind == "audio":
            raise RowError("unsupported", "it must be the bytes of a sound file, which give its sample rate")
        picture = decode_inline(media.data, min_size, self._budget)
        return Clip.still(picture) if media.kind == "video" else picture

    def _decode(
        self,
        media: Media,
        file: IO[bytes],
        min_size: MinSize | None,
        span: Span | None,
        page: int | None,
        frames: MediaOptions,
    ) -> Picture | Clip | Sound:
        from vlmbatch.media import formats, images

        if media.kind == "audio":
            from vlmbatch.media.audio import decode_audio

            return decode_audio(file, self._budget)
        if media.kind == "image" and images.format_of(file) != "video":
            return self._decode_page(media, file, min_size, page)
        start = span[0] if span else 0.0
        with self._readers.borrow(media.location, file, formats.open_video, start, bool(span)) as video:
            span = sampling.clamp(span, video.duration if video else 0.0)
            if video:
                return video.sample(span, frames, min_size)
        return Clip.still(self._decode_page(media, file, min_size, page))

    def _decode_page(
        self, media: Media, file: IO[bytes], min_size: MinSize | None, page: int | None
    ) -> Picture:
        from vlmbatch.media import formats

        number = 1 if page is None else page
        with self._readers.borrow(media.location, file, formats.open_document, keep=bool(page)) as document:
            limits.check_page(number, document.count if document else 1)
            if document:
                return replace(document.decode(number, min_size), pages=document.count)
        return formats.decode_still(file, min_size, self._budget)


_Version = tuple[int, int]  # a file's size and modification time


class _LocalFile(io.BufferedReader):
    """A file that remembers a failed read, which a decoder would hide or report as damage."""

    def __init__(self, raw: io.FileIO) -> None:
        super().__init__(raw)
        self.version = self._current_version()
        # A copy that keeps the size and the time has another inode or time of change.
        status = os.fstat(self.fileno())
        self.identity = self.version, status.st_ino, status.st_ctime_ns
        self._failure: OSError | None = None

    def read(self, size: int | None = -1) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            self._failure = error
            raise

    @contextmanager
    def watched(self, version: _Version | None, kind: str) -> Iterator[None]:
        """Fail if a read fails within the block, or the file differs from `version` or changes meanwhile."""
        try:
            yield
        except Exception as error:
            if kind == "image" and limits.row_error(error).kind == "decode":
                self._read_through()
            raise
        finally:
            if self._failure:
                raise limits.read_error(self._failure) from self._failure
            if self._current_version() != (version or self.version):
                raise RowError("fetch", "it changed while it was being read")

    def _read_through(self) -> None:
        """Meet any read error that libtiff or LibRaw met, as they do not read through this object."""
        with suppress(OSError):
            self.seek(0)
            while self.tell() < limits.IMAGE_BYTES and self.read(2**20):
                pass

    def _current_version(self) -> _Version:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns


def is_remote(media: Media) -> bool:
    """Tell whether loading it means a download."""
    return media.data is None and names.scheme_of(media.location or "") not in ("", "file", "data")


def _byte_limit(media: Media) -> int:
    return limits.IMAGE_BYTES if media.kind == "image" else limits.RECORDING_BYTES


def _is_pixels(media: Media) -> bool:
    return media.data is not None and not isinstance(media.data, bytes | bytearray | memoryview)


@contextmanager
def _as_row_error(media: Media) -> Iterator[None]:
    """Name the file in every failure."""
    try:
        yield
    except Exception as error:
        cause = limits.row_error(error)
        name = redaction.printable_location(media.location or "data:", media.kind)
        raise RowError(cause.kind, f"{name}: {redaction.redacted(cause.message).rstrip('.')}.") from error
