"""A training set's images. Each is linked if a trainer will see what the model saw, or else converted."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from PIL import ExifTags

from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.names import extension
from vlmbatch.media.images import format_of, open_image, turned_size
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.names import stem_of
from vlmbatch.review.originals import Originals
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Media, Record

_ENDINGS = {"JPEG": ("jpg", "jpeg"), "PNG": ("png",), "WEBP": ("webp",)}  # what every trainer reads
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(slots=True)
class TrainingImage:
    """A row's photo, a page, or a frame of its video. `place_images` fills in its path and size."""

    row: ReviewRow
    time: float | None = None
    boxes: list[Record] = field(default_factory=list)
    text: str = ""
    path: str = ""  # within the export's folder
    size: tuple[int, int] = (0, 0)

    @property
    def part(self) -> str:
        """What tells this image from the other frames or pages of its file."""
        if self.row.page:
            return f"_p{self.row.page:04}"
        return "" if self.time is None else f"_{self.time * 1000:08.0f}ms"

    def stem(self, flat: bool = False) -> str:
        return stem_of(self.row["id"], flat) + self.part


class _ImageFile(NamedTuple):
    content: str | bytes  # a path to link to, or the bytes
    ending: str
    size: tuple[int, int]
    conversion_reason: str = ""


def images_and_file(output: Path, default_name: str) -> tuple[Path, str]:
    """Returns the folder of images, and the path from it to the JSON file that lists them."""
    if output.suffix.lower() == ".json":
        return output.with_name(f"{output.stem}-images"), f"../{output.name}"
    return output / "images", f"../{default_name}"


def images_of(row: ReviewRow, box_column: str | None = "boxes") -> list[TrainingImage]:
    """A video with boxes gives each frame that the model saw; one without gives its middle frame."""
    boxes = row.get(box_column) if box_column else None
    if not row.is_video:
        return [TrainingImage(row, None, list(boxes or ()))]
    if boxes is None:
        return [TrainingImage(row, row.middle_time)]
    images = {round(time, 3): TrainingImage(row, time) for time in row.get("frame_times") or ()}
    for box in boxes:
        time = row.middle_time if box.get("time") is None else box["time"]
        images.setdefault(round(time or 0, 3), TrainingImage(row, time)).boxes.append(box)
    return [images[time] for time in sorted(images)]


def place_images(
    job: ExportJob,
    folder: ExportFolder,
    images: Iterable[TrainingImage],
    stem: Callable[[TrainingImage], str],
    reads_exif: bool = False,
    companion: Callable[[str], str] | None = None,
) -> Iterator[TrainingImage]:
    """Puts each image at `stem(image)`. `reads_exif` says that the trainer rotates photos itself."""

    def prepare(image: TrainingImage, media: Media) -> _ImageFile:
        file = _prepare(image, media, job.originals, reads_exif)
        seen = image.row.get("width"), image.row.get("height")
        if all(seen) and seen != file.size:
            now = "{}x{}".format(*file.size)
            raise RowError("decode", f"it was {seen[0]}x{seen[1]} in the run, and is now {now}")
        return file

    def with_media() -> Iterator[tuple[ReviewRow, TrainingImage]]:
        for image in images:
            if image.row.has_image:
                yield image.row, image
            else:
                job.skip("the row names no image", image.row["id"])

    for image, file in job.originals.map(prepare, with_media()):
        if isinstance(file, RowError):
            job.fail(image.row, file)
            continue
        parent, _, name = stem(image).rpartition("/")
        wanted = os.path.join(folder.subfolder(parent), name)
        path = folder.place(image.row, wanted, file.ending, file.content, image.part, companion)
        if path is None:
            continue
        if file.conversion_reason:
            job.note("Converted", file.conversion_reason, image.row["id"])
        if not path.endswith(name + file.ending):
            job.note("Renamed", "the name was taken", f"{image.row['id']} as {path}")
        image.path, image.size = path, file.size
        yield image


def _prepare(image: TrainingImage, media: Media, originals: Originals, reads_exif: bool) -> _ImageFile:
    reason, lossless = "they are frames of videos", False
    if image.row.page:
        reason = "they are pages of documents"
    elif media.kind != "video":
        with originals.open(media) as opened:
            kind, mode, size, orientation = _header(opened)
            opened.seek(0)
            content = image.row.path or opened.read()
        if kind not in _ENDINGS or mode not in _PLAIN_MODES:
            reason = "many trainers cannot read their format"
        elif orientation != 1 and not reads_exif:
            reason = "many trainers ignore the rotation tag"
        else:
            own = image.row.file_name.rpartition(".")[2]
            ending = own if extension(f".{own}") in _ENDINGS[kind] else _ENDINGS[kind][0]
            return _ImageFile(content, f".{ending}", turned_size(size, orientation))
        lossless = kind in ("PNG", "GIF", "BMP")
        if isinstance(content, bytes):
            media = Media(media.kind, media.location, content)
    picture = originals.picture(media, image.time, image.row.page)
    buffer = io.BytesIO()
    lossless = lossless or max(picture.image.size) > 65_000  # JPEG's limit
    picture.image.save(buffer, "PNG" if lossless else "JPEG", quality=95)
    return _ImageFile(buffer.getvalue(), ".png" if lossless else ".jpg", picture.image.size, reason)


def _header(file: IO[bytes]) -> tuple[str, str, tuple[int, int], int]:
    """Reads the format, mode, stored size and EXIF orientation."""
    try:
        header = None if format_of(file) else open_image(file)
        if header is None:
            return "", "", (0, 0), 1
        orientation = header.getexif().get(ExifTags.Base.Orientation, 1)
    except RowError:
        raise
    except Exception as error:  # Pillow raises exceptions of every type for damaged files
        raise RowError("decode", f"it cannot be decoded ({describe(error)})") from error
    kind = "JPEG" if header.format == "MPO" else header.format or ""
    return kind, header.mode, header.size, int(orientation) if orientation in range(2, 9) else 1
