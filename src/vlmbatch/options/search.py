"""The options of `search`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vlmbatch.options.declare import Option, Options


def _words(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("some words, or a list of such queries")
    return str(value)


@dataclass(frozen=True)
class SearchOptions(Options):
    queries: Annotated[
        tuple[str, ...], Option("What to find, in words.", "TEXT", ("-q", "--query"), parse=_words)
    ] = ()
    like: Annotated[
        tuple[str, ...], Option("Find what looks like this.", "IMAGE", may_be_path=True, only="cli")
    ] = ()
    by: Annotated[
        Literal["auto", "text", "pictures"],
        Option(
            "What the words are matched with. auto: the text of a result of ocr or caption, else pictures."
        ),
    ] = "auto"
    top_k: Annotated[int, Option("Most hits for each query.", "K", least=1)] = 10
    min_score: Annotated[
        float | None,
        Option(
            "Take the hits with at least this score, whether or not they fit. 0 takes any.",
            "P",
            least=0,
            most=1,
        ),
    ] = None
