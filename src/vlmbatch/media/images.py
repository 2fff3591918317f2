"""Open and decode an image as a viewer shows it, no larger than the model needs."""

import functools
import importlib
import io
import itertools
import math
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, JpegImagePlugin, TiffImagePlugin

from vlmbatch.errors import ErrorKind, RowError, describe
from vlmbatch.media import depth, hdr, jpeg, limits
from vlmbatch.media.decoded import BAND_PIXELS, MinSize, Picture, Size, bands
from vlmbatch.media.limits import MemoryBudget

# The Pillow plugins that we use. None starts another program, as EPS does. TGA has no signature, so is last.
_PLUGINS = "Jpeg Png WebP Gif Tiff Bmp Avif Jpeg2K Ico Ppm Psd Qoi Pcx Dds Sgi Tga"
Format = Literal["raw", "tiff", "jxl", "video", "pdf"]
_SIGNATURES: dict[Format, bytes] = {
    # The other camera RAW formats begin as a TIFF does.
    "raw": rb"II\*\0....(CR|IIII)|II(RO|RS|U\0)|MMOR|FUJIFILM|....ftypcrx |II....HEAPCCDR|\0MRM|FOVb",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "video": rb"....(ftyp(?!avi[fs]|hei[cxms]|hev[cxms]|mif[12]|msf1)|moov|mdat|wide|free|skip)"
    rb"|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|OggS|\x30\x26\xb2\x75|\0\0\x01[\xba\xb3]"
    rb"|(?!GIF8)(G.{187}){3}|(....G.{187}){3}",
    "pdf": rb"[^\0]*?%PDF-\d",
}
# The primaries and transfer function in an AVIF's first colour box, a PNG's chunk or an ICC profile's tag.
_CICP = re.compile(rb"colr(?:nclx\0(.)\0(.)|prof|rICC)|(?:\x04cICP|cicp\0\0\0\0)(.)(.)", re.DOTALL)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif[12]|msf1)", re.DOTALL)
_COLOUR_HEADER_BYTES = 2**14
_META_BYTES = 2**20
_MAX_BOXES = 100  # at the top level of a file, which usually has three
_OTHER_FILES: tuple[tuple[bytes, ErrorKind, str], ...] = (
    (rb"%PDF", "unsupported", "a PDF document"),
    (rb"\x76\x2f\x31\x01", "unsupported", "an OpenEXR file"),
    (rb"#\?(RADIANCE|RGBE)", "unsupported", "a Radiance HDR file"),
    (rb"gimp xcf", "unsupported", "a GIMP document"),
    (rb".{128}DICM", "unsupported", "a DICOM file"),
    (rb"II\xbc\x01", "unsupported", "a JPEG XR file"),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "unsupported", "a PostScript file"),
    (rb"#EXTM3U|ffconcat|.*<MPD\b", "unsupported", "a playlist of other files"),
    (rb".*<(!doctype html|html|head|body)\b", "decode", "a web page"),
    (rb".*<svg\b", "unsupported", "an SVG drawing"),
    (rb"version https://git-lfs", "decode", "a Git LFS pointer"),
)
_TRANSPOSES = {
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


def head_of(file: IO[bytes], size: int = 1024) -> bytes:
    file.seek(0)
    head = file.read(size)
    file.seek(0)
    return head


def format_of(file: IO[bytes]) -> Format | None:
    """Recognise the files that Pillow cannot be left to read by itself."""
    head = head_of(file)
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


def unknown_format(file: IO[bytes], wanted: str) -> RowError:
    """Build the error for a file that no decoder knows. It names the file's real type where it can."""
    head = head_of(file)
    if not head:
        return RowError("decode", "it is empty")
    for pattern, kind, what in _OTHER_FILES:
        if re.match(pattern, head, re.DOTALL | re.IGNORECASE):
            return RowError(kind, f"it is {what}, not {wanted} we can read")
    return RowError("decode", f"it is damaged, or not {wanted} in a known format")


def open_image(file: IO[bytes]) -> ImageFile.ImageFile | None:
    """Read an image's header, or return None if the file is not an image.

    `Image.open` would refuse a 200-megapixel photo unless its limit were lifted for the whole process.
    """
    head, failure = head_of(file), None
    if format_of(file) == "video":
        return None
    if head.startswith(b"MM\0+"):  # Pillow misreads its header, and warns
        raise RowError("decode", "it is a TIFF that is damaged or cut short")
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
            if image.format in ("AVIF", "PNG") and (codes := _cicp(file)):
                image.info["cicp"] = codes
            if image.format == "HEIF":
                _restore_orientation(image, file)
            return image
    if isinstance(failure, NotImplementedError) or str(failure).startswith(("Unsupported", "unknown PCX")):
        assert failure is not None
        raise RowError(
            "unsupported", f"it is of a kind that we cannot read ({describe(failure)})"
        ) from failure
    if failure:
        raise RowError("decode", f"it is damaged or cut short ({describe(failure)})") from failure
    return None


def _cicp(file: IO[bytes]) -> bytes:
    """Read the H.273 numbers of the primaries and transfer function, which Pillow does not report."""
    position = file.tell()
    header = re.split(b"IDAT|mdat", head_of(file, _COLOUR_HEADER_BYTES), maxsplit=1)[0]
    file.seek(position)
    return _codes_in(header)


def _codes_in(data: object) -> bytes:
    found = _CICP.search(data) if isinstance(data, bytes) else None
    return b"".join(found.groups(b"")) if found else b""


def boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each top-level box of a HEIF or JPEG XL file, and the bounds of its content."""
    size, start = file.seek(0, os.SEEK_END), 0
    for _ in range(_MAX_BOXES):
        file.seek(start)
        length, name, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        end = start + (long_length if length == 1 else length or size - start)
        yield name, start + (16 if length == 1 else 8), end
        if (start := end) >= size:
            return


def meta_box(file: IO[bytes]) -> tuple[int, int]:
    """Return the bounds of the box that describes the items of a HEIF or AVIF file."""
    return next(((start, end) for name, start, end in boxes(file) if name == b"meta"), (0, 0))


def _restore_orientation(image: Image.Image, file: IO[bytes]) -> None:
    """pillow-heif drops the EXIF orientation, as a file's own boxes usually turn it. Some files have none."""
    if (orientation := image.info.get("original_orientation")) not in _TRANSPOSES:
        return
    start, end = meta_box(file)
    file.seek(start)
    if re.search(b"irot|imir", file.read(min(end - start, _META_BYTES))):
        return
    with suppress(Exception):  # as in `_orientation`
        exif, names = image.getexif(), ExifTags.Base
        taken = tuple(map(exif.get_ifd(ExifTags.IFD.Exif).get, (names.ExifImageWidth, names.ExifImageHeight)))
        # A converter may have turned the pixels, and copied the EXIF as it was.
        if image.width == image.height or taken != image.size[::-1]:
            exif[names.Orientation] = orientation


def _require_whole_heif(file: IO[bytes]) -> None:
    """A phone's photo is a grid of tiles, and libheif leaves those that are missing blank."""
    for name, _, end in boxes(file):
        if name == b"mdat":
            limits.check_whole(file.seek(0, os.SEEK_END), end)


def _candidates(head: bytes) -> Iterator[tuple[Callable[..., ImageFile.ImageFile], bool]]:
    """Yield each decoder that may read the file, and whether the file bears its signature."""
    for name in _PLUGINS.split():
        importlib.import_module(f"PIL.{name}ImagePlugin")
        factory, accept = Image.OPEN["JPEG2000" if name == "Jpeg2K" else name.upper()]
        if accept is None or accept(head[:16]) is True:
            yield factory, accept is not None
        if name == "Avif" and _HEIF.match(head):
            from pillow_heif import HeifImageFile

            yield HeifImageFile, True


def load_pixels(image: ImageFile.ImageFile) -> None:
    """Decode the current frame, whatever the host program has made of Pillow's global settings."""
    image.decodermaxblock = 2**20  # fewer turns at the interpreter's lock
    if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in ("JPEG", "MPO", "PNG", "GIF", "BMP", "TIFF"):
        _refuse_truncation(image)
    if isinstance(
        image, TiffImagePlugin.TiffImageFile
    ):  # it checks Pillow's limit unless it is given the room
        stored = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, stored, None).im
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


def decode_file(file: IO[bytes], min_size: MinSize | None, budget: MemoryBudget) -> Picture:
    """Decode with Pillow, or else as an irregular file. If that fails too, Pillow's reason is given."""
    try:
        if image := open_image(file):
            if _pillow_misreads(image):  # the error stands only if tifffile cannot read it
                raise RowError("decode", "it is a TIFF that is damaged or cut short")
            return decode_image(image, min_size, budget)
    except Exception as error:
        if limits.row_error(error).kind not in ("decode", "unsupported"):
            raise
        from vlmbatch.media.irregular import decode_irregular

        try:
            picture = decode_irregular(file, min_size, budget)
        except (RowError, MemoryError, ImportError):
            raise
        except Exception:
            picture = None
        if picture is None:
            raise
        return picture
    raise unknown_format(file, "an image")


def _pillow_misreads(image: Any) -> bool:
    """Tell whether this is one of the TIFF layouts for which Pillow gives wrong pixels and no error."""
    if image.format != "TIFF":
        return False
    tags, names = image.tag_v2, ExifTags.Base
    if image.mode in ("I", "F"):  # it swaps the bytes twice, or takes unsigned values as signed
        return tags.prefix == b"MM" or tags.get(names.SampleFormat, (1,))[0] == 1
    is_planar = tags.get(names.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return is_planar and (image.mode == "LA" or max(tags.get(names.BitsPerSample, (1,))) > 8)


def decode_image(
    image: Image.Image, min_size: MinSize | None, budget: MemoryBudget, original: Size | None = None
) -> Picture:
    """Decode the current frame of an opened file. `original` is the size of what a preview stands for."""
    stored = image.size
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    if is_jpeg:
        image.draft(None, stored_min_size(original or stored, _orientation(image), min_size))
    cost = decoding_cost(image, stored) + conversion_cost(image.size, original or stored, min_size)
    with budget.reserve(cost):
        try:
            if isinstance(image, ImageFile.ImageFile):
                if is_jpeg and image.info.get("progressive") and image.decoderconfig[:1] == (8,) and image.fp:
                    image.fp.seek(0)
                    image.fp = io.BytesIO(jpeg.without_detail(image.fp.read()))
                load_pixels(image)
            # A TIFF turns itself upright as it loads.
            return to_picture(image, original or (stored if is_jpeg else image.size), min_size)
        finally:
            Image.Image.close(image)  # this frees the pixels, and leaves the file to its owner


def decode_inline(data: Any, min_size: MinSize | None, budget: MemoryBudget) -> Picture:
    """Convert a caller's PIL image or array, without changing it."""
    if isinstance(data, Image.Image):
        limits.check_pixels(*data.size)
        with budget.reserve(conversion_cost(data.size, data.size, min_size)):
            with _loading_inline:
                data.load()
                _orientation(data)  # parsed once, and from the file
            return to_picture(data, data.size, min_size)
    if not hasattr(data, "__array__"):
        raise RowError("unsupported", f"a {type(data).__name__} is not bytes, a PIL image or an array")
    array = np.asarray(data)
    if array.size > 4 * limits.PIXELS:
        raise RowError(
            "too_large", f"an array of shape {array.shape} is over the limit of {limits.PIXELS:,} pixels"
        )
    with budget.reserve(array.size * (2 if array.dtype == np.uint8 else 12)):
        image = depth.from_array(array)
    return decode_inline(image, min_size, budget)


def to_picture(image: Image.Image, stored: Size, min_size: MinSize | None) -> Picture:
    """Shrink, convert and turn decoded pixels, in the order that costs least. `image` is not changed."""
    orientation = _orientation(image)
    result = _reduce(image, _reduction(image.size, stored_min_size(stored, orientation, min_size)))
    result = turn_upright(to_srgb(result, image.info.get("icc_profile"), _hdr_space(image)), orientation)
    if result is image:
        result = image.copy()
    result.info = {}  # or a model's processor might apply the orientation again
    return Picture.of(result, turned_size(stored, orientation))


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def turned_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def stored_min_size(stored: Size, orientation: int, min_size: MinSize | None) -> Size:
    """Return the smallest size that the model needs, along the stored axes."""
    if min_size is None:
        return stored
    width, height = min_size(*turned_size(stored, orientation))
    return turned_size((max(1, math.ceil(width)), max(1, math.ceil(height))), orientation)


def conversion_cost(size: Size, stored: Size, min_size: MinSize | None) -> int:
    """Estimate the bytes that `to_picture` takes: three reduced images, and one band."""
    # A PNG's orientation may follow its pixels, so allow for either.
    factor = min(_reduction(size, stored_min_size(stored, orientation, min_size)) for orientation in (1, 6))
    pixels = size[0] * size[1]
    return 12 * pixels // factor**2 + 16 * min(pixels, BAND_PIXELS)


def decoding_cost(image: Any, stored: Size) -> int:
    per_pixel = _PIXEL_BYTES.get(image.mode, 4) + _DECODER_BYTES.get(image.format, 0)
    cost = image.width * image.height * per_pixel
    if image.info.get("progressive"):
        # Every coefficient is held until the last scan, whatever the output's size.
        samples = [across * down for _, across, down, _ in image.layer]
        cost += 2 * stored[0] * stored[1] * sum(samples) // max(1, *samples)
    return cost


def _hdr_space(image: Image.Image) -> hdr.ColourSpace | None:
    if nclx := image.info.get("nclx_profile"):
        return hdr.hdr_space(nclx["color_primaries"], nclx["transfer_characteristics"])
    codes = image.info.get("cicp") or _codes_in(image.info.get("icc_profile"))
    return hdr.hdr_space(*codes) if isinstance(codes, bytes) and codes else None


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
        return int(value) if value is not None and value in _TRANSPOSES else 1
    except Exception:  # damaged metadata, which Pillow reports in many ways, does not spoil the picture
        return 1


def _reduction(size: Size, least: Size) -> int:
    """Averaging blocks is a crude filter, so it leaves the last factor of 1.5 to the model's own."""
    return max(1, min(size[0] // least[0], size[1] // least[1]) * 2 // 3)


def _reduce(image: Image.Image, factor: int) -> Image.Image:
    """Convert and reduce band by band, so that no second full-size image is ever held."""
    if image.mode in ("RGB", "L", "CMYK") and not image.has_transparency_data:
        return image.reduce(factor) if factor > 1 else image
    levels = depth.levels_of(image) if image.mode in depth.DEEP_MODES else None
    result = None
    for top, band in bands(image, factor):
        reduced = (depth.to_grey(band, levels) if levels else _averageable(band)).reduce(factor)
        if result is None:
            result = Image.new(reduced.mode, (reduced.width, math.ceil(image.height / factor)))
        result.paste(reduced, (0, top // factor))
    assert result is not None
    return result


def _averageable(image: Image.Image) -> Image.Image:
    """Convert to a mode whose pixels can be averaged, with any transparency as alpha."""
    if image.mode in ("LA", "CMYK"):
        return image
    mode = "L" if image.mode in ("1", "L", "La") else "RGB"
    return image.convert(mode + "A" if image.has_transparency_data else mode)


def to_srgb(image: Image.Image, profile: object = None, space: hdr.ColourSpace | None = None) -> Image.Image:
    """Apply an HDR space or an ICC profile, and a white background. Opaque sRGB is returned as it is."""
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if alpha is not None:
        image = image.convert(image.mode[:-1])
    transform = _icc_transform(profile, image.mode) if profile and isinstance(profile, bytes) else None
    if space:
        image = Image.fromarray(hdr.to_srgb(np.asarray(image.convert("RGB")), 255, space))
    elif transform:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


@functools.lru_cache(maxsize=16)
def _icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is sRGB in effect, or is unusable, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        named_srgb = "srgb" in (source.profile.profile_description or "").lower()
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK":
        return transform
    steps = itertools.product(range(0, 256, 51), repeat=len(mode))
    probe = Image.frombytes(mode, (6 ** len(mode), 1), bytes(itertools.chain.from_iterable(steps)))
    change = np.abs(np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))).max()
    # The compact sRGB profiles that websites embed are coarse approximations of the curve.
    return None if change <= (16 if named_srgb else 2) else transform
