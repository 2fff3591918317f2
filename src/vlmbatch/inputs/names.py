"""What a path or URL says about its file, and how to write it as valid text."""

import base64
import binascii
import os
import re
from urllib.parse import unquote, unquote_to_bytes

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.rows import MediaKind

_RAW = "3fr arw cr2 cr3 crw dcr dng erf fff iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw"
_EXTENSIONS: dict[MediaKind, str] = {
    "image": "apng avif avifs bmp dib gif heic heics heif heifs hif ico j2k jfif jp2 jpe jpeg jpf jpg jpx "
    f"jxl mpo pbm pcx pdf pgm png pnm ppm psd qoi tga tif tiff webp {_RAW}",
    "video": "3g2 3gp asf avi dv flv m2t m2ts m4v mkv mod mov mp4 mpeg mpg mts mxf ogv tod ts vob webm wmv",
    "audio": "aac aif aiff flac m4a mp3 oga ogg opus wav",
}
KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
RAW = frozenset(_RAW.split())
APPLE_LIBRARIES = (".photoslibrary", ".photolibrary", ".migratedphotolibrary", ".aplibrary")
# Many of fsspec's other protocols (local, zip, tar, git, reference, the caches) read this machine's files.
BUCKET_SCHEMES = frozenset(("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss", "hf", "memory"))

_SCHEME = re.compile(r"(data|file)(?=:(?!:))|([a-z][a-z0-9+._-]+)(?=://|::.*://)", re.IGNORECASE)
_LOCAL_URL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?!//))", re.IGNORECASE)
_ESCAPE_LOOKALIKE = re.compile(r"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPED_BYTE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")
_SURROGATE = re.compile("[\ud800-\udfff]")


def extension(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot else ""


def format_extension(path: str) -> str:
    """Return the extension that names the format, which is `csv` for `a.csv.gz`."""
    return extension(os.path.basename(path).lower().removesuffix(".gz"))


def is_url(text: str) -> bool:
    """Tell a URL from a file name that only begins like one, such as `data:1.jpg`."""
    scheme = scheme_of(text) if ":" in text else ""
    return "," in text[:206] if scheme == "data" else bool(scheme) and text.startswith(":/", len(scheme))


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:" and is_url(text)


def url_path(url: str) -> str:
    return url.partition("#")[0].partition("?")[0]


def looks_like_media(text: str) -> bool:
    text = text.strip()
    return extension(text) in KINDS or is_url(text)


def kind_of(ending: str, wanted: str, default: MediaKind = "image") -> MediaKind:
    """Return the kind of media with this extension, under `--media wanted`."""
    if ending == "gif":
        return "video" if wanted == "video" else default
    return KINDS.get(ending, default)


def valid_text(text: str) -> str:
    """Make text that UTF-8 can hold: a stray byte becomes `\\xff`, half a surrogate pair `\\ud83d`."""
    return text if text.isascii() else _SURROGATE.sub(_escape, text)


def shown(name: str) -> str:
    """Write a file name as valid text. Different names stay different."""
    if "\\" in name:
        name = _ESCAPE_LOOKALIKE.sub(r"\\x5c", name)
    return name if name.isascii() else valid_text(name)


def unescaped(source: str) -> str:
    """Return the path that `shown` wrote."""
    if "\\x" not in source:
        return source
    return os.fsdecode(_ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), os.fsencode(source)))


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def absolute(path: str) -> str:
    """Do as `abspath`, except that `link/..` leads where the system would go."""
    if ".." in path.split("/") and "\0" not in path:
        folder, _, rest = (path + "/").rpartition("../")
        if not folder or folder.endswith("/"):
            path = os.path.join(os.path.realpath(folder + ".."), rest.lstrip("/"))
    return os.path.abspath(path)


def unreadable(name: str, error: Exception) -> VlmbatchError:
    return VlmbatchError(f"Cannot read {shown(name)}: {getattr(error, 'strerror', None) or error}.")


def stamp_of(path: str) -> str:
    """Return the size and modification time, or "" if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def scheme_of(location: str) -> str:
    """Return the URL's scheme in lower case, or "" for a path."""
    match = _SCHEME.match(location)
    return match[0].lower() if match else ""


def local_path(url: str) -> str | None:
    """Return the path of a `file:` URL on this machine, or None for any other URL."""
    local = _LOCAL_URL.match(url)
    return unquote(url[local.end() :], errors="surrogateescape") if local else None


def file_url_path(url: str) -> str:
    path = local_path(url_path(url))
    if path is None:
        raise RowError("unsupported", "a file: URL must be on this machine, as in file:///folder/photo.jpg")
    return path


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
