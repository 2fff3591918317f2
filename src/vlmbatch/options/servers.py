"""A server's URL, which may hold a password or a key, and so is never repeated whole."""

import re
from urllib.parse import urlsplit

from vlmbatch.errors import UsageError, option_name

KEY_VARIABLE = "VLMBATCH_API_KEY"


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        # An `@` further on is the end of a password that has an unescaped `/`, `?` or `#`.
        is_sound = parts.port != 0 and url.count("@") == parts.netloc.count("@") and url.isprintable()
        if (
            is_sound
            and parts.scheme in ("http", "https")
            and re.fullmatch(r"[\w.:%-]+", parts.hostname or "")
        ):
            return
    except ValueError:
        pass
    raise UsageError(f"{option_name('server')} must be a URL such as http://localhost:11434/v1.")


def origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}"


def shown(url: str) -> str:
    return origin(url) + urlsplit(url).path.rstrip("/")


def key_variable_of(step: str) -> str:
    return f"{KEY_VARIABLE}_{re.sub('[^A-Z0-9]', '_', step.upper())}"
