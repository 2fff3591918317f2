"""Lists of labels or questions, as people write them in a file."""

import os
import re

from vlmbatch.inputs.text import read_text

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | {0xA0: " "}
_REMARK = re.compile(r"```|#+(\s|$)|//\s|sep=.$")
_MARKER = re.compile(r"([-*•]|\d+[.)])\s+")


def read_list(path: str | os.PathLike[str], headings: tuple[str, ...]) -> list[tuple[int, str]]:
    """Each entry with its line number. A first line that is one of `headings` is no entry."""
    lines = enumerate(read_text(path).translate(_INVISIBLE).split("\n"), 1)
    entries = [(number, line.strip()) for number, line in lines if line.strip(',; \t"')]
    entries = [(number, line) for number, line in entries if not _REMARK.match(line)]
    if entries and entries[0][1].strip('",;:').casefold() in headings:
        del entries[0]
    if all(_MARKER.match(line) for _, line in entries):
        entries = [(number, line.split(None, 1)[1]) for number, line in entries]
    return [(number, unquoted(line)) for number, line in entries]


def unquoted(line: str) -> str:
    return line
