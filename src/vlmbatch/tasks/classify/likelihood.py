"""Scores labels with a vision-language model, by how likely it is to answer with each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Prompt
from vlmbatch.media.decoded import Picture
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter
from vlmbatch.options.tasks import ClassifyOptions
from vlmbatch.tasks import scoring
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.labels import Label
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.templates import column_names, images_named, message
from vlmbatch.tasks.yes_no import YES_AND_NO, yes_no_scorer


class RowContent(NamedTuple):
    """What the model is given of a row."""

    media: Sequence[PreparedMedia] = ()
    text: str = ""
    cells: dict[str, Any] | None = None

    def message(self, template: str, question: str) -> Message:
        return message(template, self.media, self.cells, self.text and f'Text: "{self.text}"', question)


class _Wording(NamedTuple):
    question: str = ""  # it follows the user's own, and braces in it mean nothing
    lead: str = ""  # the start of the model's answer


_OWN = _Wording()
_OPEN = _Wording("What is this?", "A photo of a")
_TOPIC = _Wording("What is the text about?", "The text is about")
_TEXT_WEIGHT = 2  # at 1, a photo that has nothing to do with the labels outvotes a clear text too often
_NOTHING = "N/A"


class LikelihoodScorer:
    """Compares each label's likelihood with its likelihood for a row with no content.

    Under --multi-label it asks yes or no for each label instead, so that no score depends on the others.
    """

    def __init__(
        self, options: ClassifyOptions, model: Prompter, labels: list[Label], has_other: bool
    ) -> None:
        self._options, self._model, self._labels, self._has_other = options, model, labels, has_other
        self._template = options.prompt or ""
        places = {label.name.lower(): place for place, label in enumerate(labels)}
        pairs = ([places[one] for one in pair] for pair in YES_AND_NO if places.keys() >= set(pair))
        self._yes_and_no = next(pairs, []) if self._template else []
        self._priors: dict[_Wording, tuple[scoring.Choices, np.ndarray]] = {}

    def prepare(self) -> Work[None]:
        if self._options.multi_label or self._has_other or self._yes_and_no:
            self._yes_no = yield from yes_no_scorer(self._model, self._options.system)
        if self._options.multi_label:
            return
        media = [_grey(self._model)] * max(1, images_named(self._template))
        text = "" if self._options.text_column is None else _NOTHING
        cells = dict.fromkeys(column_names(self._template), _NOTHING)
        for wording, blank in self._questions(RowContent(media, text, cells)).items():
            prompt = self._prompt(wording, blank)
            texts = [_spellings(label, wording) for label in self._labels]
            choices = scoring.Choices(self._model, texts, [scoring.spacing_after(self._model, prompt)])
            # A blank row has a true answer to "Is there a dog?", so its liking for "no" is no bias.
            prior = choices.prior((yield from choices.score(prompt)), of_length_only=wording == _OWN)
            self._priors[wording] = choices, prior

    def logits(self, content: RowContent) -> Work[np.ndarray]:
        """Gives log-probabilities, or under --multi-label log-odds."""
        if self._options.multi_label:
            return np.array((yield from together(self._fits(label, content) for label in self._labels)))
        gains = np.zeros(len(self._labels))
        if len(self._labels) > len(self._yes_and_no):
            for wording, part in self._questions(content).items():
                choices, prior = self._priors[wording]
                result = yield from choices.score(self._prompt(wording, part))
                gains += (_TEXT_WEIGHT if wording == _TOPIC else 1) * choices.gains(result, prior)
        if self._yes_and_no:  # they share what they have between them anew, without the model's lean
            odds = yield from self._yes_no.question(content.message(self._template, ""))
            both = np.logaddexp.reduce(gains[self._yes_and_no])
            gains[self._yes_and_no] = both - np.logaddexp(0, [-odds, odds])
        logs = gains - np.logaddexp.reduce(gains)
        if not self._has_other:
            return logs
        # Likelihoods only rank the labels, so the model is asked whether the best one is there.
        odds = yield from self._fits(self._labels[logs.argmax()], content)
        return np.append(logs - np.logaddexp(0, -odds), -np.logaddexp(0, odds))

    def _questions(self, content: RowContent) -> dict[_Wording, RowContent]:
        """Given the media and the text at once, small models pass over the text."""
        if self._template:
            return {_OWN: content}
        parts = {_OPEN: RowContent(content.media), _TOPIC: RowContent(text=content.text)}
        return {wording: part for wording, part in parts.items() if any(part)}

    def _fits(self, label: Label, content: RowContent) -> Work[float]:
        question = question_about(label, self._template, content)
        return self._yes_no.question(content.message(self._template, question))

    def _prompt(self, wording: _Wording, content: RowContent) -> Prompt:
        return self._model.prompt(
            content.message(self._template, wording.question), self._options.system, wording.lead
        )


def question_about(label: Label, template: str, content: RowContent) -> str:
    """Asks whether one label fits."""
    thing = scoring.spoken(label.name) + (f" ({label.description})" if label.description else "")
    if template:
        return f"Is the answer {thing}?"
    return (
        f"Is this about {thing}?" if content.text else scoring.fill_phrase(scoring.PRESENCE_QUESTION, thing)
    )


def _grey(model: Prompter) -> PreparedMedia:
    image = Image.new("RGB", (512, 512), (128, 128, 128))
    return model.preprocess(Picture.of(image, image.size), "low")


def _spellings(label: Label, wording: _Wording) -> list[str]:
    """Gives a label's name and description as the model would write them in that place."""
    texts = [text for text in (scoring.spoken(label.name), label.description) if text]
    if not wording.lead:
        return [text[0].upper() + text[1:] for text in texts]
    texts = list(map(scoring.without_article, texts)) if wording.lead.endswith(" a") else texts
    return [*texts, texts[0].lower()]
