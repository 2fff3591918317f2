"""Small pictures for the page. Each costs a decode and some 15 kB, so a large report embeds only some."""

import base64
import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.files import draft_path
from vlmbatch.inputs.names import stamp_of
from vlmbatch.review.originals import Originals
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Media, Record

_SIDE = 360
_MAX_FRAMES = 4  # of a video with boxes
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.jpg")
_UNREADABLE = ("manifest", "not_found", "not_allowed", "fetch", "decode", "too_large")
ThumbnailUrls = list[tuple[float | None, str]]  # each picture's time in its video, and its URL


class ThumbnailCandidate(NamedTuple):
    number: int  # of the row
    is_shown: bool  # whether a browser can show its original
    confidence: float | None


def has_picture(row: ReviewRow) -> bool:
    """Media that the run could not read, or was not allowed to, is not tried again."""
    return row.has_image and row.get("error_kind") not in _UNREADABLE


def choose(candidates: Sequence[ThumbnailCandidate], count: int) -> set[int]:
    """Picks the rows that would have no picture, and then those near the top in either order."""
    ranks = {number: place for place, (number, _, _) in enumerate(candidates)}
    doubtful = sorted((confidence, number) for number, _, confidence in candidates if confidence is not None)
    for place, (_, number) in enumerate(doubtful):
        ranks[number] = min(ranks[number], place)
    ranked = sorted((is_shown, ranks[number], number) for number, is_shown, _ in candidates)
    return {number for _, _, number in ranked[:count]}


class Thumbnails:
    """Makes thumbnails: in the page for the `embedded` rows, and in `folder`, if given, for all others."""

    def __init__(
        self, results: ReviewResults, originals: Originals, embedded: set[int], folder: Path | None
    ) -> None:
        self._results = results
        self._boxes_step = results.step("boxes")
        self._originals = originals
        self._embedded = embedded
        self._folder = folder
        self._used: set[str] = set()
        self.failures: list[RowError] = []

    def make(self) -> Iterator[tuple[int, ThumbnailUrls | str]]:
        """Yields each row's number with its thumbnails, or with the kind of error that prevented them."""
        if self._folder:
            self._folder.mkdir(exist_ok=True)
        wanted = (
            (row, (number, row))
            for number, row in enumerate(self._results.rows() if self._embedded or self._folder else ())
            if number in self._embedded or (self._folder and has_picture(row))
        )
        for (number, _), urls in self._originals.map(self._urls, wanted):
            if isinstance(urls, RowError):
                self.failures.append(urls)
            yield number, urls.kind if isinstance(urls, RowError) else urls

    def remove_unused(self) -> None:
        for file in self._folder.iterdir() if self._folder else ():
            if _OUR_FILE.fullmatch(file.name) and file.name not in self._used:
                file.unlink()

    def _urls(self, item: tuple[int, ReviewRow], media: Media) -> ThumbnailUrls:
        number, row = item
        times = _times(row, row.get(self._boxes_step.column) if self._boxes_step else None)
        if self._folder is None or number in self._embedded:
            encoded = ((time, base64.b64encode(self._jpeg(media, time, row.page))) for time in times)
            return [(time, f"data:image/jpeg;base64,{data.decode()}") for time, data in encoded]
        return [(time, self._file(self._folder, media, time, row.page)) for time in times]

    def _file(self, folder: Path, media: Media, time: float | None, page: int | None) -> str:
        digest = hashlib.sha256(repr((media.location, stamp_of(media.location or ""), time, page)).encode())
        digest.update(media.data if media.data is not None else b"")
        file = folder / f"{digest.hexdigest()[:32]}.jpg"
        self._used.add(file.name)
        if not file.exists():
            draft = draft_path(file)
            draft.write_bytes(self._jpeg(media, time, page))
            with contextlib.suppress(FileNotFoundError):  # another row about the same file was quicker
                os.replace(draft, file)
        return f"{quote(os.fsencode(folder.name))}/{file.name}"

    def _jpeg(self, media: Media, time: float | None, page: int | None) -> bytes:
        image = self._originals.picture(media, time, page, _fitted).image
        image.thumbnail((_SIDE, _SIDE), Image.Resampling.BICUBIC)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=72)
        return buffer.getvalue()


def _fitted(width: int, height: int) -> tuple[int, int]:
    scale = min(1, _SIDE / max(width, height))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _times(row: ReviewRow, boxes: list[Record] | None) -> list[float | None]:
    """Returns the times of the frames with the best boxes, or else of the middle frame."""
    if not row.is_video:
        return [None]
    times = dict.fromkeys(box["time"] for box in boxes or () if box.get("time") is not None)
    return list(times)[:_MAX_FRAMES] or [row.middle_time]
