"""Has a model that cannot score given answers choose one, and reads the others' chances from its reply."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from vlmbatch.engine.requests import Branch, Generate, Text
from vlmbatch.errors import RowError
from vlmbatch.models.prompter import Message, Prompter
from vlmbatch.results.checks import label_key
from vlmbatch.tasks.base import Work, result_of

_DRESSING = " \n\t\"'`*.,:{}"  # what may stand around a choice
_SPARE_TOKENS = 64  # a server's grammar lets the model write much white space
_TINY = 1e-30


class Chances(NamedTuple):
    """One of each for each choice."""

    logprobs: np.ndarray  # they add up to 1; where one is not known, it is the most that it can be
    is_known: np.ndarray


def choose(
    model: Prompter, message: Message, system: str | None, choices: Sequence[str], key: str
) -> Work[Chances]:
    """`message` ends in a question that names the choices, and `key` is a noun for one."""
    *parts, question = message
    schema, form = None, f"Reply with only the {key}."
    if model.follows_schemas:
        value = {"type": "string", "enum": list(choices)}
        schema = {
            "type": "object",
            "properties": {key: value},
            "required": [key],
            "additionalProperties": False,
        }
        form = f'Reply in JSON, with the key "{key}".'
    prompt = model.prompt([*parts, f"{question}\n{form}"], system)
    most = _SPARE_TOKENS + max(len(one.encode(errors="replace")) for one in choices)
    goal = Generate(most, logprobs=True, alternatives=True, schema=schema)
    text = yield from result_of(Branch(prompt, model.fitted(prompt, goal)))
    written = _written(text.text)
    for form_of in (str, label_key, _plain):
        found = [place for place, one in enumerate(choices) if form_of(one) == form_of(written)]
        if len(found) == 1 and text.finish_reason == "stop":
            return _chances(text, written, found[0], list(map(_plain, choices)))
    raise RowError("parse", f"The model answered {text.text[:200]!r}, which is not one of the {key}s.")


def _written(text: str) -> str:
    """Gives the choice as it stands in an answer, which may be JSON although none was asked for."""
    with suppress(ValueError, AttributeError, RecursionError):
        (value,) = json.loads(text.strip("`").removeprefix("json")).values()
        return str(value)
    return text


def _plain(text: str) -> str:
    return label_key(text).strip(_DRESSING)


def _chances(text: Text, written: str, chosen: int, choices: list[str]) -> Chances:
    """Follows the answer until no other choice is left. A token that was passed over counts for its choice.

    One that several choices begin with is shared out, and says nothing sure of any of them.
    """
    own, shared, whole = np.zeros(len(choices)), np.zeros(len(choices)), "".join(text.pieces)
    start = max(whole.rfind(one) for one in (written, json.dumps(written)[1:-1]))
    if start < 0 or not text.pieces:
        own[chosen] = 1
        return Chances(np.log(own + _TINY), np.zeros(len(choices), bool))
    start += len(whole[start:]) - len(whole[start:].lstrip(_DRESSING))
    path, least, first = 1.0, 1.0, 0
    ends = accumulate(map(len, text.pieces))
    for end, logprob, others in zip(ends, text.logprobs, text.alternatives, strict=True):
        before, first = whole[start:first], end
        if end <= start:
            continue
        if before and len(_begun(before, choices)) < 2:
            break
        for token, other in others.items():
            if found := _begun(before + token, choices):
                (own if len(found) == 1 else shared)[found] += path * math.exp(other) / len(found)
        if not before:  # nothing that is left out can be likelier than what is listed, or than the answer
            least = math.exp(min([logprob, *others.values()]))
        path *= math.exp(logprob)
    own[chosen] += max(path, _TINY)
    is_known = (own > 0) & (own >= shared)
    is_known[chosen], chances = True, own + shared
    if unlisted := np.count_nonzero(chances == 0):
        chances[chances == 0] = min(least, max(0, 1 - chances.sum()) / unlisted)
    chances[~is_known] = np.minimum(chances[~is_known], chances[chosen] * 0.999)
    return Chances(np.log(chances / chances.sum() + _TINY), is_known)


def _begun(text: str, choices: list[str]) -> list[int]:
    """Gives the places of the choices that an answer can still become."""
    if not (start := _plain(text)):
        return []
    has_ended = text.rstrip(" ")[-1] in '"}\n'
    return [at for at, one in enumerate(choices) if one == start or (one.startswith(start) and not has_ended)]
