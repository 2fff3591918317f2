"""Decides whether a row's pictures are read before it is asked anything, and reads them."""

import functools
import re
import threading
from collections.abc import Iterable
from typing import Any

from cachetools import LRUCache

from vlmbatch import ocr
from vlmbatch.media.decoded import Clip, Picture
from vlmbatch.media.source import MediaSource
from vlmbatch.models.prompter import Prompter, visuals_of
from vlmbatch.rows import Record
from vlmbatch.tasks.ask.page import PageText
from vlmbatch.tasks.ask.questions import form_of
from vlmbatch.tasks.base import Sample
from vlmbatch.tasks.templates import cell_text

_MOST_BYTES = 8000  # of text in a prompt, which is a dense page
_OTHER_TOKENS = 1024  # of the context, for the question and its answer
# Only print can answer the first. The second may be answered by it.
_NEEDS_PRINT = re.compile(
    r"\b(?:says?|reads?|written|printed|text|transcri\w+|ocr|words?|spell\w*|headline|heading|e-?mail|url|website"
    r"|phone (?:number|no)|telephone|address|date|deadline|expiry|invoice|receipt|serial|isbn|iban|vat|tax"
    r"|(?<!in )(?:sub)?total(?! (?:number|count))|merchant|vendor|sender|recipient|registration"
    r"|(?:licen[cs]e|number) plate)\b",
    re.IGNORECASE,
)
_MAY_NEED_PRINT = re.compile(
    r"\b(?:names?|named|called|brand|title|author|label|sign|code|id|price|cost|amount|how much|weight|year"
    r"|shop|store|company|destination|route|message|reference|version|number(?! of)|ingredients?)\b",
    re.IGNORECASE,
)
# A job's steps, and a manifest's rows, ask about the same picture one after the other.
_recent: LRUCache[object, Any] = LRUCache(64)
_lock = threading.Lock()


def needs_print(topic: str) -> bool:
    return bool(_NEEDS_PRINT.search(topic))


def may_need_print(topic: str) -> bool:
    """A question of yes or no, such as whether there is a stop sign, seldom does."""
    return needs_print(topic) or bool(_MAY_NEED_PRINT.search(topic) and form_of(topic).kind != "closed")


def read_page(
    sample: Sample, model: Prompter, topics: Iterable[str], cells: dict[str, Any] | None, always: bool
) -> PageText | None:
    """Reads a picture that holds lines of print, and any picture if a question is about print."""
    is_wanted, is_for_all = always or any(map(may_need_print, topics)), always
    readings: list[list[Record]] = []
    for source in (one for one in sample.sources if one.media.kind != "audio"):
        seen = source.decode(model.min_size)  # as it has been for the model
        frames = seen.frames if isinstance(seen, Clip) else [seen]
        middle = frames[len(frames) // 2]
        assert isinstance(middle, Picture)
        key = source.media.location, source.page, *(one.digest for one in frames)
        has_print = (
            always or _is_pdf(source) or _known(middle.digest, functools.partial(ocr.holds_print, middle))
        )
        is_for_all |= has_print
        readings.append(
            _known(key, functools.partial(ocr.read, source)).lines if has_print or is_wanted else []
        )
    if not (any(readings) or (readings and is_wanted)):
        return None
    room = model.context - _OTHER_TOKENS - sum(one.tokens for one in visuals_of(sample.media))
    given = "\n".join(map(cell_text, (cells or {}).values()))
    return PageText(readings, given, min(room, _MOST_BYTES), is_for_all)  # a token is at least a byte


def forget() -> None:
    with _lock:
        _recent.clear()


def _is_pdf(source: MediaSource) -> bool:
    """Its own text costs less than a glance."""
    return not source.is_crop and (source.media.location or "").lower().endswith(".pdf")


def _known(key: object, make: Any) -> Any:
    with _lock:
        value = _recent.get(key)
    if value is None:
        value = make()
        with _lock:
            _recent[key] = value
    return value
