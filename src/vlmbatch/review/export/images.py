"""The image files of a training set: linked where a trainer will see what the model saw, else rewritten."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from PIL import ExifTags

from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.names import extension
from vlmbatch.media.images import open_image, turned_size
from vlmbatch.review.export.folder import Folder
from vlmbatch.review.export.job import Summary
from vlmbatch.review.export.names import stem_of
from vlmbatch.review.export.originals import Originals, has_image, is_video, middle_of, name_of, path_of
from vlmbatch.rows import Media, Record

_ENDINGS = {"JPEG": ("jpg", "jpeg"), "PNG": ("png",), "WEBP": ("webp",)}  # what every trainer reads
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(slots=True)
class Shot:
    """One image to export: a row's photo, or one frame of its video."""

    row: Record
    time: float | None = None
    boxes: list[Record] = field(default_factory=list)
    text: str = ""

    def stem(self, flat: bool = False) -> str:
        return stem_of(self.row["id"], flat) + ("" if self.time is None else f"_{self.time * 1000:08.0f}ms")


class Placed(NamedTuple):
    shot: Shot
    path: str  # within the folder
    width: int
    height: int


class _File(NamedTuple):
    content: str | bytes  # a path to link to, or the bytes
    ending: str
    size: tuple[int, int]
    rewritten: str = ""  # why


def shots_of(row: Record) -> list[Shot]:
    """A video with boxes gives each frame that the model saw; one without gives its middle frame."""
    boxes = row.get("boxes")
    if not is_video(row):
        return [Shot(row, None, list(boxes or ()))]
    if boxes is None:
        return [Shot(row, middle_of(row))]
    shots = {round(time, 3): Shot(row, time) for time in row.get("frame_times") or ()}
    for box in boxes:
        time = middle_of(row) if box.get("time") is None else box["time"]
        shots.setdefault(round(time or 0, 3), Shot(row, time)).boxes.append(box)
    return [shots[time] for time in sorted(shots)]


def place_images(
    shots: Iterable[Shot],
    stem: Callable[[Shot], str],
    folder: Folder,
    originals: Originals,
    summary: Summary,
    *,
    reads_exif: bool = False,
    twin: str | None = None,
) -> Iterator[Placed]:
    """Put each shot at `stem(shot)`. `reads_exif` says that the consumer turns photos itself."""

    def prepare(shot: Shot, media: Media) -> _File:
        file = _prepare(shot, media, originals, reads_exif)
        seen = shot.row.get("width"), shot.row.get("height")
        if all(seen) and seen != file.size:
            now = "{}x{}".format(*file.size)
            raise RowError("decode", f"it was {seen[0]}x{seen[1]} in the run, and is now {now}")
        return file

    def jobs() -> Iterator[tuple[Record, Shot]]:
        for shot in shots:
            if has_image(shot.row):
                yield shot.row, shot
            else:
                summary.skip("the row names no image", shot.row["id"])

    for shot, file in originals.each(prepare, jobs()):
        if isinstance(file, RowError):
            summary.fail(shot.row, file)
            continue
        parent, _, name = stem(shot).rpartition("/")
        path = folder.place(folder.subfolder(parent), name, file.ending, file.content, twin)
        if file.rewritten:
            summary.note("Wrote new images for", file.rewritten, shot.row["id"])
        if not path.endswith(name + file.ending):
            summary.note("Renamed", "the name was taken", f"{shot.row['id']} as {path}")
        yield Placed(shot, path, *file.size)


def _prepare(shot: Shot, media: Media, originals: Originals, reads_exif: bool) -> _File:
    reason, lossless = "they are frames of videos", False
    if media.kind != "video":
        with originals.open(media) as opened:
            kind, mode, size, orientation = _header(opened)
            path = path_of(shot.row)
            content = path or _read(opened)
        if kind not in _ENDINGS or mode not in _PLAIN_MODES:
            reason = "many trainers cannot read their format"
        elif orientation != 1 and not reads_exif:
            reason = "many trainers ignore the rotation tag"
        else:
            own = name_of(shot.row).rpartition(".")[2]
            ending = own if extension(f".{own}") in _ENDINGS[kind] else _ENDINGS[kind][0]
            return _File(content, f".{ending}", turned_size(size, orientation))
        lossless = kind in ("PNG", "GIF", "BMP")
        if isinstance(content, bytes):
            media = Media(media.kind, media.location, content)
    picture = originals.picture(media, shot.time)
    buffer = io.BytesIO()
    lossless = lossless or max(picture.image.size) > 65_000  # JPEG's limit
    picture.image.save(buffer, "PNG" if lossless else "JPEG", quality=95)
    return _File(buffer.getvalue(), ".png" if lossless else ".jpg", picture.image.size, reason)


def _read(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _header(file: IO[bytes]) -> tuple[str, str, tuple[int, int], int]:
    """Format, mode, stored size and EXIF orientation."""
    try:
        image = open_image(file)
        if image is None:
            return "", "", (0, 0), 1
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except RowError:
        raise
    except Exception as error:  # Pillow meets damage with exceptions of every type
        raise RowError("decode", f"it cannot be decoded ({describe(error)})") from error
    kind = "JPEG" if image.format == "MPO" else image.format or ""
    return kind, image.mode, image.size, int(orientation) if orientation in range(2, 9) else 1
