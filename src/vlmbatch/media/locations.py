"""What a location string means, and how to name it in a message."""

import base64
import binascii
import os
import re
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from vlmbatch.errors import RowError
from vlmbatch.rows import Media

_SCHEME = re.compile(r"(data|file)(?=:(?!:))|([a-z][a-z0-9+._-]+)(?=://|::.*://)", re.IGNORECASE)
# The second form is a password with an unescaped slash; digits alone after the colon are a port.
_USER = re.compile(r"(?<=://)(?:[^/?#]*|[^/:@\[]*:(?!\d*[/?#]|:\w+://)[^@]*)@")
_QUERY = re.compile(r"[?#].+", re.DOTALL)
_LONGEST_NAME = 500


def scheme_of(location: str) -> str:
    """The URL's scheme in lower case, or "" for a path."""
    match = _SCHEME.match(location)
    return match[0].lower() if match else ""


def is_remote(media: Media) -> bool:
    """Whether loading it means a download."""
    return media.data is None and scheme_of(media.location or "") not in ("", "file", "data")


def name_of(media: Media) -> str:
    """A name fit for a message: no password, no signed query, no inline data, and valid UTF-8."""
    name = media.location
    if not name or scheme_of(name) == "data":
        return f"Inline {media.kind}"
    if scheme_of(name):
        name = _QUERY.sub("?...", _USER.sub("", name))
    if len(name) > _LONGEST_NAME:
        name = name[:_LONGEST_NAME] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def without_secrets(text: str, url: str) -> str:
    """Another library's message, less any credentials of `url` that it repeats."""
    secrets = [query[1:] for query in _QUERY.findall(url)]
    secrets += [part for user in _USER.findall(url) for part in user[:-1].split(":", 1)]
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
    return text


def file_url_path(url: str) -> str:
    parts = urlsplit(url)
    if parts.netloc.lower() not in ("", "localhost"):
        raise RowError("unsupported", "a file: URL must be on this machine, as in file:///folder/photo.jpg")
    return unquote(parts.path, errors="surrogateescape") or os.sep


def data_url_bytes(url: str) -> bytes:
    header, comma, body = url.partition(",")
    if not comma:
        raise RowError("decode", "its data: URL has no comma before the data")
    data = unquote_to_bytes(body)
    if not header.strip().lower().endswith("base64"):
        return data
    digits = b"".join(data.split()).rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except binascii.Error as error:
        raise RowError("decode", "its data: URL is not valid base64") from error
