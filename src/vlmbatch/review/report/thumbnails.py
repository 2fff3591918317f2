"""Small pictures for the page. Each costs a decode and some 15 kB, so a large report embeds only some."""

import base64
import contextlib
import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from vlmbatch.errors import RowError
from vlmbatch.files import draft_path
from vlmbatch.inputs.names import stamp_of
from vlmbatch.review.originals import Originals, has_picture
from vlmbatch.review.page.cards import frame_times
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Media

_SIDE, _LARGEST_SIDE = 360, 1024
_PIXELS = 1000 * _SIDE**2  # that a page holds, so that a few rows get larger thumbnails
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.jpg")
ThumbnailUrls = list[tuple[float | None, str]]  # each picture's time in its video, and its URL


class ThumbnailCandidate(NamedTuple):
    number: int  # of the row
    is_shown: bool  # whether a browser can show its original
    confidence: float | None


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
        self._side = min(_LARGEST_SIDE, max(_SIDE, math.isqrt(_PIXELS // max(1, len(embedded)))))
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
        times = frame_times(self._results, row)
        if self._folder is None or number in self._embedded:
            side = max(_SIDE, self._side // math.isqrt(len(times)))
            made = ((time, self._originals.jpeg(media, time, row.page, side)) for time in times)
            return [
                (time, f"data:image/jpeg;base64,{base64.b64encode(data).decode()}") for time, data in made
            ]
        return [(time, self._file(self._folder, media, time, row.page)) for time in times]

    def _file(self, folder: Path, media: Media, time: float | None, page: int | None) -> str:
        digest = hashlib.sha256(repr((media.location, stamp_of(media.location or ""), time, page)).encode())
        digest.update(media.data if media.data is not None else b"")
        file = folder / f"{digest.hexdigest()[:32]}.jpg"
        self._used.add(file.name)
        if not file.exists():
            draft = draft_path(file)
            draft.write_bytes(self._originals.jpeg(media, time, page, _SIDE))
            with contextlib.suppress(FileNotFoundError):  # another row about the same file was quicker
                os.replace(draft, file)
        return f"{quote(os.fsencode(folder.name))}/{file.name}"
