"""Draws boxes and heat on copies of the inputs, and writes them without harm to inputs or rows."""

import functools
import hashlib
import io
import logging
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vlmbatch.errors import UsageError, describe
from vlmbatch.files import replacing
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.media.decoded import Picture
from vlmbatch.rows import Row
from vlmbatch.tasks.localize.detections import Detection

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
_font_lock = threading.Lock()  # a FreeType face serves one thread at a time
_MARK = b"Drawn by vlmbatch"  # a JPEG comment: only files that have it are ever replaced
_OWN_NAME = re.compile(r"\.[0-9a-f]{16}\.(boxes|heat)\.jpg\Z")
_MOST_RAW_PIXELS = 2**20
_JPEG_SIDE = 65500
_write_lock = threading.Lock()  # rows that are listed twice have one drawing, and one draft of it


class Canvas:
    """An original that waits for its boxes. A large one waits compressed, as many rows are in flight."""

    def __init__(self, picture: Picture, time: float | None) -> None:
        self.digest, self.time = picture.digest, time
        self.page: int | None = None
        image = picture.image
        if (excess := max(image.size) / _JPEG_SIDE) > 1:
            image = image.resize((max(1, int(image.width / excess)), max(1, int(image.height / excess))))
        is_small = image.width * image.height <= _MOST_RAW_PIXELS
        self._kept = image if is_small else _jpeg(image, 95)

    def fresh(self) -> Image.Image:
        return Image.open(io.BytesIO(self._kept)) if isinstance(self._kept, bytes) else self._kept.copy()


class DrawingFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = Path(os.path.abspath(folder))
        nearest = next(path for path in (self._folder, *self._folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UsageError(f"Cannot draw into {self._folder}: {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"Cannot draw into {self._folder}: {nearest} is not writable.")

    def add_boxes(self, row: Row, canvas: Canvas, phrases: list[str], boxes: list[Detection]) -> None:
        name = _name(row, canvas, phrases, [])
        self._add(row, f"{name}.boxes.jpg", canvas, functools.partial(draw_boxes, boxes, phrases))

    def add_maps(self, row: Row, canvas: Canvas, maps: dict[str, np.ndarray]) -> None:
        for phrase, heat in maps.items():
            name = _name(row, canvas, [phrase], [_slug(phrase, 48)])
            self._add(row, f"{name}.heat.jpg", canvas, functools.partial(draw_heat, heat, phrase))

    def _add(self, row: Row, name: str, canvas: Canvas, draw: Callable[[Image.Image], None]) -> None:
        if _OWN_NAME.search(row.source or ""):
            return  # or a folder that is drawn into itself would grow with every run
        path = self._folder / name
        try:
            image = canvas.fresh()
            draw(image)
            data = _jpeg(image, 90)
            with _write_lock:
                self._folder.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(path) and not _is_own(path):
                    raise FileExistsError("another file has that name")
                with replacing(path) as file:
                    file.write(data)
        except (OSError, ValueError, MemoryError) as error:
            cause = getattr(error, "strerror", None) or describe(error)
            logging.getLogger("vlmbatch").warning(
                "Could not write %s: %s. The row keeps its boxes.", path, cause
            )


def _name(row: Row, canvas: Canvas, phrases: list[str], words: list[str]) -> str:
    """Readable at the start. The hash tells apart all that would be drawn differently, and nothing else."""
    identity = ascii((row.id, row.source or canvas.digest, canvas.time, phrases))
    moment = [] if canvas.time is None else [f"{canvas.time:09.3f}s"]
    moment += [f"p{canvas.page}"] if canvas.page else []
    name = _slug(without_secrets(row.id), 100)
    return ".".join([name, *moment, *words, hashlib.sha256(identity.encode()).hexdigest()[:16]])


def _slug(text: str, most_bytes: int) -> str:
    """The end of the text, in letters, digits, `-` and `_`."""
    plain = re.sub(r"[^\w-]+", "_", text)
    return plain.encode()[-most_bytes:].decode(errors="ignore").strip("-_") or "_"


def _jpeg(image: Image.Image, quality: int) -> bytes:
    data = io.BytesIO()
    image.save(data, "JPEG", quality=quality, subsampling=0, comment=_MARK)
    return data.getvalue()


def _is_own(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(256)


def draw_boxes(found: list[Detection], phrases: list[str], image: Image.Image) -> None:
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


def draw_heat(values: np.ndarray, phrase: str, image: Image.Image) -> None:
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
    with _font_lock:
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
        with suppress(OSError):
            paths.append(str(ImageFont.truetype(name).path))
    return paths


@functools.lru_cache(maxsize=32)
def _font(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
