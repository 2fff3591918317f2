"""When, where and with what camera a photo or a video was taken. Only `inspect` may read positions."""

import io
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import IO, Any, NamedTuple, TypeVar

from PIL import ExifTags, Image

from vlmbatch.inputs.names import valid_text
from vlmbatch.media import images, tiff

T = TypeVar("T")
_Tags = Mapping[int, Any]
_BASE, _GPS = ExifTags.Base, ExifTags.GPS
_TIME = re.compile(r"\s*(\d{4})\D(\d\d?)\D(\d\d?)(?:\D+(\d\d?)\D(\d\d?)(?::(\d\d?))?)?")
_CLOCK_NOT_SET = {datetime(year, 1, 1) for year in (1904, 1970)}
_XMP_TIME = re.compile(
    rb"(?:exif:DateTimeOriginal|photoshop:DateCreated)(?:\s*=\s*[\"']|>)([^\"'<]+)",
)
_ISO_6709 = re.compile(r"([+-]\d{1,2}(?:\.\d+)?)([+-]\d{1,3}(?:\.\d+)?)(?![\d.])")
_TAIL_BYTES = 2**17


class Shot(NamedTuple):
    taken: datetime | None = None  # by the camera's clock
    camera: str | None = None
    latitude: float | None = None
    longitude: float | None = None


def read_shot(file: IO[bytes]) -> Shot:
    """Metadata that is damaged counts as missing."""
    return _or_none(_read, file) or Shot()


def shot_of_image(image: Any) -> Shot:
    return _or_none(lambda: _of_exif(image.getexif(), image.info.get("xmp"))) or Shot()


def _read(file: IO[bytes]) -> Shot | None:
    match images.format_of(file):
        case "video":
            return _of_video(file)
        case "jxl":
            return _of_jxl(file)
        case "raw" | "tiff" as format:
            shot = _or_none(_of_tiff, file)
            is_raw = format == "raw" or tiff.may_be_raw(file)
            return _or_none(_of_preview, file) or shot if is_raw and not (shot and shot.taken) else shot
        case "pdf":
            return None
    image = _or_none(images.open_image, file)
    if image is None:
        return _of_video(file)
    if image.format == "PNG" and not {"exif", "Raw profile type exif"} & image.info.keys():
        # Pillow would decode all the pixels to look for metadata after them.
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        if not re.search(b"eXIf|Raw profile type exif", file.read()):
            return _of_exif(Image.Exif(), image.info.get("xmp"))
    return shot_of_image(image)


def _of_tiff(file: IO[bytes]) -> Shot:
    """Most RAW formats are TIFFs, some with a signature of their own."""
    exif, head = Image.Exif(), images.head_of(file, 8)
    if b"+" in head[2:4]:  # BigTIFF
        exif.load_from_fp(file)
    else:
        exif.endian = {b"II": "<", b"MM": ">"}[head[:2]]
        exif.load_from_fp(file, int.from_bytes(head[4:], "little" if exif.endian == "<" else "big"))
    return _of_exif(exif, exif.get(_BASE.XMLPacket))


def _of_preview(file: IO[bytes]) -> Shot | None:
    """LibRaw gives a preview the RAW file's metadata, where it has none of its own."""
    from vlmbatch.media.raw import preview_of

    return _read(io.BytesIO(preview_of(file)))


def _of_jxl(file: IO[bytes]) -> Shot | None:
    import imagecodecs

    for name, start, end in list(images.boxes(file)):
        file.seek(start)
        if name == b"Exif" or (name == b"brob" and file.read(4) == b"Exif"):
            data = file.read(end - file.tell())
            data = data if name == b"Exif" else bytes(imagecodecs.brotli_decode(data))
            return _of_tiff(io.BytesIO(data[4 + int.from_bytes(data[:4]) :]))
    return None


def _of_video(file: IO[bytes]) -> Shot:
    from vlmbatch.media.containers import open_container

    with open_container(file, "a video") as container:
        tags = {name.lower(): value for name, value in container.metadata.items()}
    own = {re.sub(r"^com\.(apple\.quicktime|android)\.", "", name): value for name, value in tags.items()}
    # Only the first two are local times. The container's own is in UTC.
    times = (_time(own.get(name)) for name in ("creationdate", "date", "creation_time"))
    found = _ISO_6709.match(own.get("location.iso6709") or own.get("location") or "")
    return Shot(
        next(filter(None, times), None),
        _camera(own.get("make") or own.get("manufacturer"), own.get("model")),
        *((found and _position(float(found[1]), float(found[2]))) or ()),
    )


def _of_exif(exif: Image.Exif, xmp: object) -> Shot:
    tags = {**exif, **(_or_none(exif.get_ifd, ExifTags.IFD.Exif) or {})}
    camera = _camera(tags.get(_BASE.Make), tags.get(_BASE.Model))
    in_xmp = _XMP_TIME.search(xmp) if isinstance(xmp, bytes) else None
    # DateTime is when the file was last saved, which is the time of the shot only if a camera saved it.
    saved = tags.get(_BASE.DateTime) if camera else None
    times = tags.get(_BASE.DateTimeOriginal), in_xmp and in_xmp[1], tags.get(_BASE.DateTimeDigitized), saved
    position = _or_none(lambda: _gps_position(exif.get_ifd(ExifTags.IFD.GPSInfo)))
    return Shot(next(filter(None, map(_time, times)), None), camera, *(position or ()))


def _gps_position(gps: _Tags) -> tuple[float, float] | None:
    def degrees(tag: int, side: int, negative: str) -> float:
        parts = gps[tag] if isinstance(gps[tag], tuple) else (gps[tag],)
        # Some cameras put decimals in the minutes, and write the seconds as 0/0.
        value = sum(float(part) / 60**place for place, part in enumerate(parts) if part == part or not place)
        return -abs(value) if _text(gps.get(side)).upper().startswith(negative) else value

    if _text(gps.get(_GPS.GPSStatus)) == "V":  # the receiver had no fix
        return None
    latitude = degrees(_GPS.GPSLatitude, _GPS.GPSLatitudeRef, "S")
    return _position(latitude, degrees(_GPS.GPSLongitude, _GPS.GPSLongitudeRef, "W"))


def _position(latitude: float, longitude: float) -> tuple[float, float] | None:
    """Devices write 0, 0 where they know none."""
    is_real = abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude)
    return (round(latitude, 6), round(longitude, 6)) if is_real else None


def _time(value: object) -> datetime | None:
    found = _TIME.match(_text(value))
    time = found and _or_none(datetime, *map(int, found.groups("0")))
    return None if time in _CLOCK_NOT_SET else time


def _camera(make: object, model: object) -> str | None:
    """Many models begin with their maker's name: `NIKON CORPORATION` makes the `NIKON D750`."""
    make, model = _text(make), _text(model)
    is_repeated = make and model.casefold().startswith(make.split()[0].casefold())
    return (model if is_repeated else f"{make} {model}".strip()) or None


def _text(value: object) -> str:
    """Pillow reads EXIF's texts as Latin-1, and most that are not ASCII are UTF-8."""
    text = value.decode("latin-1") if isinstance(value, bytes) else value if isinstance(value, str) else ""
    with suppress(UnicodeError):
        text = text.encode("latin-1").decode()
    return valid_text(" ".join(text.partition("\0")[0].split()))


def _or_none(read: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return read(*arguments)
    except Exception:  # the libraries report damage in many ways, and the loader notices a failed read
        return None
