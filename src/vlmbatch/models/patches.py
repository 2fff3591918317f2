"""Replaces other libraries' functions for one thread, and only while it asks for that."""

import builtins
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# A module or class, a function's name in it, and the replacement, which is given the original first.
Patch = tuple[Any, str, Callable[..., Any]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replacements: dict[tuple[Any, str], Callable[..., Any]] = {}


_thread, _lock = _Thread(), threading.Lock()
_originals: dict[tuple[Any, str], tuple[Any, int]] = {}  # each with the number of its users


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Other threads go on reaching the originals, which are put back when the last user leaves."""
    mine, before = {(owner, name): replacement for owner, name, replacement in patches}, _thread.replacements
    with _lock:
        for place in mine:
            original, users = _originals.get(place) or (getattr(*place), 0)
            _originals[place] = original, users + 1
            if not users:
                setattr(*place, _switch(place, original))
    _thread.replacements = before | mine
    try:
        yield
    finally:
        _thread.replacements = before
        with _lock:
            for place in mine:
                original, users = _originals.pop(place)
                if users > 1:
                    _originals[place] = original, users - 1
                else:
                    setattr(*place, original)


def override(instance: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces one object's method. The replacement is given the original first."""
    base = type(instance)

    def method(*arguments: Any, **keywords: Any) -> Any:
        return replacement(getattr(base, name), *arguments, **keywords)

    instance.__class__ = type(base.__name__, (base,), {name: method})


def unpatched(function: Any) -> Any:
    """Gives the original of a function, which another thread may have patched just now."""
    return getattr(function, "_unpatched", function)


def _switch(place: tuple[Any, str], original: Any) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        if replacement := _thread.replacements.get(place):
            return replacement(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    vars(call)["_unpatched"] = original
    return call


@contextmanager
def quiet() -> Iterator[None]:
    """Sends what libraries print and log on this thread to our debug log, as stdout may carry results."""
    lines: list[str] = []

    def print_(original: Callable[..., None], *words: Any, file: Any = None, **settings: Any) -> None:
        if file in (None, sys.stdout, sys.stderr):
            lines.append(" ".join(map(str, words)))
        else:
            original(*words, file=file, **settings)

    patches: list[Patch] = [
        (builtins, "print", print_),
        (logging.Logger, "handle", lambda _, logger, record: lines.append(str(record.msg))),
        (logging, "basicConfig", lambda *_, **__: None),  # which `logging.error` calls
        (warnings, "showwarning", lambda _, message, *__, **___: lines.append(str(message))),
    ]
    try:
        with patched(patches):
            yield
    finally:
        for line in lines:
            logging.getLogger("vlmbatch").debug("While loading: %s", line)
