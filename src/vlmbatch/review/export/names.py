"""File names from ids and labels, which may hold anything."""

import re
import unicodedata

from vlmbatch.inputs.names import KINDS, extension, is_url, url_path

_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff/\\:*?"<>|]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # on Windows
_LONGEST = 180  # bytes, which leaves room for a time, a number and an extension
_DEEPEST = 4  # keeps the whole path within macOS's 1,024 bytes


def safe_name(text: str) -> str:
    """One visible path component that every common file system accepts."""
    name = _UNSAFE.sub("_", text).encode()[:_LONGEST].decode(errors="ignore").strip(" .")
    return f"_{name}" if not name or _DEVICE.match(name) else name


def stem_of(id: str, flat: bool = False) -> str:
    """A relative path without its media extension. Of a URL or an absolute path, only the last part."""
    id = str(id)  # a results file that was made by other means may hold numbers
    if is_url(id):
        id = url_path(id).rstrip("/").rpartition("/")[2]
    elif id.startswith("/"):
        id = id.rstrip("/").rpartition("/")[2]
    if extension(id) in KINDS:
        id = id.rpartition(".")[0]
    parts = [part for part in id.split("/") if part.strip(" .")][-_DEEPEST:] or [""]
    return safe_name("_".join(parts)) if flat else "/".join(map(safe_name, parts))


def folded(name: str) -> str:
    """The form in which names are the same file on macOS and Windows."""
    return unicodedata.normalize("NFC", name.casefold())
