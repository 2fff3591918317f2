"""Keeps the passwords and signatures of URLs out of messages, and out of files that are handed on."""

import hashlib
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from vlmbatch.inputs.names import scheme_of, valid_text
from vlmbatch.rows import MediaKind, map_texts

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
_WHOLE_URL = re.compile(rf"\b\w+{_URL_IN_TEXT.pattern}")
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


def with_secrets(edited: Any, whole: Any) -> Any:
    """Put the secrets of a value's URLs back into a copy that was edited without them."""
    urls: dict[str, list[str]] = defaultdict(list)  # those that differ only in a password look the same

    def note(text: str) -> None:
        for url in _WHOLE_URL.findall(text):
            urls[without_secrets(url)].append(url)

    def restored(found: re.Match[str]) -> str:
        return urls[found[0]].pop(0) if urls[found[0]] else found[0]

    map_texts(whole, note)
    return map_texts(edited, lambda text: _WHOLE_URL.sub(restored, text))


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
