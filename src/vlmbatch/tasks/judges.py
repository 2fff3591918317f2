"""From a row to its labels' probabilities: the best of them all, or each on its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Branch, Request
from vlmbatch.media.decoded import Picture
from vlmbatch.tasks.base import Steps, visuals_of
from vlmbatch.tasks.labels import Label
from vlmbatch.tasks.polls import Answers, Facts, Wording, prompt_of
from vlmbatch.tasks.templates import images_named, stand_in_cells

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter, Shown

Run = Callable[[Sequence["Shown"], list[Branch]], Steps[list[Any]]]

_OPEN = Wording("What is this?", "A photo of a")
_TOPIC = Wording("What is the text about?", "The text is about")
_MOST_LISTED = 6
_NOTHING = "N/A"
_ARTICLE = re.compile(r"\A(?:a|an|the)\s+(?=\S)", re.IGNORECASE)


class _Poll(NamedTuple):
    wording: Wording
    answers: Answers
    prior: np.ndarray


class BestOf:
    """Each label's likelihood is set against its likelihood for a row that says nothing."""

    def __init__(self, model: Prompter, labels: list[Label], template: str, system: str | None) -> None:
        self._model, self._labels, self._template, self._system = model, labels, template, system
        self._of_media: list[_Poll] = []
        self._of_text: list[_Poll] = []

    def prepare(self, reads_text: bool) -> Steps[None]:
        own = [Wording("", template=self._template)] if self._template else []
        listed = [Wording(_listing(self._labels))] if 1 < len(self._labels) <= _MOST_LISTED else []
        cells, text = stand_in_cells(self._template, _NOTHING), _NOTHING if reads_text else ""
        shown = [_grey(self._model)] * max(1, images_named(self._template))
        blank = Facts(shown, text if own else "", cells)
        self._of_media = yield from self._calibrated(own or [_OPEN], blank)
        if reads_text and not own:
            self._of_text = yield from self._calibrated([_TOPIC, *listed], Facts(text=text))

    def chances(self, facts: Facts, run: Run) -> Steps[np.ndarray]:
        gains = np.zeros(len(self._labels))
        if self._template:
            gains += yield from self._gains(self._of_media, facts, run)
        elif facts.shown:
            gains += yield from self._gains(self._of_media, Facts(facts.shown), run)
        if facts.text and self._of_text:
            gains += yield from self._gains(self._of_text, Facts(text=facts.text), run)
        return np.exp(gains - np.logaddexp.reduce(gains))

    def _calibrated(self, wordings: list[Wording], blank: Facts) -> Steps[list[_Poll]]:
        branches, answers = [], []
        for wording in wordings:
            prompt = prompt_of(self._model, self._system, wording, blank)
            answers.append(Answers(self._model, prompt, [_spellings(one, wording) for one in self._labels]))
            branches.append(answers[-1].branch(prompt))
        completion = yield Request(branches, visuals_of(blank.shown))
        found = zip(wordings, answers, completion.results, strict=True)
        return [_Poll(wording, own, own.prior(result)) for wording, own, result in found]

    def _gains(self, polls: list[_Poll], facts: Facts, run: Run) -> Steps[np.ndarray]:
        prompts = (prompt_of(self._model, self._system, poll.wording, facts) for poll in polls)
        branches = [poll.answers.branch(prompt) for poll, prompt in zip(polls, prompts, strict=True)]
        results = zip(polls, (yield from run(facts.shown, branches)), strict=True)
        return np.mean([poll.answers.gains(result, poll.prior) for poll, result in results], axis=0)


class EachAlone:
    """A question of yes or no for each label, so that no label's score depends on the others."""

    def __init__(self, model: Prompter, labels: list[Label], template: str, system: str | None) -> None:
        self._model, self._labels, self._template, self._system = model, labels, template, system
        prompt = model.prompt([_grey(model), "Is it?"], system)
        self._answers = Answers(model, prompt, [["Yes", "yes"], ["No", "no"]])

    def chances(self, facts: Facts, run: Run) -> Steps[np.ndarray]:
        wordings = (Wording(self._question(label, facts), template=self._template) for label in self._labels)
        prompts = (prompt_of(self._model, self._system, wording, facts) for wording in wordings)
        results = yield from run(facts.shown, [self._answers.branch(prompt) for prompt in prompts])
        yes, no = np.transpose([self._answers.chances(result) for result in results])
        return np.exp(yes - np.logaddexp(yes, no))

    def _question(self, label: Label, facts: Facts) -> str:
        """The label comes last, so that all before it is computed once."""
        thing = _spoken(label.name) + (f" ({label.description})" if label.description else "")
        if self._template:
            return f"Is the answer {thing}?"
        return f"Is this about {thing}?" if facts.text else f"Does the image show any {thing}?"


def _grey(model: Prompter) -> Shown:
    image = Image.new("RGB", (512, 512), (128, 128, 128))
    return model.show(Picture.of(image, image.size), "low")


def _spoken(name: str) -> str:
    return name.replace("_", " ").strip() or name


def _listing(labels: list[Label]) -> str:
    *others, last = (_spoken(label.name) for label in labels)
    return f"Which is it: {', '.join(others)} or {last}?"


def _spellings(label: Label, wording: Wording) -> list[str]:
    """A label's name and description, as the model would write them in that place."""
    texts = [text for text in (_spoken(label.name), label.description) if text]
    if not wording.lead:
        return [text[0].upper() + text[1:] for text in texts]
    texts = [_ARTICLE.sub("", text) for text in texts] if wording.lead.endswith(" a") else texts
    return [*texts, texts[0].lower()]
