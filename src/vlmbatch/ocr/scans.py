"""Read the print in pixels, whichever way up they are."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from vlmbatch.ocr.detection import find_all_lines, find_missed_lines
from vlmbatch.ocr.recognition import UNREAD, is_upside_down, legibility, recognise
from vlmbatch.ocr.strips import Strip, main_angle

_LEGIBLE, _CLEAR = 0.5, 0.9
_IDEOGRAPH = re.compile("[\u3400-\u9fff]")


def scan(image: Image.Image) -> list[Strip]:
    """A turned page is turned back and looked at again, so that it reads exactly as the upright one."""
    angle = _direction(image, strips := find_all_lines(image))
    if not (quarters := round(angle / (math.pi / 2)) % 4):
        return _read_page(image, strips, angle)
    upright, turn = image.rotate(90 * quarters, expand=True), quarters * math.pi / 2
    centre = Strip(image.width / 2, image.height / 2, 1, 1, turn)

    def in_original(strip: Strip) -> Strip:
        x, y = centre.point(strip.x - upright.width / 2, strip.y - upright.height / 2)
        return replace(strip, x=x, y=y, angle=strip.angle + turn)

    return list(map(in_original, _read_page(upright, find_all_lines(upright), angle - turn)))


def _read_page(image: Image.Image, strips: list[Strip], angle: float) -> list[Strip]:
    read = read_strips(image, strips, angle)
    clear = [one for one in read if one.score >= _CLEAR and len(one.text) >= 0.7 * one.length / one.height]
    if not (missed := find_missed_lines(image, clear)):
        return read
    more = read_strips(image, missed, angle if clear else _direction(image, missed))
    for old in [one for one in read if one not in clear]:
        rivals = [one for one in more if old.contains(one) or one.contains(old)]
        if legibility(rivals) > legibility([old]):
            read.remove(old)
        else:
            more = [one for one in more if one not in rivals]
    return read + more


def read_strips(image: Image.Image, strips: Sequence[Strip], angle: float) -> list[Strip]:
    """Reads them in the page's direction, but one that lies across it both ways. Drops what is no text."""
    strips = [_facing(one, angle) for one in strips]
    read = recognise(image, strips)
    across = [n for n, one in enumerate(strips) if math.cos(one.angle - angle) < 0.5]
    for quarters in (1, 2, 3):  # two digits that stand close may look like one strip from top to bottom
        tried = [n for n in across if quarters == 2 or strips[n].length < 3 * strips[n].height]
        for n, other in zip(
            tried, recognise(image, [strips[n].turned(quarters) for n in tried]), strict=True
        ):
            read[n] = max(read[n], other, key=lambda one: legibility([one]))
    if _is_foreign(strips, read):
        return [_marked(one) for one in read if one.text]
    read = [replace(one, text=" ".join(one.text.replace(UNREAD, "").split())) for one in read]
    read = [one for one in read if one.score >= _LEGIBLE + 0.1 * (len(one.text) < 3)]
    ideographs = [len(_IDEOGRAPH.findall(one.text)) for one in read]
    if sum(ideographs) < 0.1 * sum(len(one.text) for one in read) and max(ideographs) < 3:
        read = [one for one in read if not _IDEOGRAPH.fullmatch(one.text)]  # an icon, or a cross in a chart
    # A wheel or a fence is easily taken for a letter or two, so those count only beside other text.
    is_text = any(one.score >= _least_score(sum(map(str.isalnum, one.text))) for one in read)
    return read if is_text else []


def _is_foreign(found: list[Strip], read: list[Strip]) -> bool:
    """Tells whether much of what is surely print was passed over, as a script that we lack is."""
    pairs = zip(found, read, strict=True)
    sure = [one.text for strip, one in pairs if strip.score >= 0.85 and strip.length > 5 * strip.height]
    return sum(text.count(UNREAD) for text in sure) >= max(12, 0.15 * sum(map(len, sure)))


def _marked(strip: Strip) -> Strip:
    share = 1 - strip.text.count(UNREAD) / len(strip.text)
    return replace(
        strip, text=re.sub(f"{UNREAD}[{UNREAD} ]*(?<! )", UNREAD, strip.text), score=strip.score * share
    )


def _least_score(letters: int) -> float:
    return (math.inf, 0.995, 0.98, 0.9)[letters] if letters < 4 else 0.7


def _direction(image: Image.Image, strips: list[Strip]) -> float:
    if not (long := [one for one in strips if one.is_long]):
        return 0.0
    angle = main_angle(long, math.pi)
    level = [_facing(one, angle) for one in long if abs(math.cos(one.angle - angle)) > 0.9]
    return angle + math.pi * is_upside_down(image, level)


def _facing(strip: Strip, angle: float) -> Strip:
    quarters = (angle - strip.angle) / (math.pi / 2)
    return strip.turned(2 * round(quarters / 2) if strip.is_long else round(quarters))
