"""Holds an answer to a JSON schema, token by token, with llguidance."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from vlmbatch.engine.requests import Grammar
from vlmbatch.errors import RowError, UsageError, describe

# Small models that may choose their whitespace write it until the token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONG_NUMBER, _TOO_MANY_DIGITS = 12, re.compile(rb"\d{19}")  # 18 digits fit in 64 bits
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_LIMITS = LLParserLimits(verbose_errors=False)


class _Matcher:
    """The state of one answer."""

    def __init__(self, start: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher, self._tokenizer, self._text = start.deep_copy(), tokenizer, b""

    def allowed(self, vocabulary: int, after: Sequence[int] = ()) -> np.ndarray:
        with self._ahead(list(after)):
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        text = self._text + self._tokenizer.decode_bytes(list(after))
        # A model's output layer is often padded past its tokenizer; `count` fills that with zeros.
        allowed = np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)
        return self._without_endless_number(allowed, text) if text[-_LONG_NUMBER:].isdigit() else allowed

    def forced(self) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()
        with self._ahead(tokens):
            return tokens[:-1] if self._matcher.is_stopped() else tokens

    def accept(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise RowError("parse", f"The answer could not be held to the schema: {_cause(self._matcher)}.")
        self._text += self._tokenizer.decode_bytes([token])
        return self._matcher.is_stopped()

    @contextmanager
    def _ahead(self, tokens: list[int]) -> Iterator[None]:
        """A matcher that fails here stays failed, which `accept` reports."""
        if tokens:
            self._matcher.consume_tokens(tokens)
        yield
        if tokens:
            self._matcher.rollback(len(tokens))

    def _without_endless_number(self, allowed: np.ndarray, text: bytes) -> np.ndarray:
        """A small model that has written some zeros writes them until the token limit."""
        if len(text) < _LONG_NUMBER or b'"' in _STRING.sub(b"", text):
            return allowed
        ending = allowed.copy()
        for token in np.flatnonzero(allowed).tolist():
            ending[token] = not _TOO_MANY_DIGITS.search(text[-18:] + self._tokenizer.decode_bytes([token]))
        return ending if ending.any() else allowed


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


@functools.lru_cache(maxsize=256)
def json_grammar(tokenizer: LLTokenizer, schema_text: str) -> Callable[[], Grammar]:
    start = LLMatcher(tokenizer, _grammar(schema_text), log_level=0, limits=_LIMITS)
    if start.is_error():
        raise UsageError(f"The schema cannot be used with this model: {_cause(start)}.")
    return functools.partial(_Matcher, start, tokenizer)


def schema_fault(schema_text: str) -> str | None:
    """Why no answer can be held to a schema, in llguidance's words. It needs no model."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema_text)
    except ValueError as error:
        return describe(error)
    is_faulty, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return " ".join(messages[0].split()) if is_faulty else None


def is_valid(value: Any, schema_text: str) -> bool:
    """Tells whether a value is one that the schema's grammar could write."""
    matcher = _byte_matcher(schema_text).deep_copy()
    text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


@functools.lru_cache(maxsize=256)
def _byte_matcher(schema_text: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), _grammar(schema_text), log_level=0, limits=_LIMITS)


def _grammar(schema_text: str) -> str:
    # Many models begin their turn with a space, and go astray without it.
    schema = json.dumps(json.loads(schema_text) | {"x-guidance": _SPACING})
    return LLMatcher.grammar_from_lark(f'start: " "? value\nvalue: %json {schema}')


def _cause(matcher: LLMatcher) -> str:
    return describe(ValueError(matcher.get_error()))
