"""Find the media that a cell names."""

import base64
import hashlib
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import (
    absolute,
    extension,
    is_data_url,
    is_url,
    kind_of,
    local_path,
    stamp_of,
    url_path,
)
from vlmbatch.rows import Media, MediaKind


def digest(data: bytes | str) -> str:
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


def is_inline(value: Any) -> bool:
    if isinstance(value, str):
        return is_data_url(value.lstrip())
    if isinstance(value, list):
        return any(map(is_inline, value))
    return isinstance(value, bytes) or (isinstance(value, dict) and value.get("bytes") is not None)


def name_in(item: Any) -> str:
    """Return the path or URL of a cell, which may be Hugging Face's `{bytes, path}`, or "" for none."""
    if isinstance(item, dict):
        item = item.get("path") or item.get("url")
    return item if isinstance(item, str) else ""


def kind_in(name: str, column: MediaKind | None, wanted: str) -> MediaKind:
    """A `video` or `audio` column says what it holds. Elsewhere the name does."""
    if column is not None and column != "image":
        return column
    default: MediaKind = "video" if column is None and wanted == "video" else "image"
    name = name.strip()
    if not is_url(name):
        return kind_of(extension(name), wanted, default)
    if not is_data_url(name):
        return kind_of(extension(url_path(name)), wanted, default)
    media_type = name[5:14].lower()
    if media_type.startswith("video/") or (media_type == "image/gif" and wanted == "video"):
        return "video"
    return "audio" if media_type.startswith("audio/") else "image"


def locate(item: Any, kind: MediaKind, root: str) -> tuple[Media, str]:
    """Return the media of one path, URL or piece of inline data, and its stamp. `root` ends with a slash."""
    if not isinstance(item, str):
        if is_inline(item) and not isinstance(item, list):
            data = _inline_bytes(item)
            return Media(kind, data=data), digest(data)
        if not name_in(item):
            raise RowError("manifest", f"the media cell holds {item!r:.60}, not a path, a URL or an image")
        item = name_in(item)
    if ":" in item and is_url(url := item.strip()):
        item = local_path(url)
        if item is None:
            return Media(kind, url), digest(url)
    path = _joined(root, item)
    if stamp := stamp_of(path):
        return Media(kind, path), stamp
    for other in _other_spellings(root, item):
        if other != path and (stamp := stamp_of(other)):
            return Media(kind, other), stamp
    return Media(kind, _joined(root, item.strip())), ""


def _inline_bytes(item: bytes | dict[str, Any]) -> bytes:
    data = item["bytes"] if isinstance(item, dict) else item
    if isinstance(data, bytes):
        return data
    try:
        return base64.b64decode(data, validate=True)
    except (TypeError, ValueError) as error:
        raise RowError("manifest", "the media cell's bytes are not base64") from error


def _joined(root: str, name: str) -> str:
    path = name if name.startswith("/") else root + name
    return absolute(path) if "/." in path or "//" in path else path


def _other_spellings(root: str, name: str) -> Iterator[str]:
    """Yield what a missing path may have meant. The exact spelling always wins."""
    name = name.strip().replace("\\", "/")
    path = _joined(root, os.path.expanduser(name) if name.startswith("~/") else name)
    yield path
    if not path.isascii():
        found = ""
        for part in path.split("/")[1:]:
            forms = (f"{found}/{form}" for form in _forms(part))
            found = next(filter(os.path.lexists, forms), "")
            if not found:
                return
        yield found


def _forms(part: str) -> Iterator[str]:
    for form in (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)):
        yield form
        yield os.fsdecode(form.encode("utf-8", "surrogatepass"))  # differs where the locale is not UTF-8
    with suppress(UnicodeError):  # the manifest may have held the name's own bytes
        yield os.fsdecode(part.encode("cp1252"))
