"""The media of one part of a row: a whole input, a segment of its video, or a page."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from vlmbatch.media import MediaLoader
from vlmbatch.media.crops import Cutter
from vlmbatch.media.decoded import Clip, MinSize, Picture, Size, Sound, Span
from vlmbatch.media.looks import look_of
from vlmbatch.media.sampling import segments
from vlmbatch.media.source import MediaSource
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.rows import Media, Part, Record, Row
from vlmbatch.run.job import Job
from vlmbatch.tasks.base import Task

Decoded = Picture | Clip | Sound
Deadline = Callable[[], AbstractContextManager[None]]


class Extent(NamedTuple):
    """Which piece of its input a part is."""

    span: Span | None = None
    page: int | None = None

    @property
    def columns(self) -> Record:
        return dict(zip(("start", "end"), self.span or (), strict=False)) | (
            {"page": self.page} if self.page else {}
        )


def extents_of(row: Row, job: Job, loader: MediaLoader) -> list[Extent]:
    video = next((media for media in row.media if media.kind == "video"), None)
    if page := row.place.get("page"):
        return [Extent(page=page)]
    if video and (end := row.place.get("end")) is not None:
        start = row.place.get("start") or 0.0
        starts = [round(start + offset, 6) for offset, _ in segments(end - start, job.media.segment)]
        return [Extent(span) for span in zip(starts, [*starts[1:], end], strict=True)]
    if video and job.media.segment:
        return [Extent(span) for span in loader.segments(video)]
    if job.input.pages and row.media and (count := loader.page_count(row.media[0])):
        return [Extent(page=page) for page in range(1, count + 1)]
    return [Extent()]


class PartMedia:
    """Decodes once for each size that is needed, and preprocesses once for each model.

    It notes in the part what the decoder finds, such as its frames' times and its look.
    """

    def __init__(
        self, loader: MediaLoader, deadline: Deadline, media: tuple[Media, ...], part: Part, extent: Extent
    ) -> None:
        self._loader, self._deadline = loader, deadline
        self._media, self._part, self._extent = media, part, extent
        self._original: dict[int, Size] = {}
        self._kept: dict[Hashable, Any] = {}

    def sources(self) -> list[MediaSource]:
        def decode(index: int, min_size: MinSize | None) -> Decoded:
            decoded = self._decode(index, min_size or (lambda *size: size))
            if len(self._media) == 1:
                self._part.look = self._part.look or look_of([decoded])
            return decoded[0]

        page, reading = self._extent.page, (self._loader, self._deadline)
        return [
            MediaSource(media, None if index else page, functools.partial(decode, index), *reading)
            for index, media in enumerate(self._media)
        ]

    def preprocessed(self, task: Task, model: Preprocessor) -> list[Any]:
        min_size = functools.partial(task.min_size, model)
        decoded = [self._decode(index, min_size) for index in range(len(self._media))]
        self._part.look = self._part.look or look_of(decoded)
        return [self._preprocess(task, model, media) for media, _ in decoded]

    def clear(self) -> None:
        self._kept.clear()

    def frame(self, time: float | None, min_size: MinSize) -> Picture:
        if time is None and (times := self._part.place.get("frame_times")):  # a box that a person drew
            time = times[len(times) // 2]
        with self._deadline():
            return self._loader.frame(self._media[0], time, self._extent.page, min_size)

    def _preprocess(self, task: Task, model: Preprocessor, decoded: Decoded) -> Any:
        if type(task).preprocess is not Task.preprocess:
            return task.preprocess(model, decoded)
        if (key := (model, id(decoded))) not in self._kept:
            self._kept[key] = task.preprocess(model, decoded)
        return self._kept[key]

    def _decode(self, index: int, min_size: MinSize) -> tuple[Decoded, Size | None]:
        def noted(width: int, height: int) -> Size:
            self._original[index] = width, height
            return min_size(width, height)

        def size() -> Size | None:
            return min_size(*self._original[index]) if index in self._original else None

        if (index, size()) not in self._kept:
            decoded = self._load(index, noted)
            self._kept[index, size()] = decoded
        return self._kept[index, size()], size()

    def _load(self, index: int, min_size: MinSize) -> Decoded:
        media, (span, page), place = self._media[index], self._extent, self._part.place
        with self._deadline():
            decoded = self._loader.load(
                media, min_size, span if media.kind == "video" else None, None if index else page
            )
        if isinstance(decoded, Clip) and "frame_times" not in place:
            place.update(start=decoded.start, end=decoded.end, frame_times=decoded.times)
        elif isinstance(decoded, Picture) and decoded.pages > 1 and not page:
            place["pages_left_out"] = decoded.pages - 1
        return decoded


class CropMedia(PartMedia):
    """One box of a part, in the place of its media."""

    def __init__(self, whole: PartMedia, cutter: Cutter, box: Record) -> None:
        super().__init__(whole._loader, whole._deadline, whole._media[:1], Part(), whole._extent)
        self._cutter, self.box = cutter, box
        self.whole: Size | None = None  # the size of the picture, once the box has been cut from it

    def sources(self) -> list[MediaSource]:
        return [replace(source, is_crop=True) for source in super().sources()]

    def _load(self, index: int, min_size: MinSize) -> Picture:
        picture, self.whole = self._cutter.cut(self.box, min_size), self._cutter.whole
        return picture
