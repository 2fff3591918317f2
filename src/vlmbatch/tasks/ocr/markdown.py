"""Turn what a document model wrote into Markdown: DocTags, or Markdown with HTML in it."""

import itertools
import re
from collections.abc import Iterator

_PLACE = re.compile(r"<loc_\d+>")
# Lists, forms and groups only wrap other elements, so their tags are passed over.
_ELEMENT = re.compile(
    r"<(title|section_header_level_\d|text|paragraph|caption|footnote|page_header|page_footer|list_item|formula"
    r"|code|otsl|chart|picture|smiles|checkbox_selected|checkbox_unselected|key_\d+|value_\d+)>(.*?)</\1>"
    r"|<(/?)((?:un)?ordered)_list>",
    re.DOTALL,
)
_CAPTION = re.compile(r"<caption>(.*?)</caption>", re.DOTALL)
_FOOTER = re.compile(r"<page_footer>.*?</page_footer>", re.DOTALL)
_CELL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|ched|rhed|srow)>")
_MARKER = re.compile(r"(?:(\d+)[.)]|[-*•·▪◦‣–])\s+")
_MATH = re.compile(r"((?<![\w\\])\$[^\s$\d][^$\n]*\$|\$[_^][^$\n]*\$)")
_MOST_SPAN = 100


def from_doctags(tags: str) -> str:
    text = ""
    tags = _FOOTER.sub("", tags) + "".join(_FOOTER.findall(tags))  # the model may write one first
    for block, is_item in _blocks(_PLACE.sub("", tags)):
        if block:
            text += ("\n" if is_item else "\n\n") + block
    return text.strip()


def _blocks(tags: str) -> Iterator[tuple[str, bool]]:
    """Yields each block, and whether it goes on with a list."""
    lists: list[Iterator[int] | None] = []  # those that are open, with the numbers of an ordered one
    follows_item = False
    for tag, body, closes, order in _ELEMENT.findall(tags):
        if order:
            lists = lists[:-1] if closes else [*lists, itertools.count(1) if order == "ordered" else None]
            follows_item = follows_item and len(lists) > (not closes)
            continue
        if tag == "list_item":
            yield "    " * (len(lists) - 1) + _item(body, lists[-1] if lists else None), follows_item
        else:
            if tag in ("otsl", "chart", "picture", "code"):
                yield from ((escaped(caption), False) for caption in _CAPTION.findall(body))
            yield _block(tag, _CAPTION.sub("", body)), False
        follows_item = tag == "list_item"


def _item(body: str, numbers: Iterator[int] | None) -> str:
    """An item keeps the number that the page gives it."""
    marker = _MARKER.match(body := body.strip())
    number = (marker and marker[1]) or (numbers and next(numbers))
    return f"{f'{number}.' if number else '-'} {escaped(body[marker.end() if marker else 0 :])}"


def _block(tag: str, body: str) -> str:
    if tag in ("otsl", "chart", "picture"):
        return _table(_otsl_rows(body))
    if tag == "formula":
        return f"$${body.strip()}$$" if body.strip() else ""
    if tag == "code":
        language = re.match(r"<_([^>]*)_>", body)
        code = body[language.end() if language else 0 :].strip("\n")
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        name = language[1].lower() if language and language[1] != "unknown" else ""
        return f"{fence}{name}\n{code}\n{fence}"
    if not (text := escaped(re.sub(r"<link_\d+>", "", body))):
        return ""
    if tag.startswith("checkbox"):
        return f"- [{'x' if tag == 'checkbox_selected' else ' '}] {text}"
    if tag == "title" or tag.startswith("section"):
        return f"{'#' * (1 if tag == 'title' else min(6, int(tag[-1]) + 1))} {text}"
    return re.sub(r"^(?=#+ |>|[-=_]{3,}$)", r"\\", text)


def escaped(text: str) -> str:
    """The page's own asterisks and angle brackets must not become emphasis or HTML."""
    parts = _MATH.split(" ".join(text.split()))
    parts[::2] = (re.sub(r"[*`]|<(?=[A-Za-z/!?])|(?<=\])\(", r"\\\g<0>", part) for part in parts[::2])
    return "".join(parts)


def _otsl_rows(body: str) -> list[list[str]]:
    """Markdown has no merged cells, so each that one covers has its text."""
    rows: list[list[str]] = []
    for line in body.removesuffix("</otsl>").split("<nl>"):
        _, *parts = _CELL.split(line)
        row: list[str] = []
        for tag, text in zip(parts[::2], parts[1::2], strict=True):
            above = rows[-1][len(row) :] if rows else []
            merged = {"lcel": row[-1:], "ucel": above, "xcel": above}.get(tag)
            row.append(merged[0] if merged else escaped(text))
        rows += [row] if row else []
    return rows


def _table(rows: list[list[str]]) -> str:
    if not any(map(any, rows)):
        return ""
    width = max(map(len, rows))
    cells = [[cell.replace("|", r"\|") for cell in row] + [""] * (width - len(row)) for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * width, *cells[1:]])


def from_markdown(text: str) -> str:
    """Takes off a fence around the whole and pictures that do not exist, and writes tables with bars."""
    if fenced := re.fullmatch(r"```(?:markdown|md)?\n(.*)\n```", text.strip(), re.DOTALL):
        text = fenced[1]
    text = re.sub(r"<img>.*?</img>|<img\b[^>]*>|!\[[^\]]*\]\([^)]*\)", "", text, flags=re.DOTALL)
    text = re.sub(r"(?si)<table\b.*?</table>", lambda found: f"\n\n{_from_html(found[0])}\n\n", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _from_html(table: str) -> str:
    import lxml.html

    tree = lxml.html.fromstring(re.sub(r"(?i)<br\s*/?>", " ", table))
    grid: dict[tuple[int, int], str] = {}
    lines = list(tree.iter("tr"))
    for top, line in enumerate(lines):
        for cell in line.iterchildren("td", "th"):
            left = next(column for column in itertools.count() if (top, column) not in grid)
            spans = (cell.get(name, "") for name in ("rowspan", "colspan"))
            high, wide = (min(_MOST_SPAN, int(span) or 1) if span.isdecimal() else 1 for span in spans)
            for place in itertools.product(range(top, top + high), range(left, left + wide)):
                grid[place] = escaped(cell.text_content())
    width = max((column + 1 for _, column in grid), default=0)
    rows = [[grid.get((top, column), "") for column in range(width)] for top in range(len(lines))]
    return "\n\n".join([*(escaped(one.text_content()) for one in tree.iter("caption")), _table(rows)])
