"""One entry point from a `Media` to its pixels or samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, TYPE_CHECKING

from vlmbatch.errors import RowError, describe
from vlmbatch.media import sampling
from vlmbatch.media.audio import decode_audio
from vlmbatch.media.budget import MemoryBudget
from vlmbatch.media.decoded import Clip, Needed, Picture, Sound, Span
from vlmbatch.media.locations import name_of
from vlmbatch.media.sources import Sources
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

if TYPE_CHECKING:
    from vlmbatch.media.animation import Animation
    from vlmbatch.media.video import Video


class MediaLoader:
    """Thread-safe. Its methods raise only RowError.

    `memory` is a number of bytes that the decodes in flight share; a decode waits until there is room.
    """

    def __init__(self, options: MediaOptions, memory: int | None = None) -> None:
        self._options = options
        self._sources = Sources(options)
        self._budget = MemoryBudget(memory)

    def load(
        self, media: Media, needed: Needed | None = None, span: Span | None = None
    ) -> Picture | Clip | Sound:
        """Fetch and decode. An "image" that proves to be a video gives a Clip; a "video" always does.

        `needed(width, height)` of the upright original gives the least size that the model needs.
        Decoding may shrink the image, but never below that.
        """
        with _as_row_error(media):
            if _is_pixels(media):
                return self._load_pixels(media, needed)
            try:
                with self._sources.open(media) as file:
                    return self._decode(media, file, needed, span)
            finally:
                if span is not None:
                    self._sources.release(media)

    def segments(self, media: Media) -> list[Span]:
        """The stretches for `options.segment`. A download is kept until each has been loaded."""
        with _as_row_error(media):
            if _is_pixels(media):
                return [(0.0, 0.0)]
            with self._sources.open(media) as file, closing(self._open_video(file)) as video:
                spans = sampling.stretches(video.duration, self._options.segment)
                self._sources.keep(media, file, len(spans))
                return spans

    def check(self, media: Media) -> None:
        """Raise what `load` would. Only decoding shows damage, so this decodes, at the least size."""
        self.load(media, lambda width, height: (1, 1))

    def close(self) -> None:
        """Cancel downloads, and drop those that were kept."""
        self._sources.close()

    def _load_pixels(self, media: Media, needed: Needed | None) -> Picture | Clip:
        from vlmbatch.media.images import decode_inline

        if media.kind == "audio":
            raise RowError("unsupported", "it must be the bytes of a sound file, which give its sample rate")
        picture = decode_inline(media.data, needed, self._budget)
        return Clip.still(picture) if media.kind == "video" else picture

    def _decode(
        self, media: Media, file: IO[bytes], needed: Needed | None, span: Span | None
    ) -> Picture | Clip | Sound:
        from vlmbatch.media import formats, images

        if media.kind == "audio":
            return decode_audio(file, self._budget)
        if media.kind == "image" and not formats.is_video(file):
            image = formats.open_image(file)
            if image is None:
                raise formats.unknown_format(file, "an image")
            return images.decode_image(image, needed, self._budget)
        with closing(self._open_video(file)) as video:
            return video.sample(sampling.clamp(span, video.duration), self._options, needed)

    def _open_video(self, file: IO[bytes]) -> Animation | Video:
        from vlmbatch.media import animation, formats

        if (image := formats.open_image(file)) is not None:
            return animation.Animation(file, image, self._budget)
        from vlmbatch.media.video import Video

        return Video(file, self._budget)


def _is_pixels(media: Media) -> bool:
    return media.data is not None and not isinstance(media.data, bytes | bytearray | memoryview)


@contextmanager
def _as_row_error(media: Media) -> Iterator[None]:
    """Name the file in every failure. Decoders meet damage with exceptions of every type."""
    try:
        yield
    except Exception as error:
        cause = _row_error(error)
        raise RowError(cause.kind, f"{name_of(media)}: {cause.message.rstrip('.')}.") from error


def _row_error(error: Exception) -> RowError:
    from PIL import Image

    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "there is not enough memory to decode it")
    if isinstance(error, Image.DecompressionBombError):
        return RowError("too_large", describe(error))
    return RowError("decode", f"it cannot be decoded ({getattr(error, 'strerror', None) or describe(error)})")
