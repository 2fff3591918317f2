"""One row of results: its text, labels and confidence, and the file that it is about."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from vlmbatch.inputs.inline import manifest_of
from vlmbatch.inputs.names import extension, is_url, kind_of, unescaped, url_path
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.rows import Record

_NO_TEXT = frozenset({float, int, bool, type(None)})


class ReviewRow(dict[str, Any]):
    """A row's columns, without the passwords and signatures of their URLs.

    `location` is where its `source` is now. `stored` is the row as the results have it, and `stored_id` its
    id there. Those are whole, and must not be shown or written. `page` is the page that the row is about.
    """

    __slots__ = ("had_secrets", "is_skipped", "location", "page", "stored", "stored_id")

    def __init__(self, columns: Record, location: str | None, page: int | None, stored_id: str) -> None:
        super().__init__(columns)
        self.location = location
        self.page = page
        self.stored_id = stored_id
        self.stored = columns
        self.had_secrets = False
        self.is_skipped = False  # in a step's view: the step was not asked about this row

    def with_columns(self, columns: Record) -> "ReviewRow":
        return ReviewRow(columns, self.location, self.page, self.stored_id)

    @property
    def name(self) -> str:
        """What a message calls it."""
        if self.page:
            return f"{self['id']}, page {self.page}"
        return str(self["id"]) if self.get("end") is None else f"{self['id']} at {self.get('start') or 0} s"

    @property
    def path(self) -> str | None:
        """The path of the row's own local file, whether or not it still exists."""
        location = self.location
        if not location or is_url(location) or manifest_of(location):
            return None
        return unescaped(location)

    @property
    def file_name(self) -> str:
        location = self.location or ""
        return (url_path(location) if is_url(location) else location).rpartition("/")[2]

    @property
    def has_image(self) -> bool:
        """Whether the row is about an image or a video, and not about sound or text alone."""
        return bool(self.location) and kind_of(extension(self.file_name), "image") != "audio"

    @property
    def is_video(self) -> bool:
        if self.get("frame_times") or self.get("end") is not None:
            return True
        return kind_of(extension(self.file_name), "image") == "video"

    @property
    def middle_time(self) -> float | None:
        """The time of a frame that the model saw, halfway through a video row."""
        if times := self.get("frame_times"):
            return times[len(times) // 2]
        return None if self.get("end") is None else ((self.get("start") or 0) + self["end"]) / 2


def public(value: Any) -> Any:
    """Returns a value with no password or signature in any URL that it holds."""
    if isinstance(value, str):
        return without_secrets(value)
    if isinstance(value, dict):
        return {  # most need no call
            name: item
            if type(item) in _NO_TEXT or (type(item) is str and "://" not in item)
            else public(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple) and value and not isinstance(value[0], float):
        return type(value)(map(public, value))
    return value


def group_by_input(rows: Iterable[ReviewRow]) -> Iterator[list[ReviewRow]]:
    """Groups the segments of each video and the pages of each document. Any other row stands alone."""
    group: list[ReviewRow] = []
    for row in rows:
        is_later_part = row.get("start") or (row.page or 1) > 1
        if group and not (is_later_part and row["id"] == group[0]["id"]):
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def texts_of(value: object) -> list[str]:
    """Returns the distinct labels, answers or phrases of a list, or the text of any other cell."""
    items = value if isinstance(value, list) else [value]
    parts = (
        item.get("answer", item.get("label", item)) if items is value and isinstance(item, dict) else item
        for item in items
    )
    texts = (as_text(part) for part in parts if part is not None)
    return list(dict.fromkeys(text for text in texts if text.strip()))


def as_text(value: object) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def early_stop(row: Record) -> str | None:
    """Returns `length` if some text of the row hit the token limit, or `repetition` if it looped."""
    if row.get("corrected"):
        return None
    reasons = (part.get("finish_reason") for part in (row, *(row.get("answers") or ())))
    return next((reason for reason in reasons if reason in ("length", "repetition")), None)
