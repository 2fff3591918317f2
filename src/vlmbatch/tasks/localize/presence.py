"""Asking a model whether a thing is in a picture."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from vlmbatch.engine.requests import Branch, Score

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia, Prompter

_ARTICLE = re.compile(r"\A(?:a|an|the)\s+(?=\S)", re.IGNORECASE)


def filled(template: str, phrase: str) -> str:
    """`{thing}` is the phrase without an article, and `{a_thing}` with one."""
    thing = _ARTICLE.sub("", phrase)
    return template.format(thing=thing, a_thing=f"{'an' if thing[0] in 'aeiouAEIOU' else 'a'} {thing}")


class Presence:
    # "Answer yes or no" makes small models say no to a quarter of what is there.
    QUESTION = "Is there {a_thing} in the image?"

    def __init__(self, model: Prompter) -> None:
        self._model = model
        self._yes, self._no = (self._spellings(word) for word in ("yes", "no"))

    def branches(self, shown: PreparedMedia, phrases: list[str]) -> list[Branch]:
        prompts = (self._model.prompt([shown, filled(self.QUESTION, phrase)]) for phrase in phrases)
        return [Branch(prompt, Score((*self._yes, *self._no))) for prompt in prompts]

    def chances(self, phrases: list[str], results: list[list[np.ndarray]]) -> dict[str, float]:
        """From the results of `branches`, the probability of yes against no."""
        logistic = 0.5 + 0.5 * np.tanh([self.odds(scores) / 2 for scores in results])
        return dict(zip(phrases, logistic.tolist(), strict=True))

    def odds(self, scores: list[np.ndarray]) -> float:
        """The logarithm of how much likelier yes is than no."""
        totals, count = [float(score.sum()) for score in scores], len(self._yes)
        return float(np.logaddexp.reduce(totals[:count]) - np.logaddexp.reduce(totals[count:]))

    def _spellings(self, word: str) -> list[tuple[int, ...]]:
        """Models differ in case, and in whether their template leaves room for a space."""
        forms = [
            (before, form)
            for form in (word, word.title())
            for before, form in [("\n", form), (":", f" {form}")]
        ]
        return list(dict.fromkeys(self._model.vocabulary.continuation(*form) for form in forms))
