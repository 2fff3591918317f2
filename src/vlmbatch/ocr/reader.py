"""Read a picture or a page by the cheapest way that is right for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size, Word
from vlmbatch.media.source import MediaSource
from vlmbatch.ocr.detection import find_all_lines
from vlmbatch.ocr.layout import in_reading_order
from vlmbatch.ocr.scans import read_strips, scan
from vlmbatch.ocr.strips import Strip, main_angle
from vlmbatch.ocr.text_layer import TextLayer
from vlmbatch.rows import Record

_PIXELS = 8_000_000  # that a picture keeps, if it has them
_LEAST_SIDE = 1000  # and that a long one does
_SURE_ADDITION = 0.75  # the score from which print in a figure is added to a PDF's own text
_WORD_LETTERS = 6  # a lost letter spoils its word


@dataclass(frozen=True, slots=True)
class Reading:
    lines: list[
        Record
    ]  # in reading order, with `text`, `x1`, `y1`, `x2`, `y2`, `score` and in a video `time`
    width: int  # of the original, whose pixels the lines are in
    height: int
    method: str  # "pdf" for a PDF's own text, "ocr", or "pdf+ocr"
    quarters: int = 0  # how many times the picture must be turned anticlockwise to be upright

    @property
    def text(self) -> str:
        return "\n".join(line["text"] for line in self.lines)


def min_size(width: int, height: int) -> Size:
    scale = min(1, max(math.sqrt(_PIXELS / (width * height)), _LEAST_SIDE / min(width, height)))
    return math.ceil(width * scale), math.ceil(height * scale)


def read(source: MediaSource) -> Reading:
    """Any thread may call it. The networks are loaded when they are first needed."""
    if not source.is_crop:
        with source.deadline():
            words = source.loader.words(source.media, source.page)
        if words:
            return _read_page(source, words)
    media = source.decode(min_size)
    if isinstance(media, Picture):
        return read_picture(media)
    if isinstance(media, Clip):
        return _read_clip(media)
    raise RowError("unsupported", "A sound has no text to read.")


def read_picture(picture: Picture) -> Reading:
    scale = picture.width / picture.image.width
    return _reading(picture, [], [one.scaled(scale) for one in scan(picture.image)])


def _read_page(source: MediaSource, words: list[Word]) -> Reading:
    """Takes what holds of a PDF's own text, and reads whatever print that leaves out."""
    is_scan = any(word.is_invisible for word in words)
    # A page is rendered at twice the size that is asked for, and half of its resolution serves the checks.
    picture = source.decode(None if is_scan else lambda width, height: (width // 4, height // 4))
    assert isinstance(picture, Picture)
    layer = TextLayer(words, picture)
    if not (areas := layer.areas_left_out()):
        return _reading(picture, layer.strips, [])
    picture = source.decode(None)
    assert isinstance(picture, Picture)
    image = layer.erased_from(picture.image)
    if layer.share_left_out > 0.5:
        found = scan(image)
    else:
        found = read_strips(image, find_all_lines(image, areas), main_angle(layer.strips))
    if layer.strips:
        found = [one for one in found if _is_worth_adding(one) and not _is_among(one, layer.strips)]
    return _reading(picture, layer.strips, found)


def _is_worth_adding(strip: Strip) -> bool:
    """A lone letter in a figure is more often a part of its drawing."""
    return strip.score >= _SURE_ADDITION and (len(strip.text) > 1 or strip.text.isdigit())


def _is_among(strip: Strip, others: Sequence[Strip]) -> bool:
    return any(
        one.contains(strip) and abs(math.sin(one.angle - strip.angle)) < 0.2 and one.height < 2 * strip.height
        for one in others
    )


def _read_clip(clip: Clip) -> Reading:
    """Gives each line once, with the time of the first frame that shows it."""
    lines: list[Record] = []
    seen: set[str] = set()
    digests: set[str] = set()
    for frame, time in zip(clip.frames, clip.times, strict=True):
        if frame.digest not in digests:
            digests.add(frame.digest)
            own = read_picture(frame).lines
            lines += [line | {"time": time} for line in own if _letters(line) not in seen]
            seen.update(map(_letters, own))
    return Reading(lines, clip.frames[0].width, clip.frames[0].height, "ocr")


def _letters(line: Record) -> str:
    return "".join(filter(str.isalnum, line["text"])).casefold()


def _reading(picture: Picture, own: list[Strip], found: list[Strip]) -> Reading:
    lines = [_line(strips, picture) for strips in in_reading_order(own + found, len(own))]
    method = "ocr" if not own else "pdf+ocr" if found else "pdf"
    quarters = round(main_angle(own + found) / (math.pi / 2)) % 4
    return Reading(lines, picture.width, picture.height, method, quarters)


def _line(strips: list[Strip], picture: Picture) -> Record:
    lefts, tops, rights, bottoms = zip(*(one.bounds() for one in strips), strict=True)
    x1, x2 = (round(min(max(0.0, x), float(picture.width)), 1) for x in (min(lefts), max(rights)))
    y1, y2 = (round(min(max(0.0, y), float(picture.height)), 1) for y in (min(tops), max(bottoms)))
    letters = sum(len(one.text) + _WORD_LETTERS * one.lost for one in strips)
    score = sum(one.score * len(one.text) for one in strips) / letters
    text = " ".join(one.text for one in strips)
    return {"text": text, "x1": x1, "y1": y1, "x2": x2, "y2": y2, "score": round(score, 4)}
