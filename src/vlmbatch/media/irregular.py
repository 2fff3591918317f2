"""Read the images that viewers show and Pillow refuses: rare layouts, and files with harmless flaws."""

import io
import logging
import re
import struct
import zlib
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from vlmbatch.errors import RowError
from vlmbatch.media import depth, images, jpeg, limits
from vlmbatch.media.decoded import MinSize, Picture

_PSD_PIXEL_BYTES = 40  # up to four 16-bit channels, and their conversion
# What comes before the deflated data in each kind of chunk that may hold some.
_PNG_DEFLATED = {b"iCCP": rb"[^\0]*\0\0", b"zTXt": rb"[^\0]*\0\0", b"iTXt": rb"[^\0]*\0\x01\0([^\0]*\0){2}"}
_JPEG_END = b"\xff\xd9"
_JPEG_SLACK = 512  # zero bytes that may stand for missing ones; a 16x16 block usually takes 150 of them
_JPEG_MISSING_BLOCKS = 32  # of 8x8 pixels, side by side

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its complaints name no file


def decode_irregular(
    file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget
) -> Picture | None:
    """Return None if the file is beyond help."""
    head = images.head_of(file)
    if images.format_of(file) == "tiff":
        return _decode_tiff(file, min_size, budget)
    if head.startswith(b"\xff\xd8"):
        image = _jpeg_with_end(file.read(), budget)
    elif head[4:8] == b"ftyp" and b"avif" in head[:64]:
        image = images.open_image(_without_exif(file))
    elif head.startswith(b"\x89PNG"):
        stripped, profile = strip_png(file)
        if (image := images.open_image(stripped)) and profile:
            image.info["icc_profile"] = profile
    else:
        return _decode_psd(file, min_size, budget) if head.startswith(b"8BPS") else None
    return images.decode_image(image, min_size, budget) if image else None


def strip_png(file: IO[bytes]) -> tuple[IO[bytes], bytes | None]:
    """Copy a PNG without the metadata that is over Pillow's limit. Return any ICC profile that was cut."""
    file.seek(0)
    stripped, profile = io.BytesIO(), None
    stripped.write(file.read(8))
    while len(header := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", header)
        limits.check_bytes(file.tell(), limits.IMAGE_BYTES)
        data = content = file.read(min(length + 4, limits.IMAGE_BYTES))
        if name in _PNG_DEFLATED and (start := re.match(_PNG_DEFLATED[name], data)):
            most = limits.PROFILE_BYTES if name == b"iCCP" else PngImagePlugin.MAX_TEXT_CHUNK
            with suppress(zlib.error):  # Pillow passes over damaged metadata
                content = zlib.decompressobj().decompress(data[start.end() :], most)
        if name not in (b"tEXt", *_PNG_DEFLATED) or len(content) < PngImagePlugin.MAX_TEXT_CHUNK:
            stripped.write(header + data)
        elif name == b"iCCP" and len(content) < limits.PROFILE_BYTES:
            profile = content
    return stripped, profile


def _jpeg_with_end(data: bytes, budget: limits.MemoryBudget) -> Image.Image | None:
    """Open a JPEG that lacks its end marker and at most its last few blocks, as some phones write it.

    Given an end marker, libjpeg makes up whatever is missing. FFmpeg raises where the data runs out.
    """
    end = jpeg.end_of_picture(data)
    if end is None or (image := images.open_image(io.BytesIO(data[:end] + _JPEG_END))) is None:
        return None
    with budget.reserve(images.decoding_cost(image, image.size)):
        _ffmpeg_frame(data[:end] + bytes(min(_JPEG_SLACK, end // 100)) + _JPEG_END, "mjpeg")
        # In a plain picture, those zeros can stand for whole rows, which libjpeg would leave grey.
        image.draft("L", (1, 1))
        corner = (max(0, image.width - _JPEG_MISSING_BLOCKS), image.height - 1, *image.size)
        if image.crop(corner).getextrema() == (128, 128):
            return None
    return images.open_image(io.BytesIO(data[:end] + _JPEG_END))


def _without_exif(file: IO[bytes]) -> IO[bytes]:
    """Copy an AVIF with its EXIF item renamed. Its rotation is in boxes of its own."""
    start, end = images.meta_box(file)
    file.seek(0)
    data = file.read()
    return io.BytesIO(data[:start] + data[start:end].replace(b"Exif", b"skip") + data[end:])


def _decode_tiff(file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        limits.check_pixels(page.imagewidth, page.imagelength)
        limits.check_whole(
            tiff.filehandle.size, max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        )
        kind = getattr(page.photometric, "name", page.photometric)
        if kind == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG:
            kind = "RGB"  # once it is decoded
        colours = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}.get(str(kind))
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            compression = getattr(page.compression, "name", page.compression)
            raise RowError("unsupported", f"it is a TIFF whose compression ({compression}) we cannot read")
        if not colours or page.dtype is None or page.dtype.kind == "c":
            raise RowError("unsupported", f"it is a TIFF whose kind of pixels ({kind}) we cannot read")
        if page.size > 4 * limits.PIXELS:
            raise RowError(
                "too_large", f"its {page.size:,} samples are over the limit of {4 * limits.PIXELS:,}"
            )
        size = page.imagewidth, page.imagelength
        with budget.reserve(page.nbytes + 14 * page.size + images.conversion_cost(size, size, min_size)):
            # The axes are separate samples, depth, height, width and interleaved samples.
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
            samples = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
            if kind == "PALETTE" and page.colormap is not None:
                image = depth.from_array(page.colormap.T[samples[..., 0].astype(np.intp)])
            else:
                image = depth.from_array(samples[..., :colours], bits=page.bitspersample)
            if kind == "MINISWHITE":
                image = image.point(range(255, -1, -1))
            if kind == "SEPARATED":
                image = Image.merge("CMYK", image.split())
            elif page.extrasamples and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED:
                image.putalpha(depth.from_array(samples[..., colours], bits=page.bitspersample))
            image.info["icc_profile"] = page.iccprofile
            image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
            return images.to_picture(image, size, min_size)


def _decode_psd(file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    """Pillow reads only those of 8 bits."""
    height, width = struct.unpack_from(">II", images.head_of(file), 14)
    limits.check_pixels(width, height)
    with budget.reserve(_PSD_PIXEL_BYTES * width * height):
        image = Image.fromarray(_ffmpeg_frame(file.read(), "psd").to_ndarray(format="rgba"))
        return images.to_picture(image, image.size, min_size)


def _ffmpeg_frame(data: bytes, codec: str) -> Any:
    import av

    decoder = av.CodecContext.create(codec, "r")
    decoder.options = {"err_detect": "explode"}
    try:
        (frame,) = decoder.decode(av.Packet(data))  # type: ignore[attr-defined]
    except av.error.PatchWelcomeError as error:
        raise RowError("unsupported", f"it is a kind of {codec.upper()} file that we cannot read") from error
    return frame
