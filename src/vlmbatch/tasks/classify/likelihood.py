"""Scores labels with a vision-language model, by how likely it is to answer with each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Prompt, Request
from vlmbatch.media.decoded import Picture
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter
from vlmbatch.tasks import scoring
from vlmbatch.tasks.base import RunRequest, Work, visuals_of
from vlmbatch.tasks.labels import Label
from vlmbatch.tasks.scoring import Choices
from vlmbatch.tasks.templates import images_named, message, stand_in_cells, with_line
from vlmbatch.tasks.yes_no import YES_AND_NO, YesNoScorer, branches_of, log_odds, probability, yes_no_scorer


class RowContent(NamedTuple):
    """What the model is given of a row."""

    media: Sequence[PreparedMedia] = ()
    text: str = ""
    cells: dict[str, Any] | None = None


class _Wording(NamedTuple):
    question: str  # braces in it mean nothing
    lead: str = ""  # the start of the model's answer
    template: str = ""  # the user's own question, which comes first

    def message(self, content: RowContent) -> Message:
        quoted = content.text and f'Text: "{content.text}"'
        return with_line(message(self.template, content.media, content.cells, quoted), self.question)

    def prompt(self, model: Prompter, system: str | None, content: RowContent) -> Prompt:
        return model.prompt(self.message(content), system, self.lead)


class _CalibratedQuestion(NamedTuple):
    wording: _Wording
    choices: Choices
    prior: np.ndarray


_OPEN = _Wording("What is this?", "A photo of a")
_TOPIC = _Wording("What is the text about?", "The text is about")
_TEXT_WEIGHT = 2  # at 1, a photo that has nothing to do with the labels outvotes a clear text too often
_NOTHING = "N/A"


class SingleLabelScorer:
    """Compares each label's likelihood with its likelihood for a row with no content."""

    def __init__(self, model: Prompter, labels: list[Label], template: str, system: str | None) -> None:
        self._model, self._labels, self._template, self._system = model, labels, template, system
        places = {label.name.lower(): place for place, label in enumerate(labels)}
        pairs = ([places[one] for one in pair] for pair in YES_AND_NO if places.keys() >= set(pair))
        self._yes_and_no = next(pairs, []) if template else []

    def prepare(self, reads_text: bool) -> Work[None]:
        if self._yes_and_no:
            self._yes_no = yield from yes_no_scorer(self._model, self._system)
        media = [_grey(self._model)] * max(1, images_named(self._template))
        if self._template:
            blank = RowContent(
                media, _NOTHING if reads_text else "", stand_in_cells(self._template, _NOTHING)
            )
            self._of_row = yield from self._calibrated(_Wording("", template=self._template), blank)
            return
        self._of_media = yield from self._calibrated(_OPEN, RowContent(media))
        if reads_text:
            self._of_text = yield from self._calibrated(_TOPIC, RowContent(text=_NOTHING))

    def probabilities(self, content: RowContent, run: RunRequest) -> Work[np.ndarray]:
        gains = np.zeros(len(self._labels))
        if self._template:
            if len(self._labels) > len(self._yes_and_no):
                gains += yield from self._gains(self._of_row, content, run)
            if self._yes_and_no:  # they share what they have between them anew, without the model's lean
                wording = _Wording("", template=self._template)
                (odds,) = yield from _ask(self._yes_no, [wording], content, run)
                both = np.logaddexp.reduce(gains[self._yes_and_no])
                gains[self._yes_and_no] = both - np.logaddexp(0, [-odds, odds])
        else:
            # Given both at once, small models pass over the text.
            if content.media:
                gains += yield from self._gains(self._of_media, RowContent(content.media), run)
            if content.text:
                gains += _TEXT_WEIGHT * (
                    yield from self._gains(self._of_text, RowContent(text=content.text), run)
                )
        return np.exp(gains - np.logaddexp.reduce(gains))

    def _calibrated(self, wording: _Wording, blank: RowContent) -> Work[_CalibratedQuestion]:
        prompt = wording.prompt(self._model, self._system, blank)
        texts = [_spellings(label, wording) for label in self._labels]
        choices = Choices(self._model, texts, [scoring.spacing_after(self._model, prompt)])
        (result,) = (yield Request([choices.branch(prompt)], visuals_of(blank.media))).results
        # A blank row has a true answer to "Is there a dog?", so its liking for "no" is no bias.
        return _CalibratedQuestion(
            wording, choices, choices.prior(result, of_length_only=bool(wording.template))
        )

    def _gains(self, question: _CalibratedQuestion, content: RowContent, run: RunRequest) -> Work[np.ndarray]:
        prompt = question.wording.prompt(self._model, self._system, content)
        completion = yield from run(Request([question.choices.branch(prompt)], visuals_of(content.media)))
        return question.choices.gains(completion.results[0], question.prior)


class MultiLabelScorer:
    """Asks a question of yes or no for each label, so that no label's score depends on the others."""

    def __init__(self, model: Prompter, labels: list[Label], template: str, system: str | None) -> None:
        self._model, self._labels, self._template, self._system = model, labels, template, system

    def prepare(self) -> Work[None]:
        self._yes_no = yield from yes_no_scorer(self._model, self._system)

    def probabilities(
        self, content: RowContent, run: RunRequest, only: int | None = None
    ) -> Work[np.ndarray]:
        """Asks about every label, or `only` about the one at that index."""
        labels = self._labels if only is None else [self._labels[only]]
        wordings = [_Wording(self._question(label, content), template=self._template) for label in labels]
        return np.array(list(map(probability, (yield from _ask(self._yes_no, wordings, content, run)))))

    def _question(self, label: Label, content: RowContent) -> str:
        thing = scoring.spoken(label.name) + (f" ({label.description})" if label.description else "")
        if self._template:
            return f"Is the answer {thing}?"
        if content.text:
            return f"Is this about {thing}?"
        return scoring.fill_phrase(scoring.PRESENCE_QUESTION, thing)


def _ask(
    scorer: YesNoScorer, wordings: list[_Wording], content: RowContent, run: RunRequest
) -> Work[list[float]]:
    checks = [scorer.question(wording.message(content)) for wording in wordings]
    completion = yield from run(Request(branches_of(checks), visuals_of(content.media)))
    return log_odds(checks, completion.results)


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
