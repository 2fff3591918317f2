"""Knowing media by its content, where its time or its place has changed."""

import hashlib
import os
import stat
import threading
from collections.abc import Iterable, Sequence

from vlmbatch.inputs.names import stamp_of
from vlmbatch.rows import Media, Row

LARGEST_HASHED = 512 * 2**20  # to read a longer video whole would cost more than to run it again
READ_SECONDS = 120.0
_BLOCK = 2**20


def file_hash(path: str) -> str:
    """Returns "" unless it is an ordinary file that can be read."""
    digest = hashlib.sha256()
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                return ""
            while block := os.read(descriptor, min(_BLOCK, status.st_size + 1)):
                digest.update(block)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return ""
    return digest.hexdigest()[:20]


def is_local(media: Media) -> bool:
    return media.location is not None and media.location.startswith("/")


def current_stamp(row: Row) -> str:
    """Returns the stamp that the row would have if it were listed now."""
    if len(row.media) == 1:
        return stamp_of(row.media[0].location or "") if is_local(row.media[0]) else row.stamp
    if not any(map(is_local, row.media)):
        return row.stamp
    listed = row.stamp.split("|") if row.stamp else [""] * len(row.media)
    pairs = zip(row.media, listed, strict=False)
    stamps = [stamp_of(media.location or "") if is_local(media) else stamp for media, stamp in pairs]
    return "|".join(stamps) if all(stamps) else ""


def sizes_in(stamp: str) -> str:
    """Returns the stamp without its times, which is how the row's content begins."""
    return "|".join([part.partition(":")[0] for part in stamp.split("|")])


def content_of(media: Sequence[Media], stamp: str) -> str:
    """Returns the media's sizes and hashes, or "" if they cannot be had. It reads the local files."""
    if not stamp or not media or (len(media) == 1 and media[0].location and not is_local(media[0])):
        return ""
    hashes = []
    for one, part in zip(media, stamp.split("|"), strict=False):
        if is_local(one):
            is_small = int(part.partition(":")[0]) <= LARGEST_HASHED
            if not (is_small and (found := file_hash(one.location or ""))):
                return ""
            hashes.append(one.kind[0] + found)  # a GIF gives another result as a video
        else:
            hashes.append(one.kind[0])  # its stamp is a hash already
    return f"{sizes_in(stamp)}:{'|'.join(hashes)}"


def has_changed(path: str, stamp: str, content: str) -> bool | None:
    """Compares a file with the first one of a stored row. Returns None where that cannot be done."""
    before, now = stamp.partition("|")[0], stamp_of(path)
    if ":" not in before or not now:
        return None
    if now == before or sizes_in(now) != sizes_in(before):
        return now != before
    recorded = content.partition(":")[2].partition("|")[0][1:]
    return file_hash(path) != recorded if recorded else None


def has_left(id: str, source: str | None, stamp: str) -> bool:
    """Tells whether a stored row's media is surely no longer under its name."""
    if ":" not in stamp:
        return id.isdigit()  # inline data without an id is known by its position
    return stamp_of(source or "") != stamp.partition("|")[0]


def unchanged_path(source: str | None, stamp: str) -> str:
    """Returns a stored row's one local file if it has not been touched since, or else nothing."""
    return source if source and ":" in stamp and stamp_of(source) == stamp else ""


def content_in_time(media: Iterable[Media], stamp: str) -> str:
    """Does as `content_of`, but gives up on a read that hangs."""
    found: list[str] = []
    reader = threading.Thread(target=lambda: found.append(content_of(tuple(media), stamp)), daemon=True)
    reader.start()
    reader.join(READ_SECONDS)
    return found[0] if found else ""
