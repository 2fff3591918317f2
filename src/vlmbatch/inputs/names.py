"""What a path or URL says about its file, and how to show it in an id or a message."""

import base64
import binascii
import hashlib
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
_USER = re.compile(
    r"(?<=://)(?:"
    r"(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)(?<!\baz://)"  # Azure names a container there
    r'[^/?#\s"<>]*'
    # A password with an unescaped slash or space. Digits alone after the colon are a port.
    r"""|[^/:@\[\s"<>]*:(?!\d*(?:[/?#]|[,.;)]?\s)|\d+["'<]|:\w+://)[^@\n]*"""
    r")@",
    re.IGNORECASE,
)
_QUERY = re.compile(r"[?#].+", re.DOTALL)
_URL_IN_TEXT = re.compile(r"://\S*[^\s'\"),.:;>]")
_QUERY_IN_TEXT = re.compile(r"""(?<=\S)([?#])([^\s"<>]*[^\s"<>'\\),.:;\]])""")
_PASSWORD_NAME = re.compile(r"pass(word|wd|code|phrase)?$|pwd?$", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"signature|token|secret|credential|hmac|jwt|session|^x-(amz|goog|oss)-|^hdn"
    r"|(key|keyid|accessid|auth|authorization|\bsig|_sig|\bsign|policy)$",
    re.IGNORECASE,
)
# A signature under any other name is known by its looks: a long run of both letters and digits.
_RANDOM = re.compile(r"(?=[a-z]{0,15}\d)(?=\d{0,15}[a-z])[a-z\d]{16}", re.IGNORECASE)
# Outside a query, a secret is known by its name or its form, as a file's name may look just as random.
_NAMED_PART = re.compile(
    r"""(?<=[;&])([\w.-]+)=[^\s"<>;&?#]*[^\s"<>'\\),.:;&?#\]]"""
    r"""|(?<=[/~])([\w.-]+)=[^\s"<>;&?#/~]{15,}[^\s"<>'\\),.:;&?#/~\]]"""
)
_TOKEN_IN_PATH = re.compile(
    r"(?<=/)(?:eyJ[\w-]+\.[\w-]+\.[\w-]{16,}"  # a JSON Web Token
    r"|bot\d+(?::|%3A)[\w-]{30,}|s--[\w-]{8,}--(?=/))"  # Telegram's token, and Cloudinary's signature
)
_LONGEST_NAME = 500
_ESCAPE_LOOKALIKE = re.compile(r"\\(?=x(?:5c|[89a-f][0-9a-f]))")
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
    return valid_text(name)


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


def printable_location(name: str, kind: MediaKind = "image") -> str:
    """Make a path or URL fit for a message: no password, signed query or inline data, and valid UTF-8."""
    if scheme_of(name) == "data":
        return f"Inline {kind}"
    if scheme_of(name):
        name = _QUERY.sub("?...", without_secrets(name))
    if len(name) > _LONGEST_NAME:
        name = name[:_LONGEST_NAME] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def redacted(text: str, url: str = "") -> str:
    """Remove the password and query from every URL in a text, and any secrets of `url` that it repeats."""
    secrets = [query[1:] for query in _QUERY.findall(url)]
    secrets += [part for user in _USER.findall(url) for part in user[:-1].split(":", 1)]
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
    return _URL_IN_TEXT.sub(lambda found: _QUERY.sub("?...", found[0]), without_secrets(text))


def without_secrets(text: str) -> str:
    """Remove passwords and signatures from a text's URLs, for a file that is handed on.

    The rest of a query stays, as it may say which picture is meant. URLs that differ in a signature
    stay different, so the result can serve as an id. Doing it twice changes nothing more.
    """
    if "://" not in text:
        return text
    before, mark, rest = _USER.sub("", text).partition("://")
    rest = _NAMED_PART.sub(_public_part, _QUERY_IN_TEXT.sub(_public_query, rest))
    return before + mark + _TOKEN_IN_PATH.sub(lambda token: _stand_in(token[0]), rest)


def _public_part(part: re.Match[str]) -> str:
    """Covers a parameter in the path, after a semicolon, or after a space in the query."""
    name = part[1] or part[2]
    if _PASSWORD_NAME.search(name):
        return _stand_in("")
    return _stand_in(part[0]) if _SECRET_NAME.search(name) else part[0]


def _public_query(query: re.Match[str]) -> str:
    kept, secrets = [], []
    for parameter in query[2].split("&"):
        name, equals, value = map(unquote, parameter.partition("="))
        if equals and _PASSWORD_NAME.search(name):
            secrets.append("")  # a password could be guessed from its hash
        elif (
            (equals and _SECRET_NAME.search(name))
            or _RANDOM.search(f"{name} {value}")
            or without_secrets(value) != value
        ):
            secrets.append(parameter)
        else:
            kept.append(parameter)
    if secrets:
        kept.append(_stand_in("&".join(secrets)))
    return query[1] + "&".join(kept)


def _stand_in(secret: str) -> str:
    return f"redacted={hashlib.sha256(valid_text(secret).encode()).hexdigest()[:10]}"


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
