"""File names from ids and labels, which may hold anything."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from vlmbatch.inputs.names import APPLE_LIBRARIES, KINDS, extension, is_url, url_path

_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff/\\:*?"<>|]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # on Windows
_MAX_NAME_BYTES = 180  # leaves room for a time, a number and an extension
_MAX_DEPTH = 4  # keeps the whole path within macOS's 1,024 bytes


def safe_name(text: str) -> str:
    """Makes one visible path component that every common file system accepts."""
    name = _UNSAFE.sub("_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(" .")
    return f"_{name}" if not name or _DEVICE.match(name) else name


def stem_of(id: str, flat: bool = False) -> str:
    """Makes a relative path with no media extension. A URL or an absolute path keeps only its last part."""
    id = str(id)  # a results file that was made by other means may hold numbers
    if is_url(id):
        id = url_path(id).rstrip("/").rpartition("/")[2]
    elif id.startswith("/"):
        id = id.rstrip("/").rpartition("/")[2]
    if extension(id) in KINDS:
        id = id.rpartition(".")[0]
    parts = [part for part in id.split("/") if part.strip(" .")][-_MAX_DEPTH:] or [""]
    return safe_name("_".join(parts)) if flat else "/".join(map(safe_name, parts))


def folded(name: str) -> str:
    """Makes names equal if they are the same file on macOS and Windows."""
    return unicodedata.normalize("NFC", name.casefold())


def apple_library(path: str | Path) -> str | None:
    """Returns the name of the Photos library that a path lies in, if any."""
    parts = Path(os.path.realpath(path)).parts
    return next((part for part in parts if part.lower().endswith(APPLE_LIBRARIES)), None)


def namesakes(paths: Iterable[str]) -> dict[str, list[str]]:
    """Maps each file to the others that differ from it only in their extension, if there are any."""
    by_stem, others = defaultdict(list), defaultdict(list)
    for path in dict.fromkeys(paths):
        by_stem[folded(os.path.splitext(path)[0])].append(path)
    for alike in by_stem.values():
        for path, other in itertools.permutations(alike, 2):
            # The file system decides whether `A.png` and `a.jpg` have the same stem.
            twin = os.path.splitext(path)[0] + os.path.splitext(other)[1]
            if os.path.exists(twin) and os.path.exists(other) and os.path.samefile(twin, other):
                others[path].append(other)
    return dict(others)
