"""The file that says which class each phrase belongs to, and in which order the classes come."""

import unicodedata
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.tasks.lists import read_list


def compared(phrase: str) -> str:
    """Return the form in which two phrases, or two classes, are the same."""
    return " ".join(unicodedata.normalize("NFKC", phrase).casefold().split())


def read_class_map(path: Path, encoding: str | None = None) -> list[tuple[str, str]]:
    """Read a JSON object from phrase to class, or lines of `phrase,class`, or lines of class names alone."""
    pairs: list[tuple[str, str]] = []
    names: dict[str, str] = {}
    for item in read_list(path, encoding, ("phrase",), "class", separators="\t=:;,"):
        cells = [cell for cell in (item.text, *item.details) if cell]
        if len(cells) > 2:
            raise UsageError(f"{item.place}: it has {len(cells)} cells, not a phrase and its class.")
        phrase, name = cells[0], cells[-1]
        if compared(first := names.setdefault(compared(phrase), name)) != compared(name):
            raise UsageError(f"{path} gives {phrase!r} two classes: {first!r} and {name!r}.")
        pairs.append((phrase, name))
    if not pairs and path.suffix != ".json":  # an export that found no boxes writes an empty object
        raise UsageError(f"{path} names no class.")
    return pairs
