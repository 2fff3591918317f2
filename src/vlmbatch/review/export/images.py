"""A training set's images. Each is linked if a trainer will see what the model saw, or else converted."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from PIL import ExifTags

from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.names import extension
from vlmbatch.media.images import open_image, turned_size
from vlmbatch.review.export.destination import ExportFolder, stem_of
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.originals import Originals
from vlmbatch.review.rows import file_name, has_image, is_video, middle_time, path_of
from vlmbatch.rows import Media, Record

_ENDINGS = {"JPEG": ("jpg", "jpeg"), "PNG": ("png",), "WEBP": ("webp",)}  # what every trainer reads
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(slots=True)
class TrainingImage:
    """A row's photo, or one frame of its video. `place_images` fills in its path and size."""

    row: Record
    time: float | None = None
    boxes: list[Record] = field(default_factory=list)
    text: str = ""
    path: str = ""  # within the export's folder
    size: tuple[int, int] = (0, 0)

    def stem(self, flat: bool = False) -> str:
        return stem_of(self.row["id"], flat) + ("" if self.time is None else f"_{self.time * 1000:08.0f}ms")


class _ImageFile(NamedTuple):
    content: str | bytes  # a path to link to, or the bytes
    ending: str
    size: tuple[int, int]
    conversion_reason: str = ""


def images_of(row: Record) -> list[TrainingImage]:
    """A video with boxes gives each frame that the model saw; one without gives its middle frame."""
    boxes = row.get("boxes")
    if not is_video(row):
        return [TrainingImage(row, None, list(boxes or ()))]
    if boxes is None:
        return [TrainingImage(row, middle_time(row))]
    images = {round(time, 3): TrainingImage(row, time) for time in row.get("frame_times") or ()}
    for box in boxes:
        time = middle_time(row) if box.get("time") is None else box["time"]
        images.setdefault(round(time or 0, 3), TrainingImage(row, time)).boxes.append(box)
    return [images[time] for time in sorted(images)]


def place_images(
    job: ExportJob,
    folder: ExportFolder,
    images: Iterable[TrainingImage],
    stem: Callable[[TrainingImage], str],
    reads_exif: bool = False,
    companion: str | None = None,
) -> Iterator[TrainingImage]:
    """Puts each image at `stem(image)`. `reads_exif` says that the trainer rotates photos itself."""

    def prepare(image: TrainingImage, media: Media) -> _ImageFile:
        file = _prepare(image, media, job.originals, reads_exif)
        seen = image.row.get("width"), image.row.get("height")
        if all(seen) and seen != file.size:
            now = "{}x{}".format(*file.size)
            raise RowError("decode", f"it was {seen[0]}x{seen[1]} in the run, and is now {now}")
        return file

    def with_media() -> Iterator[tuple[Record, TrainingImage]]:
        for image in images:
            if has_image(image.row):
                yield image.row, image
            else:
                job.skip("the row names no image", image.row["id"])

    for image, file in job.originals.map(prepare, with_media()):
        if isinstance(file, RowError):
            job.fail(image.row, file)
            continue
        parent, _, name = stem(image).rpartition("/")
        path = folder.place(folder.subfolder(parent), name, file.ending, file.content, companion)
        if file.conversion_reason:
            job.note("Wrote new images for", file.conversion_reason, image.row["id"])
        if not path.endswith(name + file.ending):
            job.note("Renamed", "the name was taken", f"{image.row['id']} as {path}")
        image.path, image.size = path, file.size
        yield image


def _prepare(image: TrainingImage, media: Media, originals: Originals, reads_exif: bool) -> _ImageFile:
    reason, lossless = "they are frames of videos", False
    if media.kind != "video":
        with originals.open(media) as opened:
            kind, mode, size, orientation = _header(opened)
            opened.seek(0)
            content = path_of(image.row) or opened.read()
        if kind not in _ENDINGS or mode not in _PLAIN_MODES:
            reason = "many trainers cannot read their format"
        elif orientation != 1 and not reads_exif:
            reason = "many trainers ignore the rotation tag"
        else:
            own = file_name(image.row).rpartition(".")[2]
            ending = own if extension(f".{own}") in _ENDINGS[kind] else _ENDINGS[kind][0]
            return _ImageFile(content, f".{ending}", turned_size(size, orientation))
        lossless = kind in ("PNG", "GIF", "BMP")
        if isinstance(content, bytes):
            media = Media(media.kind, media.location, content)
    picture = originals.picture(media, image.time)
    buffer = io.BytesIO()
    lossless = lossless or max(picture.image.size) > 65_000  # JPEG's limit
    picture.image.save(buffer, "PNG" if lossless else "JPEG", quality=95)
    return _ImageFile(buffer.getvalue(), ".png" if lossless else ".jpg", picture.image.size, reason)


def _header(file: IO[bytes]) -> tuple[str, str, tuple[int, int], int]:
    """Reads the format, mode, stored size and EXIF orientation."""
    try:
        header = open_image(file)
        if header is None:
            return "", "", (0, 0), 1
        orientation = header.getexif().get(ExifTags.Base.Orientation, 1)
    except RowError:
        raise
    except Exception as error:  # Pillow raises exceptions of every type for damaged files
        raise RowError("decode", f"it cannot be decoded ({describe(error)})") from error
    kind = "JPEG" if header.format == "MPO" else header.format or ""
    return kind, header.mode, header.size, int(orientation) if orientation in range(2, 9) else 1
