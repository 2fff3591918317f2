"""Scores given answers to a prompt, from the probabilities of their tokens."""

import re
from collections.abc import Sequence

import numpy as np

from vlmbatch.engine.requests import Branch, Prompt, Score
from vlmbatch.errors import RowError
from vlmbatch.models.prompter import Prompter
from vlmbatch.tasks.base import Work, result_of

TokenLogprobs = list[np.ndarray]  # the result of a branch that scores: an array for each answer
Spacing = tuple[str, str]  # a text that tokenizes as the end of the prompt does, and what to put after it

PRESENCE_QUESTION = "Is there {a_thing} in the image?"
_ARTICLE = re.compile(r"\A(?:a|an|the)\s+(?=\S)", re.IGNORECASE)
_MIN_SHARE = 1e-4  # of `cat` that is left when the model is sure of `cat toy`


class Choices:
    """Several choices, each with the texts that count for it."""

    def __init__(self, model: Prompter, choices: Sequence[Sequence[str]], spacings: list[Spacing]) -> None:
        spelled = [
            [_tokens(model, before, space + text) for text in texts for before, space in spacings]
            for texts in choices
        ]
        # An answer that two choices share is scored once, so they tie exactly.
        places = {answer: place for place, answer in enumerate(sorted({a for one in spelled for a in one}))}
        owned = [sorted({places[answer] for answer in answers}) for answers in spelled]
        self._model, self._goal, self._longest = model, Score(tuple(places)), max(map(len, places))
        self._owned, self._counts = np.concatenate(owned), np.array(list(map(len, owned)))
        stems = [[places[one[:n]] for n in range(1, len(one) + 1) if one[:n] in places] for one in places]
        self._roots = np.array([found[0] for found in stems])
        self._longer = np.array([place for place, found in enumerate(stems) if len(found) > 1], int)
        self._shorter = np.array([found[-2] for found in stems if len(found) > 1], int)

    def score(self, prompt: Prompt) -> Work[TokenLogprobs]:
        self._model.room_after(prompt, self._longest)
        return result_of(Branch(prompt, self._goal))

    def logprobs(self, result: TokenLogprobs) -> np.ndarray:
        """Gives each choice's log-probability, which is that of any of its texts."""
        return self._by_choice(self._exact(_totals(result)))

    def prior(self, result: TokenLogprobs, of_length_only: bool) -> np.ndarray:
        """Measures the model's bias for each text, from the result for a row with no content."""
        whole = _totals(result)
        # Corrected in full, `dog food` would beat `dog` on every other dog, as "food" is unlikely anyway.
        prior = (whole[self._roots] + self._exact(whole)) / 2
        return prior - np.array([tokens[0] for tokens in result]) if of_length_only else prior

    def gains(self, result: TokenLogprobs, prior: np.ndarray) -> np.ndarray:
        """Gives for each choice the log of how much likelier the row makes its texts, on average."""
        return self._by_choice(self._exact(_totals(result)) - prior) - np.log(self._counts)

    def _by_choice(self, logs: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduceat(logs[self._owned], np.cumsum(self._counts) - self._counts)

    def _exact(self, whole: np.ndarray) -> np.ndarray:
        """The chance of `cat` includes that of going on to `cat toy`, which is taken out."""
        shares = np.ones(len(whole))
        np.subtract.at(shares, self._shorter, np.exp(whole[self._longer] - whole[self._shorter]))
        return whole + np.log(np.maximum(shares, _MIN_SHARE))


class YesOrNo(Choices):
    """The answers to a question of yes or no."""

    def __init__(self, model: Prompter, spacings: list[Spacing]) -> None:
        super().__init__(model, [["Yes", "yes"], ["No", "no"]], spacings)

    def log_odds(self, prompt: Prompt) -> Work[float]:
        yes, no = self.logprobs((yield from self.score(prompt)))
        return float(yes - no)


def spacing_after(model: Prompter, prompt: Prompt) -> Spacing:
    return ("a", " ") if model.ends_in_a_word(prompt) else ("\n", "")


def spoken(name: str) -> str:
    return name.replace("_", " ").strip() or name


def without_article(phrase: str) -> str:
    return _ARTICLE.sub("", phrase)


def fill_phrase(template: str, phrase: str) -> str:
    """`{thing}` becomes the phrase without an article, and `{a_thing}` the phrase with one."""
    thing = without_article(phrase)
    return template.format(thing=thing, a_thing=f"{'an' if thing[0] in 'aeiouAEIOU' else 'a'} {thing}")


def _tokens(model: Prompter, before: str, text: str) -> tuple[int, ...]:
    if tokens := model.answer_after(before, text):
        return tokens
    raise RowError("unsupported", f"The model has no tokens for the label {text.strip()!r}.")


def _totals(result: TokenLogprobs) -> np.ndarray:
    return np.array([tokens.sum(dtype=np.float64) for tokens in result])
