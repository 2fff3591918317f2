"""Finds and decodes the image or video that a row of results is about."""

import functools
import io
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar, cast

from PIL import Image

from vlmbatch import machine
from vlmbatch.errors import RowError
from vlmbatch.inputs.inline import InlineMedia, manifest_of
from vlmbatch.media import MediaLoader, Picture, is_remote
from vlmbatch.media.decoded import MinSize
from vlmbatch.options import MediaOptions
from vlmbatch.ordering import ordered_map
from vlmbatch.results.steps import original_of
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import ReviewRow
from vlmbatch.review.writing import cannot_write
from vlmbatch.rows import Media

T = TypeVar("T")
U = TypeVar("U")
_UNREADABLE = ("manifest", "not_found", "not_allowed", "fetch", "decode", "too_large")


def has_picture(row: ReviewRow) -> bool:
    """Media that the run could not read, or was not allowed to, is not tried again."""
    kind = row.get("error_kind") or original_of(row).get("error_kind")
    return row.has_image and kind not in _UNREADABLE


class Originals:
    """Reads the media of a result file. `open` and `picture` are thread-safe, and raise only RowError."""

    def __init__(self, results: ReviewResults, no_remote: bool = False) -> None:
        options = MediaOptions(no_remote=no_remote)
        self._loader = MediaLoader(options, memory=machine.memory_limit() // 4)
        written = os.path.getmtime(results.path) if results.path.exists() else math.inf  # early in a run
        self._inline = InlineMedia(results.schema.names, written)
        self._downloading, self._finding = threading.Lock(), threading.Lock()
        self._download = functools.lru_cache(maxsize=4)(self._copy)

    def close(self) -> None:
        self._loader.close()
        self._inline.close()
        self._download.cache_clear()

    def map(
        self, function: Callable[[T, Media], U], items: Iterable[tuple[ReviewRow, T]]
    ) -> Iterator[tuple[T, U | RowError]]:
        """Calls `function` on each item and its row's media, in threads, and yields the results in order."""

        def attempt(found: tuple[T, Media | RowError]) -> tuple[T, U | RowError]:
            item, media = found
            try:
                return item, media if isinstance(media, RowError) else function(item, media)
            except RowError as error:
                return item, error

        workers = machine.cores() + 2  # some wait for the disk or the network
        return ordered_map(attempt, ((item, self.find(row)) for row, item in items), workers)

    def open(self, media: Media) -> IO[bytes]:
        return self._loader.open(media)

    def picture(
        self, media: Media, time: float | None, page: int | None, min_size: MinSize | None = None
    ) -> Picture:
        """Decodes the image upright. For a video, it is the frame at `time`, or else the middle one."""
        if (time is not None or page) and is_remote(media):
            with self._downloading:  # once for all of a video's frames, or a document's pages
                copy = self._download(media)
            return self.picture(Media(media.kind, copy.name), time, page, min_size)
        return self._loader.frame(media, time, page, min_size)

    def jpeg(self, media: Media, time: float | None, page: int | None, side: int, quality: int = 72) -> bytes:
        """Gives the picture for a browser, at most `side` pixels wide and high."""

        def fitted(width: int, height: int) -> tuple[int, int]:
            scale = side / max(width, height) if page else min(1, side / max(width, height))
            return max(1, int(width * scale)), max(1, int(height * scale))

        image, buffer = self.picture(media, time, page, fitted).image, io.BytesIO()
        image.thumbnail((side, side), Image.Resampling.BICUBIC)
        image.save(buffer, "JPEG", quality=quality)
        return buffer.getvalue()

    def jpeg_of(self, row: ReviewRow, time: float | None, side: int) -> bytes:
        with self._finding:
            media = self.find(row)
        if isinstance(media, RowError):
            raise media
        return self.jpeg(media, time, row.page, side, quality=85)

    def size_of(self, row: ReviewRow) -> tuple[int, int] | None:
        """Gives the upright size of a row that has a local file, if that can be decoded."""
        try:
            picture = self.picture(cast(Media, self.find(row)), row.middle_time, row.page, lambda *_: (1, 1))
        except RowError:
            return None
        return picture.width, picture.height

    def _copy(self, media: Media) -> IO[bytes]:
        copy = tempfile.NamedTemporaryFile(prefix="vlmbatch-")  # noqa: SIM115 (it lasts while it is cached)
        try:
            with self.open(media) as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
        except OSError as error:
            raise cannot_write(copy.name, error) from error
        return copy

    def find(self, row: ReviewRow) -> Media | RowError:
        if row.location and manifest_of(row.location):
            found = self._inline.find(row.location, row.stored_id)
            return found if isinstance(found, RowError) else found.media[0]
        return Media("video" if row.is_video else "image", row.path or row.location)
