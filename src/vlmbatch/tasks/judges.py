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
    from vlmbatch.models.prompter import PreparedMedia, Prompter

Run = Callable[[Sequence["PreparedMedia"], list[Branch]], Steps[list[Any]]]

_OPEN = Wording("What is this?", "A photo of a")
_TOPIC = Wording("What is the text about?", "The text is about")
_TEXT_WEIGHT = 2  # at 1, a photo that has nothing to do with the labels outvotes a clear text too often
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

    def prepare(self, reads_text: bool) -> Steps[None]:
        shown = [_grey(self._model)] * max(1, images_named(self._template))
        if self._template:
            blank = Facts(shown, _NOTHING if reads_text else "", stand_in_cells(self._template, _NOTHING))
            self._of_row = yield from self._calibrated(Wording("", template=self._template), blank)
            return
        self._of_media = yield from self._calibrated(_OPEN, Facts(shown))
        if reads_text:
            self._of_text = yield from self._calibrated(_TOPIC, Facts(text=_NOTHING))

    def chances(self, facts: Facts, run: Run) -> Steps[np.ndarray]:
        gains = np.zeros(len(self._labels))
        if self._template:
            gains += yield from self._gains(self._of_row, facts, run)
        else:
            # PreparedMedia both at once, small models pass over the text.
            if facts.shown:
                gains += yield from self._gains(self._of_media, Facts(facts.shown), run)
            if facts.text:
                gains += _TEXT_WEIGHT * (yield from self._gains(self._of_text, Facts(text=facts.text), run))
        return np.exp(gains - np.logaddexp.reduce(gains))

    def _calibrated(self, wording: Wording, blank: Facts) -> Steps[_Poll]:
        prompt = prompt_of(self._model, self._system, wording, blank)
        answers = Answers(self._model, prompt, [_spellings(label, wording) for label in self._labels])
        (result,) = (yield Request([answers.branch(prompt)], visuals_of(blank.shown))).results
        # A blank row has a true answer to "Is there a dog?", so its liking for "no" is no bias.
        return _Poll(wording, answers, answers.prior(result, of_length_only=bool(wording.template)))

    def _gains(self, poll: _Poll, facts: Facts, run: Run) -> Steps[np.ndarray]:
        prompt = prompt_of(self._model, self._system, poll.wording, facts)
        (result,) = yield from run(facts.shown, [poll.answers.branch(prompt)])
        return poll.answers.gains(result, poll.prior)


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
        thing = _spoken(label.name) + (f" ({label.description})" if label.description else "")
        if self._template:
            return f"Is the answer {thing}?"
        if facts.text:
            return f"Is this about {thing}?"
        thing = _ARTICLE.sub("", thing)
        # Without the last sentence, small models say yes to much that is not there.
        return f"Is there {'an' if thing[0] in 'aeiouAEIOU' else 'a'} {thing} in the image? Answer yes or no."


def _grey(model: Prompter) -> PreparedMedia:
    image = Image.new("RGB", (512, 512), (128, 128, 128))
    return model.preprocess(Picture.of(image, image.size), "low")


def _spoken(name: str) -> str:
    return name.replace("_", " ").strip() or name


def _spellings(label: Label, wording: Wording) -> list[str]:
    """A label's name and description, as the model would write them in that place."""
    texts = [text for text in (_spoken(label.name), label.description) if text]
    if not wording.lead:
        return [text[0].upper() + text[1:] for text in texts]
    texts = [_ARTICLE.sub("", text) for text in texts] if wording.lead.endswith(" a") else texts
    return [*texts, texts[0].lower()]
