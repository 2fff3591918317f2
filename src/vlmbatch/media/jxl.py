"""Decode JPEG XL. imagecodecs gives only pixels, so the size and colour space are read here."""

import ctypes
import importlib
import io
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import hdr, images, limits
from vlmbatch.media.decoded import MinSize, Picture, Size

_DECODER_BYTES = 40  # a pixel: libjxl's float planes, its output, and our copy
_HEADER_BYTES = 4096
_ASPECT_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_GREY, _CUSTOM = 1, 2
_SUCCESS, _COLOUR_EVENT, _OF_THE_PIXELS = 0, 0x100, 1  # from libjxl's decode.h
_ALPHA, _SPOT_COLOUR, _BLACK, _FILTER_ARRAY = 0, 2, 4, 5


def decode_jxl(file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    """Decode the first frame. libjxl turns it upright."""
    boxes = {name: start for name, start, _ in reversed(list(images.boxes(file)))}
    file.seek(boxes.get(b"jxlc") or boxes.get(b"jxlp", -4) + 4)
    header = _Header(file.read(_HEADER_BYTES))
    limits.check_pixels(*header.size)
    with budget.reserve(_DECODER_BYTES * header.size[0] * header.size[1]):
        file.seek(0)
        if b"jbrd" not in boxes:
            image = _to_image(imagecodecs.jpegxl_decode(data := file.read(), index=0, numthreads=1), header)
            if header.needs_profile:
                profile = _icc_profile(data)
                if profile[16:20] == b"GRAY":
                    image = image.convert("LA" if image.mode == "RGBA" else "L")
                image.info["icc_profile"] = profile
            return images.to_picture(image, image.size, min_size)
        # A recompressed JPEG is rebuilt, which brings back its ICC profile.
        jpeg = images.open_image(io.BytesIO(imagecodecs.jpegxl_decode_jpeg(file.read(), numthreads=1)))
    assert jpeg is not None
    return images.decode_image(jpeg, min_size, budget)


def _icc_profile(data: bytes) -> bytes:
    """imagecodecs does not return the profile, so this asks the libjxl that it has loaded."""
    libjxl = ctypes.CDLL(importlib.import_module("imagecodecs._jpegxl").__file__)
    if not hasattr(libjxl, "JxlDecoderCreate"):
        raise RowError("unsupported", "it is a JPEG XL file whose ICC profile we cannot read")
    libjxl.JxlDecoderCreate.restype = ctypes.c_void_p
    decoder, size = ctypes.c_void_p(libjxl.JxlDecoderCreate(None)), ctypes.c_size_t()
    try:
        libjxl.JxlDecoderSubscribeEvents(decoder, _COLOUR_EVENT)
        libjxl.JxlDecoderSetInput(decoder, data, ctypes.c_size_t(len(data)))
        libjxl.JxlDecoderProcessInput(decoder)
        libjxl.JxlDecoderGetICCProfileSize(decoder, _OF_THE_PIXELS, ctypes.byref(size))
        profile = ctypes.create_string_buffer(size.value if size.value < limits.PROFILE_BYTES else 0)
        status = libjxl.JxlDecoderGetColorAsICCProfile(
            decoder, _OF_THE_PIXELS, profile, ctypes.c_size_t(len(profile))
        )
        return profile.raw if status == _SUCCESS else b""
    finally:
        libjxl.JxlDecoderDestroy(decoder)


class _Header:
    """The fields of a codestream's header, as far as its colour encoding (ISO/IEC 18181-1)."""

    def __init__(self, data: bytes) -> None:
        if not data.startswith(b"\xff\x0a"):
            raise RowError("decode", "it is damaged or cut short (no JPEG XL header)")
        self._rest = int.from_bytes(data[2:], "little")
        self.size = self._size()
        self.bits, self.has_alpha, self.space = 8, False, hdr.ColourSpace(hdr.BT709)
        self.needs_profile = False
        if self._read(1):  # all else is default
            return
        if self._read(1):
            self._skip_display_fields()
        self.bits = self._bit_depth()
        self._read(1)
        channels = [self._extra_channel() for _ in range(self._choice((0, 0), (1, 0), (2, 4), (1, 12)))]
        if _BLACK in channels:
            raise RowError(
                "unsupported", "it is a JPEG XL file in CMYK, which we cannot read; save it in RGB"
            )
        self.has_alpha = _ALPHA in channels
        is_xyb = self._read(1)
        if self._read(1):  # the colour encoding is default
            return
        if not self._read(1):
            self.space = self._colour_space()
        elif is_xyb:  # libjxl gives linear sRGB in place of the embedded ICC profile
            self.space = hdr.ColourSpace(hdr.BT709, hdr.LINEAR)
        else:
            self.needs_profile = True

    def _read(self, bits: int) -> int:
        value, self._rest = self._rest & (2**bits - 1), self._rest >> bits
        return value

    def _choice(self, *forms: tuple[int, int]) -> int:
        """Read a number in one of four forms, each an offset and a count of bits."""
        offset, bits = forms[self._read(2)]
        return offset + self._read(bits)

    def _enum(self) -> int:
        return self._choice((0, 0), (1, 0), (2, 4), (18, 6))

    def _size(self) -> Size:
        is_small = self._read(1)

        def side() -> int:
            return 8 * (self._read(5) + 1) if is_small else self._choice((1, 9), (1, 13), (1, 18), (1, 30))

        height = side()
        ratio = _ASPECT_RATIOS[self._read(3)]
        return height * ratio[0] // ratio[1] if ratio else side(), height

    def _skip_display_fields(self) -> None:
        self._read(3)  # orientation
        if self._read(1):
            self._size()
        if self._read(1):  # the size of a preview
            in_blocks = self._read(1)
            forms = [(0, bits) for bits in ((0, 0, 5, 9) if in_blocks else (6, 8, 10, 12))]
            self._choice(*forms)
            if not self._read(3):
                self._choice(*forms)
        if self._read(1):  # the rate and loops of an animation
            for widths in ((0, 0, 10, 30), (0, 0, 8, 10), (0, 3, 16, 32)):
                self._read(widths[self._read(2)])
            self._read(1)

    def _bit_depth(self) -> int:
        if not self._read(1):
            return self._choice((8, 0), (10, 0), (12, 0), (1, 6))
        bits = self._choice((32, 0), (16, 0), (24, 0), (1, 6))
        self._read(4)  # of the exponent
        return bits

    def _extra_channel(self) -> int:
        if self._read(1):
            return _ALPHA
        kind = self._enum()
        self._bit_depth()
        self._choice((0, 0), (3, 0), (4, 0), (1, 3))  # subsampling
        self._read(8 * self._choice((0, 0), (0, 4), (16, 5), (48, 10)))  # name
        self._read({_ALPHA: 1, _SPOT_COLOUR: 64}.get(kind, 0))
        if kind == _FILTER_ARRAY:
            self._choice((1, 0), (0, 2), (3, 4), (19, 8))
        return kind

    def _colour_space(self) -> hdr.ColourSpace:
        is_grey = self._enum() == _GREY
        if self._enum() == _CUSTOM:  # the white point, which is shown as white whatever it is
            self._coordinates(2)
        code = 1 if is_grey else self._enum()
        primaries = self._coordinates(6) if code == _CUSTOM else hdr.PRIMARIES.get(code, hdr.BT709)
        if self._read(1):
            return hdr.ColourSpace(primaries, gamma=10**7 / self._read(24))
        return hdr.ColourSpace(primaries, self._enum())

    def _coordinates(self, count: int) -> tuple[float, ...]:
        packed = [self._choice((0, 19), (2**19, 19), (2**20, 20), (2**21, 21)) for _ in range(count)]
        return tuple((-(value + 1) if value % 2 else value) / 2e6 for value in packed)


def _to_image(pixels: np.ndarray, header: _Header) -> Image.Image:
    pixels = np.atleast_3d(pixels)
    white = 1 if pixels.dtype.kind == "f" else 2**header.bits - 1
    colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    if white != 255 or header.space != hdr.ColourSpace(hdr.BT709):
        colours = hdr.to_srgb(colours, white, header.space)
    image = Image.fromarray(colours)
    if header.has_alpha and pixels.shape[2] in (2, 4):
        image.putalpha(
            Image.fromarray((pixels[..., -1].clip(0, white) * (255 / white) + 0.5).astype(np.uint8))
        )
    return image
