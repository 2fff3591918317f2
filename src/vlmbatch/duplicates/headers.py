"""What a file's header says of how its picture was made and stored."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from PIL import ExifTags, Image

from vlmbatch.media import depth, images, tiff

_LOSSLESS = ("PNG", "BMP", "TIFF", "PPM", "QOI", "TGA", "PSD", "PCX", "SGI", "ICO")
_TURNS = {2: 1, 3: 3, 4: 2, 5: 4, 6: 5, 7: 7, 8: 6}  # from upright to stored, for each EXIF orientation
_UNKNOWN_STEP = 24.0  # about JPEG quality 25


@dataclass(frozen=True, slots=True)
class FileHeader:
    format: str = ""
    steps: tuple[int, ...] = ()  # a JPEG's quantisation table for brightness
    colour_scale: int = 1  # how many of a JPEG's pixels share their colour
    is_lossless: bool = False
    is_raw: bool = False  # or it has 16 bits or more, and so holds more than is compared
    stored_turn: int = 0
    has_camera: bool = False
    profile: bytes = b""  # ICC
    taken: tuple[str, str] = ("", "")  # the time, and its fraction of a second

    @property
    def coarseness(self) -> float:
        """The step to which the lowest frequencies were rounded."""
        if self.steps:
            return sum(self.steps[at] for at in (0, 1, 2, 8, 9, 16)) / 6
        return 0.0 if self.is_lossless else _UNKNOWN_STEP

    def is_stored_like(self, other: "FileHeader") -> bool:
        if self.is_lossless:
            return (
                other.is_lossless
                and (self.format == "pdf") == (other.format == "pdf")
                and self.profile == other.profile
            )
        return bool(self.steps) and (self.steps, self.stored_turn, self.profile) == (
            other.steps,
            other.stored_turn,
            other.profile,
        )

    def is_other_shot(self, other: "FileHeader") -> bool:
        """A program that copies the time may drop its fraction."""
        return any(
            mine and theirs and mine != theirs for mine, theirs in zip(self.taken, other.taken, strict=True)
        )


def read_header(file: IO[bytes]) -> FileHeader:
    kind = images.format_of(file)
    with suppress(Exception):  # it was decoded in some other way, or its metadata is damaged
        if kind == "tiff" and tiff.may_be_raw(file):
            return FileHeader(is_raw=True)
        if kind in (None, "tiff") and (image := images.open_image(file)):
            # Asking a PNG for EXIF that it has not shown yet would decode it.
            exif = image.getexif() if image.format != "PNG" or "exif" in image.info else Image.Exif()
            shot, tags = exif.get_ifd(ExifTags.IFD.Exif), ExifTags.Base
            time, fraction = (
                str(shot.get(tag, "")) for tag in (tags.DateTimeOriginal, tags.SubsecTimeOriginal)
            )
            is_lossless = image.format in _LOSSLESS and "jpeg" not in str(image.info.get("compression"))
            return FileHeader(
                str(image.format),
                tuple(getattr(image, "quantization", {}).get(0, ())),
                math.prod(getattr(image, "layer", [()])[0][1:3]),
                is_lossless or images.head_of(file, 16).endswith(b"VP8L"),
                is_raw=image.mode in depth.DEEP_MODES,
                stored_turn=_TURNS.get(exif.get(tags.Orientation, 1), 0),
                has_camera=bool(exif.get(tags.Make) or time),
                profile=image.info.get("icc_profile") or b"",
                taken=(time.strip("\0 "), fraction.strip("\0 ")),
            )
    return FileHeader(kind or "", is_lossless=kind == "pdf", is_raw=kind == "raw")
