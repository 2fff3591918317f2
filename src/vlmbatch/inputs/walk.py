"""Find files in a stable order: under a folder, or by a pattern."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})")
# What archivers and network drives leave beside photos: resource forks and thumbnails.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


class Found(NamedTuple):
    name: str  # relative to the walked folder
    skipped: bool = False  # hidden, or not an ordinary file
    error: OSError | None = None  # set for a folder that cannot be listed


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def walk(top: str) -> Iterator[Found]:
    """Every file under `top`, depth first, in the order of the names' code points.

    Links are followed, except to a folder that the walk reaches anyway, or has been through.
    """
    real_top = os.path.realpath(top)
    entered = [real_top]
    stack = [("", *_listing(top))]
    while stack:
        prefix, names, unusual = stack[-1]
        for name in names:
            entry = unusual.get(name)
            if is_hidden(name):
                yield Found(prefix + name, True)
            elif entry is None:
                yield Found(prefix + name)
            elif not os.path.isdir(entry.path):
                # A dangling link stays, to be reported. A pipe or device would hang its reader.
                yield Found(prefix + name, os.path.exists(entry.path) and not os.path.isfile(entry.path))
            elif _enters(entry, entered):
                try:
                    stack.append((f"{prefix}{name}/", *_listing(entry.path)))
                    break
                except OSError as error:
                    yield Found(prefix + name, error=error)
        else:
            stack.pop()


def _listing(folder: str) -> tuple[Iterator[str], dict[str, os.DirEntry[str]]]:
    """The sorted names, and the entries of those that are not plain files."""
    names, unusual = [], {}
    with os.scandir(folder) as entries:
        for entry in entries:
            names.append(entry.name)
            if not entry.is_file(follow_symlinks=False):
                unusual[entry.name] = entry
    names.sort()
    return iter(names), unusual


def _enters(folder: os.DirEntry[str], entered: list[str]) -> bool:
    if not folder.is_symlink():
        return len(entered) == 1 or os.path.realpath(folder.path) not in entered
    target = os.path.realpath(folder.path)
    if is_inside(entered[0], target) or any(is_reached(target, other) for other in entered):
        return False
    entered.append(target)
    return True


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_reached(path: str, folder: str) -> bool:
    """Whether a walk of `folder` comes to `path` without following a link."""
    return is_inside(path, folder) and not any(map(is_hidden, path[len(folder) :].split("/")))


def has_wildcard(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def is_pattern(text: str) -> bool:
    return has_wildcard(text) or _BRACES.search(text) is not None


def expand_braces(pattern: str) -> Iterator[str]:
    """`shard-{000..009}.tar` and `*.{jpg,png}`, as a shell expands them."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    choices: Iterator[str] = iter(match[1].split(","))
    if bounds := _RANGE.fullmatch(match[1]):
        first, last = int(bounds[1]), int(bounds[2])
        width = max((len(bound) for bound in bounds.groups() if bound[0] == "0" and bound != "0"), default=0)
        step = 1 if first <= last else -1
        choices = (str(number).zfill(width) for number in range(first, last + step, step))
    for choice in choices:
        yield from expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])


def matches(pattern: str) -> list[str]:
    """The paths that a glob matches, sorted. `**` goes by `walk`, so link loops do no harm."""
    parts = pattern.split("/")
    if "**" not in parts:
        return sorted(glob.glob(pattern))
    at = parts.index("**")
    head = "/".join(parts[:at]) + "/" if at else ""
    found: list[str] = []
    for top in sorted(glob.glob(head)) if head else [""]:
        names = (file.name for file in walk(top or ".") if not file.skipped)
        found += (top + name for name in names if fits(name.split("/"), parts[at:]))
    return found


def fits(path: list[str], pattern: list[str]) -> bool:
    """Whether the parts of a path match the parts of a glob."""
    if not pattern or not path:
        return not pattern and not path
    if pattern[0] == "**":
        return len(pattern) == 1 or any(fits(path[skip:], pattern[1:]) for skip in range(len(path)))
    return fnmatch.fnmatchcase(path[0], pattern[0]) and fits(path[1:], pattern[1:])
