"""Read the letters in a strip, and tell which way up it is."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from vlmbatch.ocr.networks import FLIP_CLASSIFIER, RECOGNISER, on_all_cores
from vlmbatch.ocr.strips import Strip

_HEIGHT, _STEP = 48, 8  # the recogniser names a letter or a blank for each step
UNREAD = "\ufffd"  # stands for about one letter of print that was passed over
_UNREAD_STEPS = 8
_MOST_WIDTH = 6400
_FLIP_WIDTH = 192
_SPACE = 0.15  # the probability from which a gap is a space
_LETTER_SIZE = 11, 15  # the least width and height of a mark that must be a letter
_REACH = 3  # pixels beside its mark at which a letter may be named
_GREEK_AND_LATIN = re.compile(r"\b(?=\w*[A-Za-z])(?:\w*?[Α-ω]){2}")


@functools.cache
def alphabet() -> list[str]:
    return ["", *RECOGNISER.session.get_modelmeta().custom_metadata_map["character"].split("\n"), " "]


def recognise(image: Image.Image, strips: Sequence[Strip]) -> list[Strip]:
    """Gives the strips with their text, and its mean probability as their score."""
    return on_all_cores(functools.partial(_read, image), strips)


def is_upside_down(image: Image.Image, strips: Sequence[Strip]) -> bool:
    """Judges by the middles of the longest strips, each of which the classifier is shown both ways up."""

    def lead(strip: Strip) -> float:
        middle = replace(strip, length=strip.height * _FLIP_WIDTH / _HEIGHT, bend=0)
        cut = middle.cut_from(image, (_FLIP_WIDTH, _HEIGHT))
        return float(FLIP_CLASSIFIER(cut)[1] - FLIP_CLASSIFIER(cut.rotate(180))[1])

    longest = sorted(strips, key=lambda one: -one.length / one.height)[:6]
    leads = on_all_cores(lead, longest)
    if abs(sum(leads)) >= max(2, 0.6 * len(leads)):
        return sum(leads) > 0
    # It knows few scripts and typefaces, so the recogniser has the last word.
    middles = [replace(one, length=min(one.length, 10 * one.height), bend=0) for one in longest]
    upright, flipped = (legibility(recognise(image, [one.turned(n) for one in middles])) for n in (0, 2))
    return flipped * (1 + 0.1 * float(np.mean(leads))) > 1.05 * upright + 1


def legibility(strips: Sequence[Strip]) -> float:
    return sum(one.score**4 * len(one.text.replace(UNREAD, "")) for one in strips)


def _read(image: Image.Image, strip: Strip) -> Strip:
    steps = round(_HEIGHT * strip.length / strip.height / _STEP)
    cut = strip.cut_from(image, (min(_MOST_WIDTH, max(2, steps) * _STEP), _HEIGHT))
    padded = Image.new(
        "RGB", (max(cut.width + _STEP, 2 * _HEIGHT), _HEIGHT), (128, 128, 128)
    )  # as in training
    padded.paste(cut)
    probabilities, grey = RECOGNISER(padded)[: cut.width // _STEP + 1], np.asarray(cut.convert("L"))
    text, score, places = _decoded(probabilities, _inked_steps(grey))
    return replace(strip, text=_plain(text), score=score, lost=_lost_letters(text, places, grey))


def _lost_letters(text: str, places: list[float], grey: np.ndarray) -> int:
    """The recogniser is sure of a blank or a look-alike where it lacks a letter, so its scores do not tell.

    Counts the marks in words for which no letter was named, and the words that change their script.
    """
    if "W" in map(unicodedata.east_asian_width, text):  # an ideograph has several marks
        return 0
    ink = abs(grey[10:40] - np.median(grey)) > 0.45 * np.ptp(grey)
    edges = np.flatnonzero(np.diff(ink.any(axis=0), prepend=False, append=False)).tolist()
    sides, lost = [-_HEIGHT, *edges, ink.shape[1] + _HEIGHT], len(_GREEK_AND_LATIN.findall(text))
    for before, left, right, after in zip(sides[::2], sides[1::2], sides[2::2], sides[3::2], strict=False):
        if right - left >= _LETTER_SIZE[0] and ink[:, left:right].any(axis=1).sum() >= _LETTER_SIZE[1]:
            places = [place for place in places if place >= left - _REACH]
            if places and places[0] <= right + _REACH:
                del places[0]
            else:  # an icon stands apart, and a neighbour's letter is cut off
                lost += min(left - before, after - right) <= _STEP and 0 < left < right < ink.shape[1]
    return lost


def _inked_steps(grey: np.ndarray) -> np.ndarray:
    """Looks above the baseline, and so past underlines and rows of dots."""
    steps = grey[16:27].reshape(11, -1, _STEP)
    return np.ptp(steps, axis=2).max(axis=0) > 0.4 * np.ptp(grey)


def _decoded(probabilities: np.ndarray, inked: np.ndarray) -> tuple[str, float, list[float]]:
    """Takes the likeliest letter of each step, once for steps in a row. Also gives each letter's place.

    The recogniser is shy of spaces, and gives blanks for letters that it does not know.
    """
    best, letters = probabilities.argmax(axis=1).tolist(), alphabet()
    text, scores, places, space = "", [], [], 0.0
    for index, group in itertools.groupby(range(len(best)), best.__getitem__):
        steps, letter = list(group), letters[index]
        if not letter.strip():
            space = max(space, 1.0 if letter else probabilities[steps, -1].max())
            if (unread := int(inked[steps[0] : steps[-1] + 1].sum())) >= _UNREAD_STEPS:
                text += " " * bool(text) + UNREAD * (unread // 3)
            continue
        is_in_number = letter in "0123456789.," and text[-1:] in "0123456789.,"
        text += " " * bool(text and space > (0.5 if is_in_number else _SPACE)) + letter
        scores.append(probabilities[steps, index].max())
        places.append((steps[0] + len(steps) / 2) * _STEP)
        space = 0.0
    return text, float(np.mean(scores)) if scores else 0.0, places


def _plain(text: str) -> str:
    """The recogniser also writes Chinese brackets and colons between Latin words."""
    widths = [unicodedata.east_asian_width(letter) for letter in text]
    if "W" in widths or "F" not in widths:
        return text
    return "".join(
        unicodedata.normalize("NFKC", letter) if width == "F" else letter
        for letter, width in zip(text, widths, strict=True)
    )
