"""The address in a `HYPERLINK` or `IMAGE` formula. A workbook stores only what such a cell shows."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from openpyxl.formula.tokenizer import Token, Tokenizer, TokenizerError
from openpyxl.formula.translate import Translator, TranslatorError
from openpyxl.utils import column_index_from_string

_CALL = re.compile(r"(HYPERLINK|IMAGE)\(", re.IGNORECASE)
_OPENING = re.compile(r"(?:_xlfn\.)?(HYPERLINK|IMAGE)\(", re.IGNORECASE)
_JOIN = re.compile(r"(?:_xlfn\.)?(CONCAT|CONCATENATE)?\(", re.IGNORECASE)
_REFERENCE = re.compile(r"\$?([A-Z]{1,3})\$?([0-9]{1,7})", re.IGNORECASE)

TextAt = Callable[[int, int], str | None]  # from a column and row to its text, where that is known


class LinkCall(NamedTuple):
    function: str
    address: str | None  # None if it takes more than joining texts and cells of the sheet


class LinkFormulas:
    """Reads the formulas of one sheet in order, as later cells may share the formula of an earlier one."""

    def __init__(self) -> None:
        self._shared: dict[str, Translator] = {}

    def call(self, formula: Any, cell: str, text_at: TextAt) -> LinkCall | None:
        """Takes a cell's `<f>` element. Returns None for a formula that makes no link or picture."""
        text, group = f"={formula.text or ''}", formula.get("si")
        is_shared = not formula.text and group in self._shared
        if not (is_shared or _CALL.search(text)):
            return None
        try:
            if is_shared:
                text = self._shared[group].translate_formula(cell)
            elif group is not None:
                self._shared[group] = Translator(text, cell)
            tokens = Tokenizer(text).items
        except (TokenizerError, TranslatorError, IndexError):
            return LinkCall("", None)
        calls = [(at, found[1]) for at, one in enumerate(tokens) if (found := _OPENING.fullmatch(one.value))]
        if not calls:
            return None
        at, function = calls[0]
        address = _first_argument(iter(tokens[at + 1 :]), text_at) if len(calls) == 1 else None
        return LinkCall(function.upper(), address)


def _first_argument(tokens: Iterator[Token], text_at: TextAt) -> str | None:
    joined, depth = "", 0
    for token in tokens:
        if token.type == Token.SEP or token.subtype == Token.CLOSE:
            if not depth:
                return joined
            depth -= token.subtype == Token.CLOSE
        elif token.subtype == Token.TEXT:
            joined += token.value[1:-1].replace('""', '"')
        elif token.subtype == Token.NUMBER and token.value.isdecimal():
            joined += token.value
        elif _JOIN.fullmatch(token.value):
            depth += 1
        elif found := _REFERENCE.fullmatch(token.value):
            if (text := text_at(column_index_from_string(found[1]) - 1, int(found[2]))) is None:
                return None
            joined += text
        elif token.type != Token.WSPACE and token.value != "&":
            return None
    return None
