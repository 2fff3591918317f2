"""Decides whether one entry is a copy of another, from their pixels at a size where words differ."""

import math
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import cachetools
import numpy as np

from vlmbatch.duplicates import origin
from vlmbatch.duplicates.difference import least_difference
from vlmbatch.duplicates.geometry import Placement, extent
from vlmbatch.duplicates.headers import FileHeader, read_header
from vlmbatch.duplicates.overlay import Overlay
from vlmbatch.duplicates.reading import Entry, FileReader, InputFile, Unreadable
from vlmbatch.media import Clip, Picture, sampling
from vlmbatch.media.decoded import Size, Span
from vlmbatch.options.run import DEFAULT_FRAMES
from vlmbatch.rows import Media

_MOST_PIXELS = 9e6  # which a 4K screen and a page at 300 dpi have; larger pictures are compared smaller
_KEPT_PIXELS, _KEPT_PICTURES = 30e6, 64  # of those that were decoded last
_SAME_SCALE = 1.02
_MOST_ENLARGED = 4.2  # beyond it, the smaller one is a thumbnail
_MOST_RESTORED = 1.3  # a crop that was brought back to the size of its original
_VIDEO_LEEWAY = 1.4  # its codecs spend their bits unevenly
_SAME_SECONDS = 0.25
_STILL_FORMATS = ("JPEG", "MPO", "TIFF", "BMP", "PPM", "HEIF", "pdf")


class PairVerdict(NamedTuple):
    difference: float  # as a share of what a copy may have; 0 for the same pixels
    may_keep: tuple[bool, bool] = (False, False)  # whether each holds all that the other does
    original: int | None = None  # which of them, if anything tells

    def swapped(self) -> "PairVerdict":
        return PairVerdict(
            self.difference, self.may_keep[::-1], None if self.original is None else 1 - self.original
        )


DIFFERENT = PairVerdict(math.inf)


class Comparer:
    """A difference above `limit` ends a comparison."""

    def __init__(self, reader: FileReader, limit: float) -> None:
        self._reader, self.limit = reader, limit
        self.settings = reader.settings, limit  # all that decides a verdict, but for the files
        decoded: cachetools.LRUCache = cachetools.LRUCache(_KEPT_PIXELS, _kept_pixels)
        self._still = cachetools.cached(decoded, lock=threading.Lock())(self._read_still)
        self._header, self._loudness = lru_cache(256)(self._read_header), lru_cache(16)(self._read_loudness)

    def compare(self, whole: Entry, part: Entry, about: Placement) -> PairVerdict:
        """`about` is where the thumbnail of `part` lies in that of `whole`."""
        if not has_same_length(whole, part):
            return DIFFERENT
        with self._reader.holding(whole.files[0]), self._reader.holding(part.files[0]):
            # The one with fewer pixels to what both show is the base, and is not resampled.
            if math.prod(_scales(whole.part.size, part.part.size, about)) >= 1 / _SAME_SCALE:
                verdict = self._compare(part, whole, about).swapped()
            else:
                verdict = self._compare(whole, part, about.inverse())
            for entry in (whole, part):
                self._reader.check_unchanged(entry.files[0])
        return verdict

    def _compare(self, base: Entry, other: Entry, about: Placement) -> PairVerdict:
        files, worst, first = (base.files[0], other.files[0]), 0.0, None
        leeway = _VIDEO_LEEWAY if _seconds(base) else 1
        for media in zip(files[0].media, files[1].media, strict=True):
            headers = self._header(files[0], media[0]), self._header(files[1], media[1])
            for pair in self._pictures((base, other), media, headers, about):
                if pair is None:
                    return DIFFERENT
                found, overlay = least_difference(*pair, headers, about, self.limit * leeway)
                found /= leeway
                if (worst := max(worst, found)) > self.limit or (
                    found and FileHeader.is_other_shot(*headers)
                ):
                    return DIFFERENT
                first = first or (overlay, headers)
        assert first is not None
        return self._with_sound(base, other, PairVerdict(worst, *self._keeper(base, other, *first)))

    def _keeper(
        self, base: Entry, other: Entry, overlay: Overlay, headers: tuple[FileHeader, FileHeader]
    ) -> tuple[tuple[bool, bool], int | None]:
        """Gives whether each could stand for both, and which is the original."""
        scales = _scales(other.part.size, base.part.size, overlay.placement)
        is_finer, is_coarser = max(scales) > _SAME_SCALE, min(scales) < 1 / _SAME_SCALE
        is_reduced = overlay.base.image.size != base.part.size
        # Resizing rounds a size. Without it, a shift by one pixel means another shot, or another crop.
        slack = 1.1 if is_finer or is_coarser or is_reduced else 0.4
        shown, size = overlay.placement.inverse(), extent(overlay.base)
        covers = shown.overhang(*size) <= slack, shown.shortfall(*size) <= slack
        is_base_enough = not is_finer or (not covers[1] and max(scales) <= _MOST_RESTORED)
        if covers[0] and not (is_base_enough or is_coarser) and min(scales) <= _MOST_ENLARGED:
            fine = overlay
            if is_reduced and not _seconds(base):  # the traces are in the finest detail
                one, another = (
                    self._still(one, one.files[0].media[0], one.part.size, 0) for one in (base, other)
                )
                fine = Overlay(one, another, overlay.placement)
            is_base_enough = origin.is_enlargement(fine, headers[0])
        may_keep = covers[0] and is_base_enough and not headers[1].is_raw, covers[1] and not headers[0].is_raw
        if not all(may_keep):
            return may_keep, may_keep.index(True) if any(may_keep) else None
        if is_finer or is_coarser:
            return may_keep, 0
        earlier = origin.earlier(overlay, *headers)
        sizes = (base.files[0].size or 0, other.files[0].size or 0)
        # More bytes mean better quality where no table tells it, or more metadata around the same JPEG.
        is_same_jpeg = overlay.is_identical and all(one.steps for one in headers)
        is_same_codec = headers[0].format == headers[1].format and not (
            headers[0].steps or headers[0].is_lossless
        )
        if earlier is None and sizes[0] != sizes[1] and (is_same_jpeg or is_same_codec):
            earlier = int(sizes[1] > sizes[0])
        return may_keep, earlier

    def _with_sound(self, base: Entry, other: Entry, verdict: PairVerdict) -> PairVerdict:
        """Videos with other sound are no copies, and a silent one is not the one to keep."""
        if not _seconds(base):
            return verdict
        sounds = []
        for entry in (base, other):
            start, end = (round(10 * edge) for edge in entry.part.span or (0, 0))
            sounds.append(self._loudness(entry.files[0])[start:end])
        heard = [bool(len(one) and one.max() > 1e-3) for one in sounds]
        if all(heard):
            one, another = (each[: min(map(len, sounds))] for each in sounds)
            cosine = np.vdot(one, another) / (np.linalg.norm(one) * np.linalg.norm(another) + 1e-9)
            return verdict if cosine > 0.97 else DIFFERENT
        if not any(heard):
            return verdict
        may_keep = verdict.may_keep[0] and heard[0], verdict.may_keep[1] and heard[1]
        return PairVerdict(verdict.difference, may_keep, heard.index(True) if any(may_keep) else None)

    def _pictures(
        self,
        entries: tuple[Entry, Entry],
        media: tuple[Media, Media],
        headers: tuple[FileHeader, FileHeader],
        about: Placement,
    ) -> Iterator[tuple[Picture, Picture] | None]:
        """Yields each pair of pages or frames, or None where one has no partner."""
        base, other = entries
        sizes = _decoded_sizes(base.part.size, other.part.size, about)
        if not _seconds(base) and all(one.format in _STILL_FORMATS for one in headers):
            for number in range(base.part.pages):
                one, another = map(self._still, entries, media, sizes, (number, number))
                yield one, another
            return
        for start, end in self._stretches(min(map(_seconds, entries))):
            clips: list[Clip] = []
            for entry, own, size in zip(entries, media, sizes, strict=True):
                offset = entry.part.span[0] if entry.part.span else 0
                span = (offset + start, offset + end) if end else None
                # As a video, an animation gives more than its first frame.
                load = partial(self._reader.load, entry.files[0], replace(own, kind="video"))
                clips.append(load(lambda *_, size=size: size, span, entry.part.page))
            if not end and abs(clips[0].duration - clips[1].duration) > _SAME_SECONDS:
                yield None
            if len(clips[0].frames) != len(clips[1].frames):
                yield None
            yield from zip(clips[0].frames, clips[1].frames, strict=False)

    def _stretches(self, seconds: float) -> list[Span]:
        """Unless the options say otherwise, a frame of every second is compared."""
        options = self._reader.options
        return sampling.segments(seconds, None if options.frames else DEFAULT_FRAMES / (options.fps or 1))

    def _read_still(self, entry: Entry, media: Media, size: Size, number: int) -> Picture:
        page = entry.part.page or (number + 1 if number else None)
        return self._reader.load(entry.files[0], replace(media, kind="image"), lambda *_: size, None, page)

    def _read_header(self, file: InputFile, media: Media) -> FileHeader:
        with self._reader.opened(file, media) as stream:
            return read_header(stream)

    def _read_loudness(self, file: InputFile) -> np.ndarray:
        """Gives it for each tenth of a second."""
        with suppress(Unreadable):  # it has no sound
            sound = self._reader.load(
                file, replace(file.media[0], kind="audio"), lambda *size: size, None, None
            )
            step = sound.rate // 10
            return sound.samples[: len(sound.samples) // step * step].reshape(-1, step).std(axis=1)
        return np.empty(0)


def _kept_pixels(picture: Picture) -> float:
    return max(math.prod(picture.image.size), _KEPT_PIXELS / _KEPT_PICTURES)


def _scales(whole: Size, part: Size, placement: Placement) -> tuple[float, float]:
    """How many pixels of the whole lie along one of the part's."""
    left, top, right, bottom = placement.edges
    width, height = part[::-1] if placement.turn & 4 else part
    return whole[0] * (right - left) / width, whole[1] * (bottom - top) / height


def _decoded_sizes(base: Size, other: Size, about: Placement) -> list[Size]:
    """Gives the least sizes at which to decode the two."""
    factor, scale = math.ceil(math.sqrt(math.prod(base) / _MOST_PIXELS)), min(_scales(other, base, about))
    if math.prod(other) <= _MOST_PIXELS:
        its_factor = 1.0
    else:  # the test for an enlargement looks a little beyond the base's detail
        its_factor = max(1, scale * factor / 1.25) if scale > _SAME_SCALE else factor
    return [
        (max(1, int(w / by)), max(1, int(h / by))) for (w, h), by in ((base, factor), (other, its_factor))
    ]


def _seconds(entry: Entry) -> float:
    return entry.part.span[1] - entry.part.span[0] if entry.part.span else 0.0


def has_same_length(one: Entry, other: Entry) -> bool:
    counts = {(entry.part.pages, len(entry.files[0].media), _seconds(entry) > 0) for entry in (one, other)}
    return len(counts) == 1 and abs(_seconds(one) - _seconds(other)) <= _SAME_SECONDS
