"""Reads a list of keywords, in whatever shape a model writes it, and says when the list is done."""

import re

_MAX_TAGS = 10  # later ones are mostly guesses
_MAX_WORDS = 4  # anything longer is a remark
_MAX_REPEATS = 2  # a small model that has run out of things repeats itself until the token limit
_SEPARATOR = re.compile(r"[,;\n，、]|\.\s")
_MARKERS = re.compile(r"\A[\W_]*(?:\d+[.)]?(?:\s+|\Z))?[\W_]*(?:(?:and|an?|the)\s+)*")
_EMPTY_WORDS = {"", "etc", "image", "photo", "picture"}


def tidy(text: str, is_cut_off: bool) -> str:
    """Gives `a, b, c`, in lower case and each once, without the half tag that ends a cut-off list."""
    parts = _SEPARATOR.split(text)
    return ", ".join(list(dict.fromkeys(_tags(parts[:-1] or parts if is_cut_off else parts)))[:_MAX_TAGS])


def settled(text: str) -> str:
    """Gives as much of an unfinished list as `tidy` will keep, however it goes on."""
    return tidy(text, is_cut_off=True) if _SEPARATOR.search(text) else ""


def is_complete(text: str) -> bool:
    """Tells whether a list that has just ended a tag is full, or has begun to repeat itself."""
    *parts, last = _SEPARATOR.split(text)
    tags = _tags(parts)
    distinct = len(set(tags))
    return distinct >= _MAX_TAGS or (not last.strip() and len(tags) - distinct >= _MAX_REPEATS)


def _tags(parts: list[str]) -> list[str]:
    tags = (_MARKERS.sub("", part.lower()).rstrip(" .\"'*]") for part in parts)
    return [
        tag for tag in tags if tag not in _EMPTY_WORDS and len(tag.split()) <= _MAX_WORDS and tag[-1] != ":"
    ]
