"""The page that `report` writes and `review` serves. Its script shows rows, given as JSON, as text."""

from collections.abc import Iterable, Iterator
from importlib import resources
from itertools import islice

from vlmbatch.results.values import json_line

_SHARED = ("elements", "data", "pictures", "cards", "charts", "details")
_OWN = {"report": ("report",), "review": ("saving", "fields", "boxes", "editing")}
_POLICIES = {
    "report": "img-src data: file: 'self'; media-src file:; connect-src 'none'",
    "review": "img-src data: 'self'; media-src 'self'; connect-src 'self'",
}
_BLOCK = 1000  # items in one JSON block; browsers limit the length of a string


def page(command: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Gives the page of `report` or `review`, around its blocks of data."""
    html = _asset("page.html").replace("COMMAND", command).replace("POLICY", _POLICIES[command])
    html = html.replace("<!-- editing -->", _asset("editing.html") if command == "review" else "")
    head, _, tail = html.partition("<!-- data -->")
    yield head.replace("/* style */", _asset("page.css")).encode()
    yield from blocks
    scripts = (_asset(f"{name}.js") for name in (*_SHARED, *_OWN[command], "page"))
    yield tail.replace("/* script */", "\n".join(scripts)).encode()


def data_blocks(kind: str, items: Iterable[object]) -> Iterator[bytes]:
    items = iter(items)
    while block := list(islice(items, _BLOCK)):
        # With no `<` in it, no caption can end the element or start a comment.
        data = json_line({"items": block}).replace(b"<", b"\\u003c")
        yield b'<script type="application/json" class="%s">%s</script>\n' % (kind.encode(), data)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")
