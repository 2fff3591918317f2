"""One way of asking a model about labels, and how much its answer speaks for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlmbatch.engine.requests import Branch, Prompt, Score
from vlmbatch.errors import RowError
from vlmbatch.tasks.templates import message

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter, Shown

_LONGEST_ANSWER = 64  # tokens of a description that are scored
_LEAST_SHARE = 1e-4  # of `cat` that is left when the model is sure of `cat toy`


class Wording(NamedTuple):
    question: str  # braces in it mean nothing
    lead: str = ""  # the start of the model's answer
    template: str = ""  # the user's own question, which comes first


class Facts(NamedTuple):
    """What a poll is shown of a row."""

    shown: Sequence[Shown] = ()
    text: str | None = None
    cells: dict[str, object] | None = None


class Poll:
    def __init__(
        self, model: Prompter, system: str | None, wording: Wording, choices: Sequence[Sequence[str]], blank: Facts
    ) -> None:
        """Each choice is the answers that count for it. `blank` is a row that says nothing."""
        self._model, self._system, self._wording = model, system, wording
        prompt = self._prompt(blank)
        # Some templates end in "Assistant:", and others in a line break or a special token.
        end = model.vocabulary.decode(prompt.tokens[-1:].tolist())
        before, space = ("a", " ") if wording.lead or end[-1:].strip() else ("\n", "")
        spelled = [[self._tokens(before, space + text) for text in texts] for texts in choices]
        # An answer that two choices share is scored once, so they tie exactly.
        places = {answer: place for place, answer in enumerate(sorted({a for one in spelled for a in one}))}
        owned = [sorted({places[answer] for answer in answers}) for answers in spelled]
        self._goal = Score(tuple(places))
        self._owned, self._counts = np.concatenate(owned), np.array(list(map(len, owned)))
        stems = [[places[one[:n]] for n in range(1, len(one) + 1) if one[:n] in places] for one in places]
        self._roots = np.array([found[0] for found in stems])
        self._longer = np.array([place for place, found in enumerate(stems) if len(found) > 1], int)
        self._shorter = np.array([found[-2] for found in stems if len(found) > 1], int)
        self._prior = np.zeros(len(places))
        self.blank_branch = Branch(prompt, self._goal)

    def branch(self, facts: Facts) -> Branch:
        prompt = self._prompt(facts)
        self._model.room_after(prompt, max(map(len, self._goal.answers)))
        return Branch(prompt, self._goal)

    def calibrate(self, result: list[np.ndarray]) -> None:
        """Takes the result of `blank_branch`: how much the model likes each answer for no reason."""
        whole = _totals(result)
        # Corrected in full, `dog food` would beat `dog` on every other dog, as "food" is unlikely anyway.
        self._prior = (whole[self._roots] + self._exact(whole)) / 2

    def evidence(self, result: list[np.ndarray]) -> np.ndarray:
        """For each choice, the log of how much likelier the row makes it than the blank one does."""
        gains = (self._exact(_totals(result)) - self._prior)[self._owned]
        return np.logaddexp.reduceat(gains, np.cumsum(self._counts) - self._counts) - np.log(self._counts)

    def _exact(self, whole: np.ndarray) -> np.ndarray:
        """The chance of `cat` includes that of going on to `cat toy`, which is taken out."""
        shares = np.ones(len(whole))
        np.subtract.at(shares, self._shorter, np.exp(whole[self._longer] - whole[self._shorter]))
        return whole + np.log(np.maximum(shares, _LEAST_SHARE))

    def _prompt(self, facts: Facts) -> Prompt:
        question, lead, template = self._wording
        parts = message(template, facts.shown, facts.cells, "" if facts.text is None else f'Text: "{facts.text}"')
        space = " " if template and question[:1].strip() else "\n" if parts[-1] and not template else ""
        return self._model.prompt([*parts[:-1], f"{parts[-1]}{space}{question}"], self._system, lead)

    def _tokens(self, before: str, text: str) -> tuple[int, ...]:
        if tokens := self._model.vocabulary.continuation(before, text)[:_LONGEST_ANSWER]:
            return tokens
        raise RowError("unsupported", f"The model has no tokens for the label {text.strip()!r}.")


def _totals(result: list[np.ndarray]) -> np.ndarray:
    return np.array([tokens.sum(dtype=np.float64) for tokens in result])
