"""One way of asking a model about labels, and how much its answer speaks for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vlmbatch.engine.requests import Branch, Prompt, Score
from vlmbatch.errors import RowError
from vlmbatch.tasks.templates import message

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia, Prompter

_LONGEST_ANSWER = 64  # tokens of a description that are scored
_LEAST_SHARE = 1e-4  # of `cat` that is left when the model is sure of `cat toy`


class Wording(NamedTuple):
    question: str  # braces in it mean nothing
    lead: str = ""  # the start of the model's answer
    template: str = ""  # the user's own question, which comes first


class Facts(NamedTuple):
    """What the model is shown of a row."""

    shown: Sequence[PreparedMedia] = ()
    text: str = ""
    cells: dict[str, Any] | None = None


def prompt_of(model: Prompter, system: str | None, wording: Wording, facts: Facts) -> Prompt:
    *parts, last = message(wording.template, facts.shown, facts.cells, facts.text and f'Text: "{facts.text}"')
    text = "\n".join(filter(None, [str(last), wording.question]))
    return model.prompt([*parts, text], system, wording.lead)


class Answers:
    """The texts that count for each of several choices, as tokens that follow a prompt."""

    def __init__(self, model: Prompter, prompt: Prompt, choices: Sequence[Sequence[str]]) -> None:
        # Some prompts end in "Assistant:" or a word, and others in a line break or a special token.
        end = model.vocabulary.decode(prompt.tokens[-1:].tolist())
        before, space = ("a", " ") if end[-1:].strip() else ("\n", "")
        spelled = [[_tokens(model, before, space + text) for text in texts] for texts in choices]
        # An answer that two choices share is scored once, so they tie exactly.
        places = {answer: place for place, answer in enumerate(sorted({a for one in spelled for a in one}))}
        owned = [sorted({places[answer] for answer in answers}) for answers in spelled]
        self._model, self._goal, self._longest = model, Score(tuple(places)), max(map(len, places))
        self._owned, self._counts = np.concatenate(owned), np.array(list(map(len, owned)))
        stems = [[places[one[:n]] for n in range(1, len(one) + 1) if one[:n] in places] for one in places]
        self._roots = np.array([found[0] for found in stems])
        self._longer = np.array([place for place, found in enumerate(stems) if len(found) > 1], int)
        self._shorter = np.array([found[-2] for found in stems if len(found) > 1], int)

    def branch(self, prompt: Prompt) -> Branch:
        self._model.room_after(prompt, self._longest)
        return Branch(prompt, self._goal)

    def chances(self, result: list[np.ndarray]) -> np.ndarray:
        """For each choice, the log-probability of any of its texts."""
        return self._by_choice(self._exact(_totals(result)))

    def prior(self, result: list[np.ndarray], of_length_only: bool) -> np.ndarray:
        """From the result for a row that says nothing: how much the model likes each text for no reason."""
        whole = _totals(result)
        # Corrected in full, `dog food` would beat `dog` on every other dog, as "food" is unlikely anyway.
        prior = (whole[self._roots] + self._exact(whole)) / 2
        return prior - np.array([tokens[0] for tokens in result]) if of_length_only else prior

    def gains(self, result: list[np.ndarray], prior: np.ndarray) -> np.ndarray:
        """For each choice, the log of how much likelier the row makes its texts, on average."""
        return self._by_choice(self._exact(_totals(result)) - prior) - np.log(self._counts)

    def _by_choice(self, logs: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduceat(logs[self._owned], np.cumsum(self._counts) - self._counts)

    def _exact(self, whole: np.ndarray) -> np.ndarray:
        """The chance of `cat` includes that of going on to `cat toy`, which is taken out."""
        shares = np.ones(len(whole))
        np.subtract.at(shares, self._shorter, np.exp(whole[self._longer] - whole[self._shorter]))
        return whole + np.log(np.maximum(shares, _LEAST_SHARE))


def _tokens(model: Prompter, before: str, text: str) -> tuple[int, ...]:
    if tokens := model.vocabulary.continuation(before, text)[:_LONGEST_ANSWER]:
        return tokens
    raise RowError("unsupported", f"The model has no tokens for the label {text.strip()!r}.")


def _totals(result: list[np.ndarray]) -> np.ndarray:
    return np.array([tokens.sum(dtype=np.float64) for tokens in result])
