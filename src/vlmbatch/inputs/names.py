"""What a name says about a file, and how to show a name that is not text."""

import os
import re

from vlmbatch.rows import MediaKind

_EXTENSIONS: dict[MediaKind, str] = {
    "image": "apng avif avifs bmp dib gif heic heics heif heifs hif ico j2k jfif jp2 jpe jpeg jpf jpg jpx "
    "mpo pbm pcx pgm png pnm ppm psd qoi tga tif tiff webp",
    "video": "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv webm wmv",
    "audio": "aac aif aiff flac m4a mp3 oga ogg opus wav",
}
KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}

_URL = re.compile(r"[a-z][a-z0-9+.\-]+://|file:/|data:[^,]{0,200},", re.IGNORECASE)
_ESCAPE_LOOKALIKE = re.compile(r"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_SURROGATE = re.compile("[\ud800-\udfff]")


def extension(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot else ""


def is_url(text: str) -> bool:
    return ":" in text and _URL.match(text) is not None


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:" and is_url(text)


def url_path(url: str) -> str:
    return url.partition("#")[0].partition("?")[0]


def looks_like_media(text: str) -> bool:
    text = text.strip()
    return extension(text) in KINDS or is_url(text)


def kind_of(ending: str, wanted: str, default: MediaKind = "image") -> MediaKind:
    """The kind of media with this extension, under `--media wanted`."""
    if ending == "gif":
        return "video" if wanted == "video" else default
    return KINDS.get(ending, default)


def valid_text(text: str) -> str:
    """Text that UTF-8 can hold: a stray byte becomes `\\xff`, half a surrogate pair `\\ud83d`."""
    return text if text.isascii() else _SURROGATE.sub(_escape, text)


def shown(name: str) -> str:
    """A file name as valid text. Different names stay different."""
    if "\\" in name:
        name = _ESCAPE_LOOKALIKE.sub(r"\\x5c", name)
    return valid_text(name)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def absolute(path: str) -> str:
    """Like `abspath`, but `link/..` leads where the system would go."""
    if ".." in path.split("/") and "\0" not in path:
        folder, _, rest = (path + "/").rpartition("../")
        if not folder or folder.endswith("/"):
            path = os.path.join(os.path.realpath(folder + ".."), rest.lstrip("/"))
    return os.path.abspath(path)


def stamp_of(path: str) -> str:
    """Size and modification time; empty if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"
