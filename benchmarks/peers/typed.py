"""Holds the answers of a peer with no grammars of its own to a JSON schema, with llguidance."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher

_vocabulary = functools.cache(llguidance.hf.from_tokenizer)


def with_schema(prompt: str, schema: Any) -> str:
    """The grammar names the keys, so listing them would only lengthen the prompt."""
    return f"{prompt} Answer in JSON." if schema else prompt


class Masks:
    def __init__(self, tokenizer: Any, schema: Any, rows: int) -> None:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), {"whitespace_flexible": False})
        start = LLMatcher(_vocabulary(tokenizer), grammar)
        self._matchers = [start.deep_copy() for _ in range(rows)]

    def allowed(self, rows: Iterable[int], tokens: int) -> np.ndarray:
        bits = np.stack([np.frombuffer(self._matchers[row].compute_bitmask(), np.uint8) for row in rows])
        return np.unpackbits(bits, axis=1, count=tokens, bitorder="little").view(bool)

    def accept(self, rows: Iterable[int], tokens: Iterable[int]) -> None:
        for row, token in zip(rows, tokens, strict=True):
            if not self._matchers[row].is_stopped():
                self._matchers[row].consume_token(int(token))
