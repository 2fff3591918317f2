"""Reads the inputs: each file once, whatever its names, and each content once, however many files have it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, cast

import numpy as np
import xxhash

from vlmbatch.cache import CacheTable, Fields
from vlmbatch.duplicates.candidates import SIDE
from vlmbatch.duplicates.geometry import grey_of
from vlmbatch.duplicates.headers import read_header
from vlmbatch.duplicates.threads import Threads
from vlmbatch.errors import RowError
from vlmbatch.inputs.names import file_url_path, scheme_of
from vlmbatch.media import Clip, MediaLoader, Picture, is_remote, limits
from vlmbatch.media.decoded import MinSize, Size, Span
from vlmbatch.options import InputOptions, MediaOptions
from vlmbatch.rows import Media, Row


@dataclass(slots=True, eq=False)
class InputFile:
    """An input that was read. Inline data is in a temporary file, or it would fill the memory."""

    id: str
    source: str | None
    media: tuple[Media, ...]
    contents: tuple[str, ...] = ()  # a hash of each of the media
    size: int | None = None  # in bytes
    identity: object = None  # which all names of one file share
    modified: float = np.inf
    is_link: bool = False
    is_indirect: bool = False  # it is a link, or lies in a folder that is one
    number: int = 0  # in input order

    def take_name(self, other: "InputFile") -> None:
        self.id, self.source, self.media, self.number = other.id, other.source, other.media, other.number
        self.is_link, self.is_indirect = other.is_link, other.is_indirect

    @property
    def precedence(self) -> tuple[bool, float, int, int]:
        """Where the content leaves it open, the least is kept. A copy is newer, or has a longer name."""
        return self.is_link, self.modified, len(os.path.basename(self.source or "")), self.number


@dataclass(frozen=True, slots=True)
class FilePart:
    """What a row of the result is about: the whole file, a segment of its video, or a page."""

    span: Span | None
    page: int | None
    size: Size
    pages: int  # that it stands for
    coarseness: float  # of its compression
    profile_bytes: int
    decoding: str  # two files whose thumbnails were made in the same way have the same


@dataclass(slots=True, eq=False)
class Entry:
    """A part, and the files that have it byte for byte."""

    part: FilePart
    files: list[InputFile] = field(default_factory=list)

    @property
    def key(self) -> tuple[object, ...]:
        return self.files[0].contents, self.part.span, self.part.page

    @property
    def is_remote(self) -> bool:
        return any(map(is_remote, self.files[0].media))


class Unreadable(RowError):
    """A file has failed, after it was first read."""

    def __init__(self, file: InputFile, cause: RowError) -> None:
        super().__init__(cause.kind, cause.message)
        self.file = file


def _thumbnail_source(width: int, height: int) -> Size:
    """Gives a size at which a thumbnail hardly depends on how the picture was decoded."""
    side = min(max(160, min(width, height) // 3), 375)
    return side, side


def local_path(media: Media) -> str:
    location = media.location or ""
    return file_url_path(location) if scheme_of(location) == "file" else location


class FileReader:
    """Its methods run on `threads`."""

    def __init__(
        self, options: MediaOptions, inputs: InputOptions, memory: int, threads: Threads, kept: CacheTable
    ) -> None:
        self.options, self.loader = options, MediaLoader(options, memory)
        self.settings = inputs.pages, options.frames, options.fps, options.segment
        self._by_page, self._threads, self._kept = inputs.pages, threads, kept
        self._spool = tempfile.TemporaryDirectory(prefix="vlmbatch-")
        # The user's --allow-path does not cover our own temporary files.
        self._spool_loader = MediaLoader(replace(options, allow_paths=()), memory)

    def close(self) -> None:
        self.loader.close()
        self._spool.cleanup()

    def read(self, row: Row) -> tuple[InputFile, list[FilePart], np.ndarray]:
        """Gives the file, its parts and their thumbnails."""
        if row.error:
            raise row.error
        if not row.media or any(media.kind == "audio" for media in row.media):
            raise RowError("unsupported", "it has no image or video, or has a sound.")
        file = InputFile(row.id, row.source, row.media)
        with self.reading(file):
            file.media = tuple(map(self._spooled, row.media))
            row.drop_inline_data()
            with self.holding(file):
                self._identify(file, is_inline=file.media != row.media)
                key = "parts", file.contents[0], file.media[0].kind, self.settings
                kept = self._kept.cached(key, partial(self._thumbnails, file))
        parts = [
            FilePart(span and tuple(span), page, tuple(size), *rest)
            for span, page, size, *rest in kept["parts"]
        ]
        return file, parts, kept["thumbnails"]

    @contextmanager
    def reading(self, file: InputFile) -> Iterator[None]:
        """Blames the file for what fails in the block."""
        try:
            yield
        except Unreadable:
            raise
        except (RowError, OSError) as error:
            raise Unreadable(file, limits.row_error(error)) from error

    @contextmanager
    def holding(self, file: InputFile) -> Iterator[None]:
        """Downloads it once for the whole block."""
        with ExitStack() as stack:
            for media in filter(is_remote, file.media):
                with self._in_time(file, media):
                    stack.enter_context(self.loader.holding(media))
            yield

    @contextmanager
    def opened(self, file: InputFile, media: Media) -> Iterator[IO[bytes]]:
        with self._in_time(file, media), self._loader_of(media).open(media) as stream:
            yield stream

    def load(
        self, file: InputFile, media: Media, min_size: MinSize, span: Span | None, page: int | None
    ) -> Any:
        with self._in_time(file, media):
            return self._loader_of(media).load(media, min_size, span, page)

    def check_unchanged(self, file: InputFile) -> None:
        """What was decoded must be what was hashed, as it is kept under that hash."""
        for media, content in zip(file.media, file.contents, strict=True):
            with self.opened(file, media) as stream:
                if self._content(media, stream) != content:
                    raise Unreadable(file, RowError("fetch", "it changed while it was being read."))

    @contextmanager
    def _in_time(self, file: InputFile, media: Media) -> Iterator[None]:
        with self.reading(file), self._threads.deadline(media, partial(Unreadable, file)):
            yield

    def _loader_of(self, media: Media) -> MediaLoader:
        return self._spool_loader if (media.location or "").startswith(self._spool.name) else self.loader

    def _spooled(self, media: Media) -> Media:
        if media.data is None and not (media.location or "").startswith("data:"):
            return media
        with tempfile.NamedTemporaryFile(dir=self._spool.name, delete=False) as spooled:
            if media.data is None or isinstance(media.data, bytes | bytearray | memoryview):
                shutil.copyfileobj(self.loader.open(media), spooled)
            else:
                cast(Picture, self.loader.load(replace(media, kind="image"))).image.save(spooled, "PPM")
        return Media(media.kind, spooled.name)

    def _identify(self, file: InputFile, is_inline: bool) -> None:
        identities: list[object] = []
        for media in file.media:
            with self.opened(file, media) as stream:
                file.contents += (self._content(media, stream),)
                file.size = (file.size or 0) + stream.seek(0, os.SEEK_END)
                if is_remote(media):
                    identities.append(media.location)
                    continue
                status, path = os.fstat(stream.fileno()), local_path(media)
                real = os.path.realpath(path)
                identities.append((status.st_dev, status.st_ino) if status.st_ino else real)
                if not is_inline:
                    file.modified, file.is_link = status.st_mtime, os.path.islink(path)
                    file.is_indirect = real != path
        file.identity = tuple(identities)

    def _content(self, media: Media, stream: IO[bytes]) -> str:
        def digest() -> Fields:
            hashed = xxhash.xxh3_128()
            stream.seek(0)
            while block := stream.read(2**20):
                hashed.update(block)
            return {"digest": hashed.hexdigest()}

        if is_remote(media) or self._loader_of(media) is not self.loader:
            return digest()["digest"]
        # A program can set a file's modification time back, but not the time of its last change.
        status = os.fstat(stream.fileno())
        key = "content", media.location, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return self._kept.cached(key, digest)["digest"]

    def _thumbnails(self, file: InputFile) -> Fields:
        media, parts, thumbnails = file.media[0], [], []
        spans: list[Span] | list[None] = [None]
        pages: range | list[None] = [None]
        with self.opened(file, media) as stream:
            header = read_header(stream)
            if media.kind == "video" and self.options.segment:
                spans = self._loader_of(media).segments(media)
            elif self._by_page and (count := self._loader_of(media).page_count(media)):
                pages = range(1, count + 1)
        for span in spans:
            for page in pages:
                loaded = self.load(file, media, _thumbnail_source, span, page)
                frames = loaded.frames if isinstance(loaded, Clip) else [loaded]
                greys = [grey_of(frame, (SIDE, SIDE)) for frame in frames]
                thumbnails.append(greys[0] if len(greys) == 1 else np.mean(greys, axis=0).round())
                shown = (loaded.start, loaded.end) if isinstance(loaded, Clip) else None
                size, page_count = (frames[0].width, frames[0].height), 1 if page else frames[0].pages
                stored = header.coarseness, len(header.profile), f"{header.format} {header.stored_turn}"
                parts.append((shown, page, size, page_count, *stored))
        self.check_unchanged(file)
        return {"parts": parts, "thumbnails": np.array(thumbnails, np.uint8)}
