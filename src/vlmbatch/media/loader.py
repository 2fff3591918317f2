"""Open a `Media` within what the options allow, and decode it to pixels or samples."""

from __future__ import annotations

import errno
import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.names import data_url_bytes, file_url_path, printable_location, scheme_of
from vlmbatch.media import limits, sampling
from vlmbatch.media.decoded import Clip, MinSize, Picture, Sound, Span
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

if TYPE_CHECKING:
    from vlmbatch.media.animation import Animation
    from vlmbatch.media.download import Downloader
    from vlmbatch.media.video import Video

# Many of fsspec's other protocols (local, zip, tar, git, reference, the caches) read this machine's files.
_STORES = frozenset(("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss", "hf", "memory"))
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class MediaLoader:
    """Fetches and decodes media. It is thread-safe, and its methods raise only RowError.

    `memory` is a number of bytes that the decodes in flight share; a decode waits until there is room.
    """

    def __init__(self, options: MediaOptions, memory: int | None = None) -> None:
        self._options = options
        self._budget = limits.MemoryBudget(memory)
        self._allowed = [Path(os.path.realpath(os.path.expanduser(path))) for path in options.allow_paths]
        self._lock = threading.Lock()
        self._downloader: Downloader | None = None

    def load(
        self, media: Media, min_size: MinSize | None = None, span: Span | None = None
    ) -> Picture | Clip | Sound:
        """Fetch and decode. An "image" that proves to be a video gives a Clip; a "video" always does.

        `min_size(width, height)` of the upright original gives the smallest size that the model needs.
        Decoding may shrink the image, but never below that.
        """
        with _as_row_error(media):
            if _is_pixels(media):
                return self._load_pixels(media, min_size)
            try:
                with self.open(media) as file:
                    return self._decode(media, file, min_size, span)
            finally:
                if span is not None and self._downloader and media.location:
                    self._downloader.release(media.location)

    def segments(self, media: Media) -> list[Span]:
        """List the spans that `options.segment` gives. A download is kept until each has been loaded."""
        with _as_row_error(media):
            if _is_pixels(media):
                return [(0.0, 0.0)]
            with self.open(media) as file, closing(self._open_video(file)) as video:
                spans = sampling.segments(video.duration, self._options.segment)
                if self._downloader and media.location and is_remote(media):
                    self._downloader.keep(media.location, file, len(spans))
                return spans

    def check(self, media: Media) -> None:
        """Raise what `load` would. Only decoding shows damage, so this decodes, at the smallest size."""
        self.load(media, lambda width, height: (1, 1))

    def close(self) -> None:
        """Cancel downloads, and drop those that were kept."""
        with self._lock:
            if self._downloader:
                self._downloader.close()

    def open(self, media: Media) -> IO[bytes]:
        """Open the bytes of a file, URL or inline value as a seekable file."""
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

    def _open_path(self, path: str) -> IO[bytes]:
        try:
            if self._allowed:
                path = self._confined(path)
            if not stat.S_ISREG(mode := os.stat(path).st_mode):  # merely opening a device can have effects
                what = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
                raise RowError("unsupported", f"it is {what}, not a file")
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
        if self._options.no_remote:
            raise RowError("not_allowed", "--no-remote forbids downloads")
        from vlmbatch.media.download import Downloader, is_http

        if self._allowed and not is_http(url) and (scheme_of(url) not in _STORES or "::" in url):
            raise RowError(
                "not_allowed", "with --allow-path, a URL must be http(s) or a plain object store's"
            )
        with self._lock:
            downloader = self._downloader = self._downloader or Downloader()
        return downloader.fetch(url, limit)

    def _load_pixels(self, media: Media, min_size: MinSize | None) -> Picture | Clip:
        from vlmbatch.media.images import decode_inline

        if media.kind == "audio":
            raise RowError("unsupported", "it must be the bytes of a sound file, which give its sample rate")
        picture = decode_inline(media.data, min_size, self._budget)
        return Clip.still(picture) if media.kind == "video" else picture

    def _decode(
        self, media: Media, file: IO[bytes], min_size: MinSize | None, span: Span | None
    ) -> Picture | Clip | Sound:
        from vlmbatch.media import images

        if media.kind == "audio":
            from vlmbatch.media.audio import decode_audio

            return decode_audio(file, self._budget)
        if media.kind == "image" and not images.is_video(file):
            image = images.open_image(file)
            if image is None:
                raise images.unknown_format(file, "an image")
            return images.decode_image(image, min_size, self._budget)
        with closing(self._open_video(file)) as video:
            return video.sample(sampling.clamp(span, video.duration), self._options, min_size)

    def _open_video(self, file: IO[bytes]) -> Animation | Video:
        from vlmbatch.media import animation, images

        if (image := images.open_image(file)) is not None:
            return animation.Animation(file, image, self._budget)
        from vlmbatch.media.video import Video

        return Video(file, self._budget)


def is_remote(media: Media) -> bool:
    """Tell whether loading it means a download."""
    return media.data is None and scheme_of(media.location or "") not in ("", "file", "data")


def _is_pixels(media: Media) -> bool:
    return media.data is not None and not isinstance(media.data, bytes | bytearray | memoryview)


@contextmanager
def _as_row_error(media: Media) -> Iterator[None]:
    """Name the file in every failure. Decoders meet damage with exceptions of every type."""
    try:
        yield
    except Exception as error:
        cause = _row_error(error)
        name = printable_location(media.location or "data:", media.kind)
        raise RowError(cause.kind, f"{name}: {cause.message.rstrip('.')}.") from error


def _row_error(error: Exception) -> RowError:
    from PIL import Image

    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "there is not enough memory to decode it")
    if isinstance(error, Image.DecompressionBombError):
        return RowError("too_large", describe(error))
    return RowError("decode", f"it cannot be decoded ({getattr(error, 'strerror', None) or describe(error)})")
