"""Prompts with `{column}` and `{image2}` in them. What a cell holds stays text."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs.columns import list_literal
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.rows import Row, find_column

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
_LIKE_A_NAME = re.compile(r"""\s*\w[^"]*""")  # and not like JSON, whose braces are text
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
    return {name: row.cell(name) for name in _names(template) if row.has_column(name)}


def images_named(template: str) -> int:
    """How many images a row needs for a template."""
    return max((int(found[1]) for found in map(_IMAGE.fullmatch, _names(template)) if found), default=0)


def check_names(template: str, text_column: str | None, columns: Collection[str]) -> None:
    """Refuses a template or a text column that names a column which the input lacks."""
    listed = f"its columns are {', '.join(columns)}" if columns else "it has no columns but its media"
    if text_column is not None and find_column(columns, text_column) is None:
        raise UsageError(f"The input has no column {text_column!r}; {listed}.")
    for name in column_names(template):
        if find_column(columns, name) is None:
            raise UsageError(
                f"The prompt names {{{name}}}, but the input has no such column; {listed}. "
                f"For the braces themselves, write {{{{{name}}}}}."
            )


def message(
    text: str,
    media: Sequence[PreparedMedia],
    cells: dict[str, Any] | None = None,
    lead: str = "",
    then: str = "",
) -> list[str | PreparedMedia]:
    """The media, then the text. An image that the text names as `{image2}` stands in that place instead.

    Without `cells` the text is a row's own, and its other braces are text. So are those of `lead` and `then`,
    which are lines before and after it.
    """
    images = [one for one in media if one.kind == "image"]
    parts: list[str | PreparedMedia] = []
    pending, end, open_braces = f"{lead}\n" if lead and text else lead, 0, 0
    for found in _BRACES.finditer(text):
        pending, end, name = pending + text[end : found.start()], found.end(), found[1] or ""
        if cells and name in cells:
            pending += cell_text(cells[name])
        elif image := _IMAGE.fullmatch(name):
            if int(image[1]) > len(images):
                raise RowError(
                    "manifest", f"The prompt names {found[0]}, but the row has {len(images)} images."
                )
            parts, pending = [*parts, pending, images[int(image[1]) - 1]], ""
        elif cells is not None and _LIKE_A_NAME.fullmatch(name):
            raise RowError("manifest", f"The prompt names {found[0]}, but the row has no such column.")
        elif cells is not None and (found[0] == "{{" or (found[0] == "}}" and open_braces)):
            pending, open_braces = pending + found[0][0], open_braces + (1 if found[0] == "{{" else -1)
        else:
            pending += found[0]
    last = "\n".join(filter(None, [pending + text[end:], then]))
    return [*(one for one in media if one not in parts), *filter(None, parts), last]


def _names(template: str) -> list[str]:
    return [name for name in _BRACES.findall(template) if name]


def column_names(template: str) -> list[str]:
    return [name for name in _names(template) if _LIKE_A_NAME.fullmatch(name) and not _IMAGE.fullmatch(name)]
