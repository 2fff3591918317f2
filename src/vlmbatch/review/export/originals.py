"""From a row of results back to the image or video that it is about."""

import functools
import os
import re
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, Self, TypeVar

from vlmbatch import machine
from vlmbatch.errors import RowError
from vlmbatch.inputs.names import extension, is_url, kind_of, url_path
from vlmbatch.media import Clip, MediaLoader, Picture, is_remote
from vlmbatch.media.decoded import MinSize
from vlmbatch.options import MediaOptions
from vlmbatch.review.export.inline import InlineMedia, is_manifest
from vlmbatch.rows import Media, Record
from vlmbatch.store.reader import ResultFile

T = TypeVar("T")
U = TypeVar("U")
_SPELLED_BYTE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")
_INSTANT = 0.0002  # seconds


def path_of(row: Record) -> str | None:
    """The row's own file on this machine, whether or not it is still there."""
    source = row.get("source")
    if not source or is_url(source) or is_manifest(source):
        return None
    if "\\x" not in source:
        return source
    # `source` spells out the bytes of a name that are not UTF-8.
    return os.fsdecode(_SPELLED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), os.fsencode(source)))


def has_image(row: Record) -> bool:
    """Or a video. Text-only rows and sounds have none."""
    return bool(row.get("source")) and kind_of(extension(name_of(row)), "image") != "audio"


def is_video(row: Record) -> bool:
    if row.get("frame_times") or row.get("end") is not None:
        return True
    return kind_of(extension(name_of(row)), "image") == "video"


def name_of(row: Record) -> str:
    """The last part of the row's path or URL."""
    source = row.get("source") or ""
    return (url_path(source) if is_url(source) else source).rpartition("/")[2]


def middle_of(row: Record) -> float | None:
    """The time of a frame that the model saw, halfway through a video row."""
    if times := row.get("frame_times"):
        return times[len(times) // 2]
    return None if row.get("end") is None else ((row.get("start") or 0) + row["end"]) / 2


class Originals:
    """`find` belongs to one thread; the other methods are thread-safe. All raise only RowError."""

    def __init__(self, results: ResultFile, no_remote: bool = False) -> None:
        options = MediaOptions(no_remote=no_remote, frames=1)
        self._loader = MediaLoader(options, memory=machine.memory_limit() // 4)
        self._inline = InlineMedia(results)
        self._downloading = threading.Lock()
        self._download = functools.lru_cache(maxsize=4)(self._copy)
        self._stack = ExitStack()
        for close in (self._download.cache_clear, self._inline.close, self._loader.close):
            self._stack.callback(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def find(self, row: Record) -> Media:
        source = row.get("source")
        if not source:
            raise RowError("not_found", "The row names no file.")
        if is_manifest(source):
            return self._inline.find(row)
        return Media("video" if is_video(row) else "image", path_of(row) or source)

    def open(self, media: Media) -> IO[bytes]:
        return self._loader.open(media)

    def picture(self, media: Media, time: float | None = None, needed: MinSize | None = None) -> Picture:
        """Upright, as the model saw it. Of a video, the frame at `time`, or else the middle one."""
        if time is not None and is_remote(media):
            with self._downloading:  # once for all of a video's frames and segments
                copy = self._download(media)
            return self.picture(Media(media.kind, copy.name), time, needed)
        decoded = self._loader.load(media, needed, None if time is None else (time, time + _INSTANT))
        if isinstance(decoded, Clip):
            return decoded.frames[0]
        if not isinstance(decoded, Picture):
            raise RowError("unsupported", "It is a sound.")
        return decoded

    def _copy(self, media: Media) -> IO[bytes]:
        copy = tempfile.NamedTemporaryFile(prefix="vlmbatch-")  # noqa: SIM115 (it lasts while it is cached)
        with self.open(media) as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        return copy

    def each(
        self, work: Callable[[T, Media], U], jobs: Iterable[tuple[Record, T]]
    ) -> Iterator[tuple[T, U | RowError]]:
        """Do `work` on each row's media, several at once. The answers come in order."""
        threads = machine.cores() + 2  # some wait for the disk or the network
        pool = ThreadPoolExecutor(threads, "vlmbatch-originals")
        self._stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        waiting: deque[tuple[T, Future[U] | RowError]] = deque()
        for row, job in jobs:
            try:
                waiting.append((job, pool.submit(work, job, self.find(row))))
            except RowError as error:
                waiting.append((job, error))
            if len(waiting) > 2 * threads:
                yield _settled(*waiting.popleft())
        while waiting:
            yield _settled(*waiting.popleft())


def _settled(job: T, answer: Future[U] | RowError) -> tuple[T, U | RowError]:
    try:
        return job, answer if isinstance(answer, RowError) else answer.result()
    except RowError as error:
        return job, error
