"""A folder of drawings: their names, and writing them without harm to inputs or rows."""

from __future__ import annotations

import functools
import hashlib
import io
import logging
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from vlmbatch.errors import UsageError, describe
from vlmbatch.files import replacing
from vlmbatch.tasks.localize import drawing

if TYPE_CHECKING:
    import numpy as np

    from vlmbatch.media.decoded import Picture
    from vlmbatch.tasks.base import Sample
    from vlmbatch.tasks.localize.found import Box

_MARK = b"Drawn by vlmbatch"  # a JPEG comment: only files that have it are ever replaced
_OWN_NAME = re.compile(r"\.[0-9a-f]{16}\.(boxes|heat)\.jpg\Z")
_MOST_RAW_PIXELS = 2**20
_JPEG_SIDE = 65500
_writing = threading.Lock()  # rows that are listed twice have one drawing, and one draft of it


class Canvas:
    """An original that waits for its boxes. A large one waits compressed, as many rows are in flight."""

    def __init__(self, picture: Picture, time: float | None) -> None:
        self.digest, self.time = picture.digest, time
        image = picture.image
        if (excess := max(image.size) / _JPEG_SIDE) > 1:
            image = image.resize((max(1, int(image.width / excess)), max(1, int(image.height / excess))))
        is_small = image.width * image.height <= _MOST_RAW_PIXELS
        self._kept = image if is_small else _jpeg(image, 95)

    def fresh(self) -> Image.Image:
        return Image.open(io.BytesIO(self._kept)) if isinstance(self._kept, bytes) else self._kept.copy()


class Album:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not os.fspath(folder):
            raise UsageError("The name of a folder to draw into cannot be empty.")
        self._folder = Path(os.path.abspath(os.path.expanduser(folder)))
        nearest = next(path for path in (self._folder, *self._folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UsageError(f"Cannot draw into {self._folder}: {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"Cannot draw into {self._folder}: {nearest} is not writable.")

    def add_boxes(self, sample: Sample, canvas: Canvas, phrases: list[str], boxes: list[Box]) -> None:
        name = _name(sample, canvas, phrases, [])
        self._add(sample, f"{name}.boxes.jpg", canvas, functools.partial(drawing.boxes, boxes, phrases))

    def add_heat(self, sample: Sample, canvas: Canvas, phrase: str, heat: np.ndarray) -> None:
        name = _name(sample, canvas, [phrase], [_slug(phrase, 48)])
        self._add(sample, f"{name}.heat.jpg", canvas, functools.partial(drawing.heat, heat, phrase))

    def _add(self, sample: Sample, name: str, canvas: Canvas, draw: Callable[[Image.Image], None]) -> None:
        if _OWN_NAME.search(sample.row.source or ""):
            return  # or a folder that is drawn into itself would grow with every run
        path = self._folder / name
        try:
            image = canvas.fresh()
            draw(image)
            data = _jpeg(image, 90)
            with _writing:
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


def _name(sample: Sample, canvas: Canvas, phrases: list[str], words: list[str]) -> str:
    """Readable at the start. The hash tells apart all that would be drawn differently, and nothing else."""
    row = sample.row
    identity = ascii((row.id, row.source or canvas.digest, canvas.time, phrases))
    moment = [] if canvas.time is None else [f"{canvas.time:09.3f}s"]
    return ".".join([_slug(row.id, 100), *moment, *words, hashlib.sha256(identity.encode()).hexdigest()[:16]])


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
