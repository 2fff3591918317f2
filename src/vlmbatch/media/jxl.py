"""Decode JPEG XL. imagecodecs gives only pixels, so the libjxl that it has loaded is asked for the header."""

import ctypes
import importlib
import io
import struct
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import hdr, images, limits
from vlmbatch.media.decoded import MinSize, Picture, Size

_DECODER_BYTES = 40  # a pixel: libjxl's float planes, its output, and our copy
_SRGB = hdr.ColourSpace(hdr.BT709)
# From libjxl's decode.h, codestream_header.h and color_encoding.h.
_SUCCESS, _COLOUR_EVENT, _OF_THE_PIXELS, _BLACK, _CUSTOM, _GAMMA = 0, 0x100, 1, 4, 2, 65535
_STRUCT_BYTES = 1024  # more than any of these has
_BASIC_INFO = struct.Struct("4x3I40x2I")  # width, height, bits; extra channels, bits of alpha
_COLOUR_ENCODING = struct.Struct("24xI6dId")  # primaries by number and by x and y; transfer, gamma
_libjxl = ctypes.CDLL(importlib.import_module("imagecodecs._jpegxl").__file__)


class _Header(NamedTuple):
    size: Size
    bits: int
    has_alpha: bool
    space: hdr.ColourSpace = _SRGB
    profile: bytes = b""  # ICC, in place of `space`


def decode_jxl(file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    """Decode the first frame. libjxl turns it upright."""
    is_jpeg = any(name == b"jbrd" for name, _, _ in images.boxes(file))
    header = _read_header(images.head_of(file, limits.PROFILE_BYTES))
    limits.check_pixels(*header.size)
    with budget.reserve(_DECODER_BYTES * header.size[0] * header.size[1]):
        if not is_jpeg:
            image = _to_image(imagecodecs.jpegxl_decode(file.read(), index=0, numthreads=1), header)
            return images.to_picture(image, image.size, min_size)
        # A recompressed JPEG is rebuilt, which brings back its ICC profile.
        jpeg = images.open_image(io.BytesIO(imagecodecs.jpegxl_decode_jpeg(file.read(), numthreads=1)))
    assert jpeg is not None
    return images.decode_image(jpeg, min_size, budget)


def _read_header(data: bytes) -> _Header:
    _libjxl.JxlDecoderCreate.restype = ctypes.c_void_p
    decoder = ctypes.c_void_p(_libjxl.JxlDecoderCreate(None))

    def get(name: str, argument: Any = None) -> bytes:
        result = ctypes.create_string_buffer(_STRUCT_BYTES)
        arguments = (result,) if argument is None else (argument, result)
        return result.raw if _libjxl[f"JxlDecoderGet{name}"](decoder, *arguments) == _SUCCESS else b""

    try:
        _libjxl.JxlDecoderSubscribeEvents(decoder, _COLOUR_EVENT)
        _libjxl.JxlDecoderSetInput(decoder, data, ctypes.c_size_t(len(data)))
        if _libjxl.JxlDecoderProcessInput(decoder) != _COLOUR_EVENT:
            raise RowError("decode", "it is damaged or cut short (no JPEG XL header)")
        width, height, bits, extra_channels, alpha_bits = _BASIC_INFO.unpack_from(get("BasicInfo"))
        if any(get("ExtraChannelInfo", ctypes.c_size_t(one))[0] == _BLACK for one in range(extra_channels)):
            raise RowError(
                "unsupported", "it is a JPEG XL file in CMYK, which we cannot read; save it in RGB"
            )
        header = _Header((width, height), bits, alpha_bits > 0)
        if encoding := get("ColorAsEncodedProfile", _OF_THE_PIXELS):
            code, *points, transfer, gamma = _COLOUR_ENCODING.unpack_from(encoding)
            primaries = tuple(points) if code == _CUSTOM else hdr.PRIMARIES.get(code, hdr.BT709)
            space = hdr.ColourSpace(primaries, transfer, 1 / gamma if transfer == _GAMMA else None)
            return header._replace(space=space)
        (size,) = struct.unpack_from("N", get("ICCProfileSize", _OF_THE_PIXELS))
        profile = ctypes.create_string_buffer(size if size < limits.PROFILE_BYTES else 0)
        _libjxl.JxlDecoderGetColorAsICCProfile(
            decoder, _OF_THE_PIXELS, profile, ctypes.c_size_t(len(profile))
        )
        return header._replace(profile=profile.raw)
    finally:
        _libjxl.JxlDecoderDestroy(decoder)


def _to_image(pixels: np.ndarray, header: _Header) -> Image.Image:
    pixels = np.atleast_3d(pixels)
    white = 1 if pixels.dtype.kind == "f" else 2**header.bits - 1
    colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    if white != 255 or header.space != _SRGB:
        colours = hdr.to_srgb(colours, white, header.space)
    image = Image.fromarray(colours[..., 0] if header.profile[16:20] == b"GRAY" else colours)
    if header.has_alpha and pixels.shape[2] in (2, 4):
        image.putalpha(
            Image.fromarray((pixels[..., -1].clip(0, white) * (255 / white) + 0.5).astype(np.uint8))
        )
    image.info["icc_profile"] = header.profile
    return image
