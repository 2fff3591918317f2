"""How probable the model found each field of a JSON answer."""

import json
import math
import re
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa

from vlmbatch.engine.requests import Text
from vlmbatch.tasks.ask.value_types import ValueType

FieldName = str | None  # a top-level field, or None for the whole value
_DECODER = json.JSONDecoder()
_BEFORE_KEY, _BEFORE_VALUE = re.compile(r'\s*[{,]\s*(?=")'), re.compile(r"\s*:(\s*)")


def confidence_type(value_type: ValueType) -> pa.DataType:
    """Gives a probability for each top-level field, or a single one for a value that has no fields."""
    return (
        pa.struct([(name, pa.float64()) for name in value_type.fields])
        if value_type.is_record
        else pa.float64()
    )


def confidences(value_type: ValueType, answer: Text) -> dict[FieldName, float | None]:
    """Multiplies the probabilities of a value's tokens, each among those that the schema allowed."""
    if not value_type.is_record:
        return {None: math.exp(sum(answer.allowed_logprobs))}
    text, ends = "".join(answer.pieces), list(accumulate(map(len, answer.pieces)))
    tokens = list(zip([0, *ends], ends, answer.allowed_logprobs, strict=False))
    found: dict[FieldName, float | None] = dict.fromkeys(value_type.fields)
    for name, start, end in value_spans(text):
        found[name] = math.exp(
            sum(logprob for first, last, logprob in tokens if first < end and last > start)
        )
    return found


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
