"""Prompts with `{column}` and `{image2}` in them. What a cell holds stays text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs.columns import list_literal
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.rows import Row, find_column

_NAME = re.compile(r"\{([^{}\n]+)\}")
_IMAGE = re.compile(r"image([1-9]\d{0,3})")


def cell_text(value: Any) -> str:
    if value is None or value != value:  # a DataFrame's empty cell is NaN
        return ""
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )


def cell_items(value: Any) -> list[Any]:
    """A cell's list, also where CSV holds it as JSON or as pandas writes it. Any other cell is one item."""
    if isinstance(value, str) and (items := list_literal(value.strip())) is not None:
        return items
    return list(value) if isinstance(value, list | tuple) else [value]


def named_cells(template: str, row: Row) -> dict[str, Any]:
    """The cells that a template names, in any letter case and spacing."""
    return {name: row.cell(name) for name in _NAME.findall(template) if row.has_column(name)}


def stand_in_cells(template: str, value: str) -> dict[str, Any]:
    """One value for every cell that a template may name."""
    return {name: value for name in _NAME.findall(template) if not _IMAGE.fullmatch(name)}


def images_named(template: str) -> int:
    """How many images a row needs for a template."""
    return max(
        (int(found[1]) for found in map(_IMAGE.fullmatch, _NAME.findall(template)) if found), default=0
    )


def require_column(wanted: str | None, names: Iterable[str]) -> None:
    names = list(names)
    if wanted is not None and find_column(names, wanted) is None:
        known = f"its columns are {', '.join(names)}" if names else "it has no columns but its media"
        raise UsageError(f"The input has no column {wanted!r}; {known}.")


def message(
    text: str, media: Sequence[PreparedMedia], cells: dict[str, Any] | None = None, lead: str = ""
) -> list[str | PreparedMedia]:
    """The media, then the text. An image that the text names as `{image2}` stands in that place instead.

    `lead` is a line before the text, in which braces mean nothing.
    """
    images = [one for one in media if one.kind == "image"]
    parts: list[str | PreparedMedia] = []
    pending, end = f"{lead}\n" if lead and text else lead, 0
    for found in _NAME.finditer(text):
        pending, end = pending + text[end : found.start()], found.end()
        if cells and found[1] in cells:
            pending += cell_text(cells[found[1]])
        elif image := _IMAGE.fullmatch(found[1]):
            if int(image[1]) > len(images):
                raise RowError(
                    "manifest", f"The prompt names {found[0]}, but the row has {len(images)} images."
                )
            parts, pending = [*parts, pending, images[int(image[1]) - 1]], ""
        else:
            pending += found[0]
    return [*(one for one in media if one not in parts), *filter(None, parts), pending + text[end:]]
