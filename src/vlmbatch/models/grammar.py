"""Holds an answer to a JSON schema, token by token, with llguidance."""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from vlmbatch.engine.requests import Grammar
from vlmbatch.errors import RowError, UsageError, describe

# Small models that may choose their whitespace write it until the token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


class _Matcher:
    """The state of one answer."""

    def __init__(self, start: LLMatcher) -> None:
        self._matcher = start.deep_copy()

    def allowed(self, vocabulary: int) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        # A model's output layer is often padded past its tokenizer; `count` fills that with zeros.
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)

    def accept(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise RowError("parse", f"The answer could not be held to the schema: {_cause(self._matcher)}.")
        return self._matcher.is_stopped()


def llguidance_tokenizer(tokenizer: Any, stop_tokens: Iterable[int]) -> LLTokenizer:
    """Gives a tokenizer as llguidance needs it. It takes up to a second to make."""
    from tokenizers import Tokenizer

    try:
        plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        plain.no_padding()
        plain.no_truncation()
        known = sorted(token for token in stop_tokens if token < plain.get_vocab_size())
        return LLTokenizer(plain.to_str(), eos_token=known or None, slices=LLTokenizer.json_slices())
    except (AttributeError, ValueError) as error:
        raise UsageError(f"This model's tokenizer cannot follow a schema: {describe(error)}.") from error


@functools.lru_cache(maxsize=8)
def json_grammar(tokenizer: LLTokenizer, schema_text: str) -> Callable[[], Grammar]:
    start = LLMatcher(tokenizer, _grammar(schema_text), log_level=0, limits=_LIMITS)
    if start.is_error():
        raise UsageError(f"The schema cannot be used with this model: {_cause(start)}.")
    return functools.partial(_Matcher, start)


def schema_fault(schema_text: str) -> str | None:
    """Why no answer can be held to a schema, in llguidance's words. It needs no model."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema_text)
    except ValueError as error:
        return describe(error)
    is_faulty, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return " ".join(messages[0].split()) if is_faulty else None


def _grammar(schema_text: str) -> str:
    # Many models begin their turn with a space, and go astray without it.
    schema = json.dumps(json.loads(schema_text) | {"x-guidance": _SPACING})
    return LLMatcher.grammar_from_lark(f'start: " "? value\nvalue: %json {schema}')


def _cause(matcher: LLMatcher) -> str:
    return describe(ValueError(matcher.get_error()))
