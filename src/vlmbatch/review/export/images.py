"""A training set's images. Each is taken as it is if a trainer will see what the model saw, or converted."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from PIL import ExifTags, Image

from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.names import extension
from vlmbatch.media.images import format_of, open_image, turned_size
from vlmbatch.media.jpeg import end_of_picture
from vlmbatch.results.crops import overlap
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.names import stem_of
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Media, Record

_ENDINGS = {"JPEG": ("jpg", "jpeg"), "PNG": ("png",), "WEBP": ("webp",)}  # what every trainer reads
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_JPEG_END = b"\xff\xd9"
_SAME_OBJECT = 0.7  # the IoU above which two boxes are taken for one object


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
    content: str | bytes  # the original's path, or the bytes
    ending: str
    size: tuple[int, int]
    conversion_reason: str = ""


def images_and_file(output: Path, default_name: str) -> tuple[Path, str]:
    """Returns the folder of images, and the path from it to the JSON file that lists them."""
    if output.suffix.lower() == ".json":
        return output.with_name(f"{output.stem}-images"), f"../{output.name}"
    return output / "images", f"../{default_name}"


def images_of(row: ReviewRow, boxes: list[Record] | None) -> list[TrainingImage]:
    """A video with boxes gives each frame that the model saw; one without gives its middle frame."""
    if not row.is_video:
        return [TrainingImage(row, None, list(boxes or ()))]
    if boxes is None:
        return [TrainingImage(row, row.middle_time)]
    images = {round(time, 3): TrainingImage(row, time) for time in row.get("frame_times") or ()}
    for box in boxes:
        time = row.middle_time if box.get("time") is None else box["time"]
        images.setdefault(round(time or 0, 3), TrainingImage(row, time)).boxes.append(box)
    return [images[time] for time in sorted(images)]


def one_class_each(job: ExportJob, image: TrainingImage, boxes: list[Record] | None = None) -> list[Record]:
    """Keeps the best box of an object that several phrases found. A box with no score is the surest."""
    boxes = image.boxes if boxes is None else boxes
    kept: list[int] = []
    scores = [math.inf if box.get("score") is None else box["score"] for box in boxes]
    for index in sorted(range(len(boxes)), key=lambda index: -scores[index]):
        box, better = boxes[index], (boxes[each] for each in kept)
        if any(other["label"] != box["label"] and overlap(box, other) > _SAME_OBJECT for other in better):
            job.note(
                "Dropped",
                "another phrase fits the box's object better",
                f"{box['label']} in {image.row.name}",
            )
        else:
            kept.append(index)
    return [boxes[index] for index in sorted(kept)]


def corners_within(box: Record, size: tuple[int, int]) -> tuple[float, float, float, float]:
    x1, x2 = sorted(min(max(box[name], 0), size[0]) for name in ("x1", "x2"))
    y1, y2 = sorted(min(max(box[name], 0), size[1]) for name in ("y1", "y2"))
    return x1, y1, x2, y2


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
        file = _prepare(image, media, job, reads_exif)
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
                job.skip("the row names no image", image.row.name)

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
            job.note("Converted", file.conversion_reason, image.row.name)
        if not path.endswith(name + file.ending):
            job.note("Renamed", "the name was taken", f"{image.row.name} as {path}")
        image.path, image.size = path, file.size
        yield image


def _prepare(image: TrainingImage, media: Media, job: ExportJob, reads_exif: bool) -> _ImageFile:
    originals = job.originals
    reason, lossless = "they are frames of videos", False
    if image.row.page:
        reason = "they are pages of documents"
    elif media.kind != "video":
        with originals.open(media) as opened:
            kind, mode, size, orientation = _header(opened)
            end = _jpeg_end(opened) if kind == "JPEG" and job.is_for_training else None
            opened.seek(0)
            content = opened.read(end) if end else image.row.path or opened.read()
        if kind not in _ENDINGS or mode not in _PLAIN_MODES:
            reason = "many trainers cannot read their format"
        elif orientation != 1 and not reads_exif:
            reason = "many trainers ignore the rotation tag"
        elif end == 0:
            reason = "trainers take a JPEG without an end marker for damaged"
        else:
            own = image.row.file_name.rpartition(".")[2]
            ending = own if extension(f".{own}") in _ENDINGS[kind] else _ENDINGS[kind][0]
            return _ImageFile(content, f".{ending}", turned_size(size, orientation))
        lossless = kind in ("PNG", "GIF", "BMP")
        if isinstance(content, bytes) and not image.row.path:
            media = Media(media.kind, media.location, content)
    picture = originals.picture(media, image.time, image.row.page)
    return _ImageFile(*encoded(picture.image, lossless), picture.image.size, reason)


def encoded(image: Image.Image, is_lossless: bool) -> tuple[bytes, str]:
    """Gives the bytes and the ending of a file that has the pixels and no metadata."""
    is_lossless = is_lossless or max(image.size) > 65_000  # JPEG's limit
    image.save(buffer := io.BytesIO(), "PNG" if is_lossless else "JPEG", quality=95)
    return buffer.getvalue(), ".png" if is_lossless else ".jpg"


def _jpeg_end(file: IO[bytes]) -> int | None:
    """Returns where the picture ends if more follows, as a motion photo's video does, and 0 if it has no end.

    Ultralytics takes such a file for damaged, and saves over it.
    """
    file.seek(-2, os.SEEK_END)
    if file.read() == _JPEG_END:
        return None
    file.seek(0)
    end = end_of_picture(data := file.read())
    return end + len(_JPEG_END) if end and data.startswith(_JPEG_END, end) else 0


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
