"""How probable the model found what it wrote: an answer in words, or each field of a JSON answer."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

import pyarrow as pa

from vlmbatch.engine.requests import Text
from vlmbatch.tasks.ask.value_types import ValueType

FieldName = str | None  # a top-level field, or None for the whole value
_DECODER = json.JSONDecoder()
_BEFORE_KEY, _BEFORE_VALUE = re.compile(r'\s*[{,]\s*(?=")'), re.compile(r"\s*:(\s*)")
_WORD = re.compile(r"[\u3040-\u9fff]|\w(?:[^\s\u3040-\u9fff]*\w)?")  # Chinese and Japanese have no spaces
_FILLER = re.compile(r"an?|the|is|are|it|they|there|this|of|in|on|image|photo|picture")


def confidence_type(value_type: ValueType) -> pa.DataType:
    """Gives a probability for each top-level field, or a single one for a value that has no fields."""
    return (
        pa.struct([(name, pa.float64()) for name in value_type.fields])
        if value_type.is_record
        else pa.float64()
    )


def of_words(answer: Text, question: str) -> float:
    """Gives the geometric mean of the probabilities of the words that say something new.

    In "The dog is brown.", only "brown" is a decision, and a product would fall with every further word.
    """
    words = list(_WORD.finditer("".join(answer.pieces)))
    if not words or answer.finish_reason == "repetition":  # a loop is very probable
        return 0.0
    asked = set(_WORD.findall(question.lower()))
    new = [one for one in words if not (one[0].lower() in asked or _FILLER.fullmatch(one[0].lower()))]
    spans = [one.span() for one in new or words]
    return math.exp(_logprob(answer.pieces, answer.logprobs, spans) / max(len(new), 1))


def logprob_up_to(answer: Text, end: int) -> float:
    return _logprob(answer.pieces, answer.logprobs, [(0, end)])


def confidences(value_type: ValueType, answer: Text) -> dict[FieldName, float | None]:
    """Multiplies the probabilities of a value's tokens, each among those that the schema allowed.

    That of a text is the geometric mean of its words'.
    """
    text = "".join(answer.pieces)
    found: dict[FieldName, float | None] = dict.fromkeys(
        value_type.fields if value_type.is_record else [None]
    )
    spans = value_spans(text) if value_type.is_record else [(None, 0, len(text))]
    for name, start, end in spans if answer.allowed_logprobs else ():
        words = len(_WORD.findall(text, start, end)) if text[start:end].lstrip().startswith('"') else 1
        found[name] = math.exp(
            _logprob(answer.pieces, answer.allowed_logprobs, [(start, end)]) / max(words, 1)
        )
    return {name: found[name] for name in value_type.fields} if value_type.is_record else found


def value_spans(text: str) -> Iterator[tuple[str, int, int]]:
    """Gives each key of a valid JSON object, with the start and end of the text that decides its value."""
    end = 0
    while key := _BEFORE_KEY.match(text, end):
        name, end = _DECODER.raw_decode(text, key.end())
        colon = _BEFORE_VALUE.match(text, end)
        assert colon
        _, end = _DECODER.raw_decode(text, colon.end())
        # Only the character after a number says that it has no more digits.
        yield name, colon.start(1), end + text[end - 1].isdigit()


def _logprob(pieces: list[str], logprobs: list[float], spans: Iterable[tuple[int, int]]) -> float:
    """Adds up the tokens that overlap any span of the text. One with half a character has no text."""
    places = {place for start, end in spans for place in range(start, end)}
    ends = list(accumulate(map(len, pieces)))
    tokens = zip([0, *ends], ends, logprobs, strict=False)
    return sum(one for first, last, one in tokens if not places.isdisjoint(range(min(first, last - 1), last)))
