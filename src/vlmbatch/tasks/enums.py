"""Scores the choices of an `enum` as whole texts.

Written token by token, a choice is settled by its first token, even where the model only liked that
token's capital letter or meant it to begin another word.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vlmbatch.models.prompter import Prompter
from vlmbatch.tasks.confidence import FieldName, value_spans
from vlmbatch.tasks.scoring import Choices, TokenLogprobs, spoken
from vlmbatch.tasks.value_types import ValueType


@dataclass(frozen=True)
class WrittenChoice:
    field: FieldName
    choice: str
    lead: str  # the answer up to and including the choice's opening quote


class EnumScorer:
    def __init__(self, model: Prompter, choices: tuple[str, ...]) -> None:
        self.choices = choices
        self._scored = Choices(model, [_spellings(one, choices) for one in choices], [('"', "")])
        self.branch = self._scored.branch

    def probabilities(self, result: TokenLogprobs) -> dict[str, float]:
        logprobs = self._scored.logprobs(result)
        return dict(zip(self.choices, np.exp(logprobs - np.logaddexp.reduce(logprobs)).tolist(), strict=True))


def enums_of(value_type: ValueType) -> dict[FieldName, tuple[str, ...]]:
    """Gives the choices of each enum of texts that is the whole value or one of its top-level fields."""
    types = value_type.fields.items() if value_type.is_record else [(None, value_type)]
    return {name: one.choices for name, one in types if len(one.choices) > 1 and all(one.choices)}


def written_choices(text: str, scorers: dict[FieldName, EnumScorer]) -> Iterator[WrittenChoice]:
    """Finds the choices in a valid answer. A field that is null or left out has none."""
    for name, start, end in [(None, 0, len(text))] if None in scorers else value_spans(text):
        if name in scorers and (choice := json.loads(text[start:end])) in scorers[name].choices:
            yield WrittenChoice(name, choice, text[: text.index('"', start) + 1])


def _spellings(choice: str, choices: tuple[str, ...]) -> list[str]:
    """The model is not shown the choices, so it may write one in another case."""
    words = spoken(choice)
    return [choice, *({words, words.lower(), words[0].upper() + words[1:]} - set(choices))]
