"""The three ways to fail: one row, the whole run, or the way it was asked for."""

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
    """Another library's exception as one line."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".") if lines else type(error).__name__
