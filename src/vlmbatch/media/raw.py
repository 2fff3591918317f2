"""Decode a camera RAW file with LibRaw, from its embedded preview where that is large enough."""

import io
import math
from contextlib import suppress
from typing import IO

import numpy as np
import rawpy
from PIL import ExifTags, Image

from vlmbatch.errors import RowError
from vlmbatch.media import images, limits
from vlmbatch.media.decoded import MinSize, Picture, Size

_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # the EXIF orientation for each of LibRaw's flips
_SENSOR_BYTES = 8  # a pixel, with room for a DNG that holds three colours
_OUTPUT_BYTES = 16  # a pixel: LibRaw's four 16-bit channels, its 8-bit result, and our copy
_BORDER = 0.02  # a full-size preview lacks a few rows and columns at the sensor's edge
_SRGB_CURVE = (2.4, 12.92)


def decode_raw(file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture | None:
    """Return None if LibRaw does not know the file."""
    with rawpy.RawPy() as raw:
        try:
            _open(raw, file)
        except rawpy.LibRawFileUnsupportedError:
            return None
        except rawpy.LibRawIOError as error:
            raise RowError("decode", "it is a camera RAW file that is damaged or cut short") from error
        limits.check_pixels(raw.sizes.raw_width, raw.sizes.raw_height)
        try:
            return _from_preview(raw, min_size, budget) or _develop(raw, min_size, budget)
        except rawpy.LibRawUnsufficientMemoryError as error:
            raise MemoryError from error
        except rawpy.LibRawFileUnsupportedError as error:
            raise RowError("unsupported", "LibRaw cannot decode its kind of RAW compression") from error
        except rawpy.LibRawFatalError as error:
            raise RowError("decode", "it is a camera RAW file that is damaged or cut short") from error


def preview_of(file: IO[bytes]) -> bytes:
    """Return the embedded JPEG, or nothing if the preview is a bitmap. It raises LibRaw's errors."""
    with rawpy.RawPy() as raw:
        _open(raw, file)
        data = raw.extract_thumb().data
    return data if isinstance(data, bytes) else b""


def _open(raw: rawpy.RawPy, file: IO[bytes]) -> None:
    """Given a path, LibRaw reads only the parts that it needs. rawpy takes only paths that are UTF-8."""
    path = getattr(file, "name", None)
    if isinstance(path, str) and path.isprintable():
        raw.open_file(path)
    else:
        file.seek(0)
        raw.open_buffer(file)  # type: ignore[arg-type]


def _crop(sizes: rawpy.ImageSizes) -> tuple[int, int, Size]:
    """Return the left, top and size of the part of the sensor that the camera shows."""
    left, top = sizes.crop_left_margin - sizes.left_margin, sizes.crop_top_margin - sizes.top_margin
    width, height = sizes.crop_width, sizes.crop_height
    if width and height and 0 <= left <= sizes.width - width and 0 <= top <= sizes.height - height:
        return left, top, (width, height)
    return 0, 0, (sizes.width, sizes.height)


def _from_preview(raw: rawpy.RawPy, min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture | None:
    """Return None if the preview is missing, damaged, too small or of another shape."""
    with suppress(rawpy.LibRawError, RowError, OSError):
        data = raw.extract_thumb().data
        preview = (
            Image.fromarray(data) if isinstance(data, np.ndarray) else images.open_image(io.BytesIO(data))
        )
        if preview is None:
            return None
        size, orientation = _crop(raw.sizes)[2], _ORIENTATIONS[raw.sizes.flip & 7]
        if not _same_shape(preview.size, size):  # some programs store it upright
            size, orientation = images.turned_size(size, orientation), 1
        least = images.stored_min_size(size, orientation, min_size)
        sides = zip(preview.size, least, size, strict=True)
        if _same_shape(preview.size, size) and all(
            has >= min(needs, whole * (1 - _BORDER)) for has, needs, whole in sides
        ):
            preview.getexif()[ExifTags.Base.Orientation] = orientation
            return images.decode_image(preview, min_size, budget, size)
    return None


def _same_shape(one: Size, other: Size) -> bool:
    return math.isclose(one[0] * other[1], one[1] * other[0], rel_tol=_BORDER)


def _develop(raw: rawpy.RawPy, min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    sizes = raw.sizes
    left, top, size = _crop(sizes)
    orientation = _ORIENTATIONS[sizes.flip & 7]
    least = images.stored_min_size(size, orientation, min_size)
    half = 2 * least[0] <= size[0] and 2 * least[1] <= size[1]  # which needs no demosaicing
    pixels = sizes.raw_width * sizes.raw_height
    cost = _SENSOR_BYTES * pixels + _OUTPUT_BYTES * pixels // (4 if half else 1)
    with budget.reserve(cost + images.conversion_cost(size, size, min_size)):
        as_shot = raw.camera_whitebalance[0] > 0  # otherwise daylight, which is safer than LibRaw's guess
        array = raw.postprocess(half_size=half, use_camera_wb=as_shot, user_flip=0, gamma=_SRGB_CURVE)
        raw.close()
        image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        step = max(1, round(math.sqrt(sizes.width * sizes.height / (image.width * image.height))))
        if not _same_shape(image.size, (sizes.width, sizes.height)):  # LibRaw made the pixels square
            size = image.width * step, image.height * step
        elif size != (sizes.width, sizes.height):
            image = image.crop((left // step, top // step, (left + size[0]) // step, (top + size[1]) // step))
        image.getexif()[ExifTags.Base.Orientation] = orientation
        return images.to_picture(image, size, min_size)
