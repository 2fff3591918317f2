"""Decode an image as a viewer shows it, at no more than the size that is needed."""

import math
import threading
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin

from vlmbatch.errors import RowError
from vlmbatch.media import colour, limits
from vlmbatch.media.budget import MemoryBudget
from vlmbatch.media.decoded import BAND_PIXELS, Needed, Picture, Size, bands
from vlmbatch.media.formats import load_pixels

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2}  # Pillow stores other modes in 4
# Bytes a pixel that a decoder holds beside the image that it fills.
_DECODER_BYTES = {"WEBP": 12, "AVIF": 10, "HEIF": 8, "JPEG2000": 16, "TIFF": 4, "GIF": 1}
_loading_inline = threading.Lock()  # a caller may put one unread image in several rows


def decode_image(image: ImageFile.ImageFile, needed: Needed | None, budget: MemoryBudget) -> Picture:
    """The first frame of a file whose header has been read."""
    stored = image.size
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    if is_jpeg:
        image.draft(None, least_size(stored, _orientation(image), needed))
    with budget.reserve(_decoding_cost(image, stored) + shaping_cost(image.size, stored, needed)):
        try:
            load_pixels(image)
            # A TIFF turns itself upright as it loads.
            return to_picture(image, stored if is_jpeg else image.size, needed)
        finally:
            image.close()


def decode_inline(data: Any, needed: Needed | None, budget: MemoryBudget) -> Picture:
    """A caller's PIL image or array, which is left as it is."""
    if isinstance(data, Image.Image):
        limits.check_pixels(*data.size)
        with budget.reserve(shaping_cost(data.size, data.size, needed)):
            with _loading_inline:
                data.load()
                _orientation(data)  # parsed once, and from the file
            return to_picture(data, data.size, needed)
    if not hasattr(data, "__array__"):
        raise RowError("unsupported", f"a {type(data).__name__} is not bytes, a PIL image or an array")
    array = np.asarray(data)
    if array.size > 4 * limits.PIXELS:
        raise RowError(
            "too_large", f"an array of shape {array.shape} is over the limit of {limits.PIXELS:,} pixels"
        )
    with budget.reserve(array.size * (2 if array.dtype == np.uint8 else 12)):
        image = colour.from_array(array)
    return decode_inline(image, needed, budget)


def to_picture(image: Image.Image, stored: Size, needed: Needed | None) -> Picture:
    """Shrink, convert and turn decoded pixels, in the order that costs least. `image` is not changed."""
    orientation = _orientation(image)
    shown = _plain(image, _reduction(image.size, least_size(stored, orientation, needed)))
    shown = turn_upright(colour.to_srgb(shown, image.info.get("icc_profile")), orientation)
    if shown is image:
        shown = image.copy()
    shown.info = {}  # or a model's processor might apply the orientation again
    return Picture.of(shown, turned_size(stored, orientation))


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def turned_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def least_size(stored: Size, orientation: int, needed: Needed | None) -> Size:
    """The least that the model needs, along the stored axes."""
    if needed is None:
        return stored
    width, height = needed(*turned_size(stored, orientation))
    return turned_size((max(1, math.ceil(width)), max(1, math.ceil(height))), orientation)


def shaping_cost(size: Size, stored: Size, needed: Needed | None) -> int:
    """Bytes for `to_picture`: three images of the reduced size, and one band's conversion."""
    # A PNG's orientation may follow its pixels, so allow for either.
    factor = min(_reduction(size, least_size(stored, orientation, needed)) for orientation in (1, 6))
    pixels = size[0] * size[1]
    return 12 * pixels // factor**2 + 16 * min(pixels, BAND_PIXELS)


def _decoding_cost(image: Any, stored: Size) -> int:
    per_pixel = _PIXEL_BYTES.get(image.mode, 4) + _DECODER_BYTES.get(image.format, 0)
    cost = image.width * image.height * per_pixel
    if image.info.get("progressive"):
        # Every coefficient is held until the last scan, whatever the output's size.
        samples = [across * down for _, across, down, _ in image.layer]
        cost += 2 * stored[0] * stored[1] * sum(samples) // max(1, *samples)
    return cost


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
        return int(value) if value is not None and value in _TURNS else 1
    except Exception:  # damaged metadata, which Pillow reports in many ways, does not spoil the picture
        return 1


def _reduction(size: Size, least: Size) -> int:
    """Averaging blocks is a crude filter, so it leaves the last factor of 1.5 to the model's own."""
    return max(1, min(size[0] // least[0], size[1] // least[1]) * 2 // 3)


def _plain(image: Image.Image, factor: int) -> Image.Image:
    """Convert and reduce band by band, so that no second full-size image is ever held."""
    if image.mode in ("RGB", "L", "CMYK") and not image.has_transparency_data:
        return image.reduce(factor) if factor > 1 else image
    levels = colour.levels_of(image.mode, (band for _, band in bands(image)))
    result = None
    for top, band in bands(image, factor):
        reduced = colour.to_plain(band, levels).reduce(factor)
        if result is None:
            result = Image.new(reduced.mode, (reduced.width, math.ceil(image.height / factor)))
        result.paste(reduced, (0, top // factor))
    assert result is not None
    return result
