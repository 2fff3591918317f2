"""Turns what other libraries print and log while a model loads into our debug log."""

import builtins
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vlmbatch.models.patches import Patch, patched


@contextmanager
def hushed() -> Iterator[None]:
    """Acts on this thread only: stdout may be carrying results, and the caller's messages are theirs."""
    said: list[str] = []

    def print_(original: Callable[..., None], *words: Any, file: Any = None, **settings: Any) -> None:
        if file in (None, sys.stdout, sys.stderr):
            said.append(" ".join(map(str, words)))
        else:
            original(*words, file=file, **settings)

    patches: list[Patch] = [
        (builtins, "print", print_),
        (logging.Logger, "handle", lambda _, logger, record: said.append(str(record.msg))),
        (logging, "basicConfig", lambda *_, **__: None),  # which `logging.error` calls
        (warnings, "showwarning", lambda _, message, *__, **___: said.append(str(message))),
    ]
    try:
        with patched(patches):
            yield
    finally:
        for line in said:
            logging.getLogger("vlmbatch").debug("While loading: %s", line)
