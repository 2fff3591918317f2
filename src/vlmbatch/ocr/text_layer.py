"""Hold a PDF's own text against its page: which of it is true, and what print it leaves out."""

import cmath
import difflib
import heapq
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from vlmbatch.media.decoded import Picture, Word
from vlmbatch.ocr import ink
from vlmbatch.ocr.recognition import UNREAD, alphabet, recognise
from vlmbatch.ocr.strips import Area, Strip, ground_colour

_UNMAPPED = re.compile("[\x00-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff\U000f0000-\U0010ffff]")
_RESPELLED = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)} | {0xAD: "-"}
_AS_LATIN = str.maketrans("αβεζηικμνορτυχавекмнорстух", "abezhikmnoptyxabekmhopctyx")  # their capitals
_FONTS = 6  # the most that are checked
_WORD_GAP = 0.8  # in ems; a gutter may be as narrow as one
_AGREED = 0.97  # the share of a scanner's letters that we must read alike
_INK = 16  # levels of grey


class TextLayer:
    """`strips` is the text that holds, in the file's own order and in the pixels of the original."""

    def __init__(self, words: Sequence[Word], picture: Picture) -> None:
        self._image, self._scale = picture.image, picture.image.width / picture.width
        self._ink, self._size = ink.ink_of(self._image), (picture.width, picture.height)
        shown = [word for word in words if self._shows(word) and not _UNMAPPED.fullmatch(word.text)]
        false_fonts = self._false_fonts([word for word in shown if not word.is_invisible])
        runs = [
            run for run in _runs(shown) if _is_mapped(run) and false_fonts.isdisjoint(w.font for w in run)
        ]
        hidden = [_joined(run) for run in runs if run[0].is_invisible]
        self._take(runs)
        if hidden and not self._is_well_read(hidden):
            self._take([run for run in runs if not run[0].is_invisible])

    def areas_left_out(self) -> list[Area]:
        """Gives the areas, in the original's pixels, with ink that may be print."""
        return ink.areas_of(self._inky, self._size, self._scale)

    def erased_from(self, image: Image.Image) -> Image.Image:
        """Gives the original without this text. A watermark stays, as there may be print under it."""
        draw = ImageDraw.Draw(image := image.copy())
        for one in filter(self._is_plain, self.strips):
            draw.rectangle(_inked(one), ground_colour(image, one.bounds()))
        return image

    def _take(self, runs: list[list[Word]]) -> None:
        self.strips = [_joined(run) for run in runs]
        inked = self._ink > _INK
        everywhere = int(np.count_nonzero(inked))
        for one in filter(self._is_plain, self.strips):
            inked[ink.within(_inked(one), self._scale)] = False
        self.share_left_out = int(np.count_nonzero(inked)) / max(1, everywhere)
        self._inky = ink.inky_cells(inked)

    def _is_plain(self, strip: Strip) -> bool:
        return (
            abs(math.sin(2 * strip.angle)) < 0.1 and strip.height * self._scale < max(self._image.size) / 12
        )

    def _shows(self, word: Word) -> bool:
        """A word may be white on white, off the page, or under a black bar."""
        if not (cmath.isfinite(word.start + word.end) and word.end != word.start):
            return False
        up = (word.end - word.start) / abs(word.end - word.start) * -1j * word.em
        low, high = (0.05, 0.55) if word.text[0].isalnum() or len(word.text) > 3 else (-0.3, 0.9)
        points = [end + up * share for end in (word.start, word.end) for share in (low, high)]
        x, y = [point.real for point in points], [point.imag for point in points]
        marks = self._ink[ink.within((min(x), min(y), max(x), max(y)), self._scale)]
        return marks.size > 0 and bool(marks.max() > 2 or not any(map(str.isalnum, word.text)))

    def _false_fonts(self, words: list[Word]) -> set[int]:
        """A font may draw other letters than it names, so a word of each is read from the page."""
        fonts: dict[int, list[Word]] = {}
        for word in words:
            if 4 <= len(word.text) <= 150 and word.em * self._scale >= 7:
                fonts.setdefault(word.font, []).append(word)
        suspects = {
            font: heapq.nsmallest(3, own, key=lambda word: (-min(5, len(set(word.text))), len(word.text)))
            for font, own in sorted(fonts.items(), key=lambda pair: -len(pair[1]))[:_FONTS]
        }
        doubts = Counter[int]()
        for turn in range(3):  # one word that agrees clears its font
            samples = [own[turn] for own in suspects.values() if turn < len(own)]
            strips = [_joined([word]).scaled(self._scale) for word in samples]
            for word, seen in zip(samples, recognise(self._image, strips), strict=True):
                if _agreement(word.text, seen.text) >= 0.6:
                    del suspects[word.font]
                elif len(seen.text) >= 3 and UNREAD not in seen.text:
                    doubts[word.font] += seen.score >= (0.85 if _is_known(word.text) else 0.99)
        return {font for font, own in suspects.items() if 2 * doubts[font] > len(own)}

    def _is_well_read(self, strips: list[Strip]) -> bool:
        """Another program's OCR stands if it misses little and agrees with ours, or if we lack its script."""
        if not _is_known("".join(one.text for one in strips), _AGREED):
            return True
        long = [one for one in strips if len(one.text) >= 10] or strips
        samples = long[:: math.ceil(len(long) / 5)]
        seen = recognise(self._image, [one.scaled(self._scale) for one in samples])
        texts = ("".join(one.text for one in own) for own in (samples, seen))
        return self.share_left_out < 0.2 and _agreement(*texts) >= _AGREED


def _runs(words: list[Word]) -> Iterator[list[Word]]:
    """Joins the words that follow each other closely, both in the file and on the page."""
    run: list[Word] = []
    for word in words:
        if run and _gap(run[-1], word) > _WORD_GAP:
            yield run
            run = []
        run.append(word)
    if run:
        yield run


def _gap(before: Word, word: Word) -> float:
    forward, em = (before.end - before.start) / abs(before.end - before.start), max(before.em, word.em)
    start, end = ((point - before.end) / forward / em for point in (word.start, word.end))
    if abs(start.imag) > 0.65 or abs(cmath.phase(end - start)) > 0.1 or em > 2 * min(before.em, word.em):
        return math.inf
    if unicodedata.bidirectional(word.text[0]) in ("R", "AL") and start.real < 0:
        return abs(end.real + abs(before.end - before.start) / em)
    return start.real if start.real > -0.5 else math.inf


def _joined(run: list[Word]) -> Strip:
    text = run[0].text
    for before, word in itertools.pairwise(run):
        text += " " * (word.follows_space or _gap(before, word) > 0.12) + word.text
    main = max(run, key=lambda word: len(word.text))
    forward = (main.end - main.start) / abs(main.end - main.start)
    along = [((point - main.start) / forward).real for word in run for point in (word.start, word.end)]
    centre = main.start + forward * complex((min(along) + max(along)) / 2, -0.3 * main.em)
    text = unicodedata.normalize("NFC", _UNMAPPED.sub("", text).translate(_RESPELLED))
    length = max(along) - min(along) + 0.65 * main.em
    return Strip(centre.real, centre.imag, length, 1.3 * main.em, cmath.phase(forward), text=text)


def _inked(strip: Strip) -> Area:
    return replace(strip, length=strip.length - 0.25 * strip.height).bounds()


def _is_mapped(run: list[Word]) -> bool:
    """A line with letters that have no meaning is read from the page, unless we lack its script."""
    text = "".join(word.text for word in run)
    rest = _UNMAPPED.sub("", text)
    return rest == text or (len(rest) > 0.7 * len(text) and not _is_known(rest))


def _is_known(text: str, share: float = 0.8) -> bool:
    """Tells whether the recogniser has the letters of this text."""
    letters = [letter for letter in text if letter.isalpha()]
    return text.isascii() or sum(map(set(alphabet()).__contains__, letters)) >= share * len(letters)


def _agreement(one: str, other: str) -> float:
    a, b = (
        re.sub(r"[\s\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold().translate(_AS_LATIN)
        for text in (one, other)
    )
    return difflib.SequenceMatcher(None, a, b, autojunk=False).ratio()
