"""Draws boxes, labels and heat on an image, in place."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from vlmbatch.tasks.localize.found import Box

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Area = tuple[float, float, float, float]  # in pixels

# All light enough for black text.
_COLOURS = ("#ffd60a", "#4cc9f0", "#ff70a6", "#70e000", "#ff9f1c", "#c8a2ff", "#2ee6c5", "#f4f4f4")
_HEAT = np.array([(10, 10, 40), (110, 20, 130), (235, 70, 40), (255, 235, 80)])  # from cold to hot
# Pillow finds these by name, where they are installed. Its own font has only Latin letters.
_FONTS = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "Arial Unicode.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-zenhei.ttc",
    "DroidSansFallbackFull.ttf",
    "NotoSansArabic-Regular.ttf",
    "NotoSansDevanagari-Regular.ttf",
    "NotoSansThai-Regular.ttf",
    "FreeSerif.ttf",
)
_LONGEST_LABEL = 60
_lettering = threading.Lock()  # a FreeType face serves one thread at a time


def boxes(found: list[Box], phrases: list[str], image: Image.Image) -> None:
    pen, width = ImageDraw.Draw(image), max(1, round(_text_size(image) / 6))
    placed = []
    for box in sorted(found, key=lambda box: box.score or 0):  # the best on top
        x1, y1, x2, y2 = (edge * (side - 1) for edge, side in zip(box.edges, image.size * 2, strict=True))
        colour = _COLOURS[phrases.index(box.label) % len(_COLOURS)]
        pen.rectangle((x1, y1, x2, y2), outline=colour, width=width)
        score = "" if box.score is None else f" {box.score:.2f}"
        placed.append((_shortened(box.label) + score, (x1, y1), colour))
    taken: list[Area] = []
    for text, corner, colour in reversed(placed):
        taken.append(_label(image, text, corner, colour, taken))


def heat(values: np.ndarray, phrase: str, image: Image.Image) -> None:
    levels = Image.fromarray((values.clip(0, 1) * 255).astype(np.uint8))
    levels = levels.resize(image.size, Image.Resampling.BICUBIC)
    stops = np.linspace(0, 255, len(_HEAT))
    palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in _HEAT.T], axis=1)
    levels.putpalette(palette.astype(np.uint8).tobytes())
    image.paste(Image.blend(image, levels.convert("RGB"), 0.55))
    _label(image, _shortened(phrase), (0, 0), _COLOURS[-1], [])


def _label(
    image: Image.Image, text: str, corner: tuple[float, float], colour: str, taken: list[Area]
) -> Area:
    """Above the corner, or as near to that as the image and the other labels allow."""
    pen, size = ImageDraw.Draw(image), _text_size(image)
    with _lettering:
        font = _font(_font_for(frozenset(text)), size)
        left, top, right, bottom = pen.textbbox((0, 0), text, font)
        margin = size // 5
        width, height = right - left + 2 * margin, bottom - top + 2 * margin
        x, y = max(0, min(corner[0], image.width - width)), max(0, corner[1] - height)
        for x1, y1, x2, y2 in sorted(taken, key=lambda area: area[1]):
            if x < x2 and x1 < x + width and y < y2 and y1 < y + height and y2 + height < image.height:
                y = y2 + 1
        area = x, y, x + width, y + height
        pen.rectangle(area, fill=colour)
        pen.text((x + margin - left, y + margin - top), text, "black", font)
    return area


def _shortened(label: str) -> str:
    text = " ".join("".join(one if one.isprintable() else " " for one in label).split())
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 3]}..."


def _text_size(image: Image.Image) -> int:
    return max(11, round((image.width * image.height) ** 0.5 / 36))


@functools.lru_cache(maxsize=256)
def _font_for(letters: frozenset[str]) -> str | None:
    """The path of the first font that lacks the fewest of the letters."""

    def lacking(path: str | None) -> int:
        font = _font(path, 16)
        blank = bytes(font.getmask("\U0010ffff"))
        return sum(bytes(font.getmask(letter)) == blank for letter in letters - {" "})

    return min([*_installed(), None], key=lacking)


@functools.cache
def _installed() -> list[str]:
    paths = []
    for name in _FONTS:
        try:
            paths.append(str(ImageFont.truetype(name).path))
        except OSError:
            continue
    return paths


@functools.lru_cache(maxsize=32)
def _font(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
