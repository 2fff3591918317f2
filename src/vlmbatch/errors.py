"""The three ways to fail: one row, the whole run, or the way it was asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

ErrorKind = Literal[
    "manifest",
    "not_found",
    "not_allowed",
    "fetch",
    "decode",
    "too_large",
    "unsupported",
    "out_of_memory",
    "model",
    "parse",
]
TRANSIENT_ERRORS = frozenset({"not_found", "fetch", "out_of_memory"})  # which the next run tries again
_LONGEST_CAUSE = 600  # characters; a list of a model's missing weights can run to many pages
_AS_KEYWORDS = ContextVar("as_keywords", default=False)


class VlmbatchError(Exception):
    """The run cannot start or go on. The message is one sentence for people."""


class UsageError(VlmbatchError, ValueError):
    """An option or argument is wrong."""


class RowError(Exception):
    """One row failed. It becomes that row's `error` and `error_kind`, and the run goes on."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


def describe(error: BaseException) -> str:
    """Another library's exception as one line. Only a very long one is shortened, and shows it."""
    line = " ".join(filter(None, map(str.strip, str(error).splitlines()))).rstrip(".")
    if len(line) > _LONGEST_CAUSE:
        return f"{line[:_LONGEST_CAUSE].rsplit(' ', 1)[0]} [...]"
    return line or type(error).__name__


def option_name(name: str, value: str | None = None) -> str:
    """An option as its user writes it in a command (`--pool mean`) or in Python (`pool='mean'`)."""
    if _AS_KEYWORDS.get():
        return name if value is None else f"{name}={value!r}"
    flag = "--" + name.replace("_", "-")
    return flag if value is None else f"{flag} {value if value.isidentifier() else repr(value)}"


@contextmanager
def keyword_names() -> Iterator[None]:
    """Within it, messages name options as Python keywords."""
    token = _AS_KEYWORDS.set(True)
    try:
        yield
    finally:
        _AS_KEYWORDS.reset(token)
