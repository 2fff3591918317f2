"""Where a model looks when it speaks of a thing. Few of its attention heads point at the thing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vlmbatch.engine.requests import Attend, Branch, Request
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.localize.found import Edges
from vlmbatch.tasks.localize.presence import Presence, filled
from vlmbatch.tasks.localize.scenes import scene

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia, Prompter


@dataclass(frozen=True, slots=True)
class _Cue:
    """A question and the start of its answer. The attention is that of the answer's last token."""

    question: str
    answer: str

    def branch(self, model: Prompter, shown: PreparedMedia, phrase: str) -> Branch:
        prompt = model.prompt([shown, filled(self.question, phrase)], answer=filled(self.answer, phrase))
        return Branch(prompt, Attend())


_CUES = (
    _Cue("What color is the {thing}?", "The {thing} is"),
    _Cue(Presence.QUESTION, "Yes, there is {a_thing}"),
)
# Some spots draw attention whatever is asked. What they get for no thing in particular is taken off.
_IDLE_CUE, _IDLE_PHRASE, _IDLE_WEIGHT = _Cue("Describe the {thing}.", "The {thing}"), "thing", 0.3
_SCENES, _HEADS = 3, 8
_FLATTENING = 0.4  # the power of attention: its peaks say little about how far a thing reaches


@dataclass(frozen=True, slots=True)
class Pointers:
    """For each cue, the heads of one model that point best."""

    heads: dict[_Cue, np.ndarray]

    @classmethod
    def find(cls, model: Prompter) -> Steps[Pointers]:
        """They are those that put most attention on the named shape in generated scenes."""
        hits: dict[_Cue, list[np.ndarray]] = {cue: [] for cue in (*_CUES, _IDLE_CUE)}
        for picture, places in map(scene, range(_SCENES)):
            shown = model.preprocess(picture, "low")
            asked = [(cue, name) for cue in hits for name in places]
            branches = [cue.branch(model, shown, name) for cue, name in asked]
            completion = yield Request(branches, shown.visuals)
            for (cue, name), branch, attention in zip(asked, branches, completion.results, strict=True):
                hits[cue].append(_shares(branch, attention) @ _covered(shown, places[name]).ravel())
        return cls({cue: np.argsort(-np.mean(own, axis=0))[:_HEADS] for cue, own in hits.items()})

    def branches(self, model: Prompter, shown: PreparedMedia, phrases: list[str]) -> list[Branch]:
        own = [cue.branch(model, shown, phrase) for phrase in phrases for cue in _CUES]
        return [_IDLE_CUE.branch(model, shown, _IDLE_PHRASE), *own]

    def seeds(
        self, shown: PreparedMedia, branches: list[Branch], results: Sequence[np.ndarray]
    ) -> np.ndarray:
        """From the results of `branches`, each phrase's map of the image's tokens: [phrase, row, column]."""
        cues = [_IDLE_CUE, *_CUES * (len(branches) // len(_CUES))]
        idle, *own = (
            (_shares(branch, attention)[self.heads[cue]] ** _FLATTENING).mean(axis=0)
            for branch, attention, cue in zip(branches, results, cues, strict=False)
        )
        seeds = np.reshape(own, (-1, len(_CUES), len(idle))).mean(axis=1) - _IDLE_WEIGHT * idle
        return seeds.reshape(-1, *shown.visuals[0].grid)


def _shares(branch: Branch, attention: np.ndarray) -> np.ndarray:
    """How each head shares out what it gives to the image: [head, token]."""
    given = attention.reshape(-1, attention.shape[-1])[:, branch.prompt.places[0]].astype(np.float32)
    return given / np.maximum(given.sum(axis=1, keepdims=True), 1e-30)


def _covered(shown: PreparedMedia, box: Edges) -> np.ndarray:
    """The share of each token's square that lies in a box."""

    def along(count: int, axis: int) -> np.ndarray:
        start, end = shown.content[axis::2]
        low, high = ((start + edge * (end - start)) * count for edge in box[axis::2])
        cells = np.arange(count)
        return (np.minimum(cells + 1, high) - np.maximum(cells, low)).clip(0)

    rows, columns = shown.visuals[0].grid
    return np.outer(along(rows, 1), along(columns, 0))
