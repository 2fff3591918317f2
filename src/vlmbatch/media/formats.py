"""Tell what a file is from its bytes, and open it with Pillow under our limits rather than Pillow's."""

import functools
import importlib
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from PIL import Image, ImageFile, JpegImagePlugin

from vlmbatch.errors import ErrorKind, RowError, describe
from vlmbatch.media import limits

# Each of Pillow's formats that we read, with its plugin. None of them starts another program, as EPS does.
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "WEBP": "WebP",
    "GIF": "Gif",
    "TIFF": "Tiff",
    "BMP": "Bmp",
    "AVIF": "Avif",
    "JPEG2000": "Jpeg2K",
    "ICO": "Ico",
    "PPM": "Ppm",
    "PSD": "Psd",
    "QOI": "Qoi",
    "PCX": "Pcx",
    "DDS": "Dds",
    "SGI": "Sgi",
    "TGA": "Tga",  # last, because it has no signature
}
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif[12]|msf1)", re.DOTALL)
_MOST_BOXES = 100  # at the top level of a HEIF file, which usually has three
_VIDEO = re.compile(
    rb"....(ftyp(?!avi[fs]|hei[cxms]|hev[cxms]|mif[12]|msf1|crx )|moov|mdat|wide|free|skip)"
    rb"|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|OggS|\x30\x26\xb2\x75|\0\0\x01[\xba\xb3]"
    rb"|(?!GIF8)(G.{187}){3}|(....G.{187}){3}",
    re.DOTALL,
)
_OTHER_FILES: tuple[tuple[bytes, ErrorKind, str], ...] = (
    (rb"%PDF", "unsupported", "a PDF document"),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "unsupported", "a PostScript file"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "unsupported", "a JPEG XL file"),
    (rb"#EXTM3U|ffconcat|.*<MPD\b", "unsupported", "a playlist of other files"),
    (rb".*<(!doctype html|html|head|body)\b", "decode", "a web page"),
    (rb".*<svg\b", "unsupported", "an SVG drawing"),
    (rb"version https://git-lfs", "decode", "a Git LFS pointer"),
)


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(1024)
    file.seek(0)
    return head


def is_video(file: IO[bytes]) -> bool:
    return bool(_VIDEO.match(_head(file)))


def unknown_format(file: IO[bytes], wanted: str) -> RowError:
    """The error for a file that no decoder knows, saying what it is instead where that is plain."""
    head = _head(file)
    if not head:
        return RowError("decode", "it is empty")
    for pattern, kind, what in _OTHER_FILES:
        if re.match(pattern, head, re.DOTALL | re.IGNORECASE):
            return RowError(kind, f"it is {what}, not {wanted} we can read")
    return RowError("decode", f"it is damaged, or not {wanted} in a known format")


def open_image(file: IO[bytes]) -> ImageFile.ImageFile | None:
    """Read an image's header; None if the file is no image.

    `Image.open` would refuse a 200-megapixel photo unless its limit were lifted for the whole process.
    """
    head, failure = _head(file), None
    if _VIDEO.match(head):
        return None
    if _HEIF.match(head):
        _require_whole_heif(file)
    for factory, signed in _candidates(head):
        if signed:
            limits.check_bytes(file.seek(0, os.SEEK_END), limits.IMAGE_BYTES)
        file.seek(0)
        try:
            image = factory(file, "")
        except (MemoryError, Image.DecompressionBombError):
            raise
        except Exception as error:
            failure = error if signed else failure
        else:
            limits.check_pixels(*image.size)
            return image
    if failure:
        raise RowError("decode", f"it is damaged or cut short ({describe(failure)})") from failure
    return None


def _require_whole_heif(file: IO[bytes]) -> None:
    """A phone's photo is a grid of tiles, and libheif leaves those that are missing blank."""
    size, start = file.seek(0, os.SEEK_END), 0
    for _ in range(_MOST_BOXES):
        file.seek(start)
        length, name, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        start += long_length if length == 1 else length
        if name == b"mdat":
            limits.check_whole(size, start)
        if not length or start >= size:
            return


def _candidates(head: bytes) -> Iterator[tuple[Callable[..., ImageFile.ImageFile], bool]]:
    """Each decoder that may read the file, and whether the file bears its signature."""
    for name in _PLUGINS:
        factory, accept = _plugin(name)
        if accept is None or accept(head[:16]) is True:
            yield factory, accept is not None
        if name == "AVIF" and _HEIF.match(head):
            from pillow_heif import HeifImageFile

            yield HeifImageFile, True


@functools.cache
def _plugin(name: str) -> tuple[Any, Any]:
    importlib.import_module(f"PIL.{_PLUGINS[name]}ImagePlugin")
    return Image.OPEN[name]


def load_pixels(image: ImageFile.ImageFile) -> None:
    """Decode the current frame, whatever the host program has made of Pillow's global settings."""
    image.decodermaxblock = 2**20  # fewer turns at the interpreter's lock
    if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in ("JPEG", "MPO", "PNG", "GIF", "BMP", "TIFF"):
        _refuse_truncation(image)
    with _room_for(image):
        image.load()


def _refuse_truncation(image: Any) -> None:
    own_read = None if isinstance(image, JpegImagePlugin.JpegImageFile) else getattr(image, "load_read", None)
    read = own_read or image.fp.read

    def strict_read(size: int) -> bytes:
        try:
            if data := read(size):
                return data
        except (IndexError, struct.error):
            pass
        raise OSError("image file is truncated")

    image.load_read = strict_read


_pillow_limit = threading.Lock()


@contextmanager
def _room_for(image: Image.Image) -> Iterator[None]:
    """The TIFF decoder checks Pillow's limit again, so for a larger TIFF it is raised while that loads."""
    pixels = image.width * image.height
    if image.format != "TIFF" or (
        pixels <= (Image.MAX_IMAGE_PIXELS or pixels) and not _pillow_limit.locked()
    ):
        yield
        return
    with _pillow_limit:
        before = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = before and max(before, pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before
