"""Stand-ins for other libraries' functions that act on one thread, and only while it asks for them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# A module or class, a function's name in it, and the stand-in, which is given the original first.
Patch = tuple[Any, str, Callable[..., Any]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stand_ins: dict[tuple[Any, str], Callable[..., Any]] = {}


_thread, _lock = _Thread(), threading.Lock()
_originals: dict[tuple[Any, str], tuple[Any, int]] = {}  # each with the number of its users


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Other threads go on reaching the originals, which are put back when the last user leaves."""
    mine, before = {(owner, name): stand_in for owner, name, stand_in in patches}, _thread.stand_ins
    with _lock:
        for place in mine:
            original, users = _originals.get(place) or (getattr(*place), 0)
            _originals[place] = original, users + 1
            if not users:
                setattr(*place, _switch(place, original))
    _thread.stand_ins = before | mine
    try:
        yield
    finally:
        _thread.stand_ins = before
        with _lock:
            for place in mine:
                original, users = _originals.pop(place)
                if users > 1:
                    _originals[place] = original, users - 1
                else:
                    setattr(*place, original)


def unpatched(function: Any) -> Any:
    """The original of a function, which another thread may have patched just now."""
    return getattr(function, "_unpatched", function)


def _switch(place: tuple[Any, str], original: Any) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        if stand_in := _thread.stand_ins.get(place):
            return stand_in(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    vars(call)["_unpatched"] = original
    return call
