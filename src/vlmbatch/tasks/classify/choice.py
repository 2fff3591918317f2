"""Scores labels with a model on a server, which is shown them and names one."""

import numpy as np

from vlmbatch.models.prompter import Prompter
from vlmbatch.options.tasks import ClassifyOptions
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.choosing import choose
from vlmbatch.tasks.classify.likelihood import RowContent, question_about
from vlmbatch.tasks.labels import Label
from vlmbatch.tasks.lockstep import together


class ChoiceScorer:
    """Under --multi-label it asks yes or no for each label, so that no score depends on the others."""

    def __init__(
        self, options: ClassifyOptions, model: Prompter, labels: list[Label], other: str | None
    ) -> None:
        self._options, self._model, self._template = options, model, options.prompt or ""
        self._labels = [*labels, *([] if other is None else [Label(other, "none of the others fits")])]
        lines = (": ".join(filter(None, label)) for label in self._labels)
        question = "Which of these labels " + ("answers that?" if self._template else "fits best?")
        self._question = "\n- ".join([question, *lines])

    def prepare(self) -> Work[None]:
        yield from ()

    def logits(self, content: RowContent) -> Work[tuple[np.ndarray, np.ndarray]]:
        """Gives log-probabilities, or under --multi-label log-odds; and which of them are known."""
        model, system, template = self._model, self._options.system, self._template
        if not self._options.multi_label:
            message, names = content.message(template, self._question), [one.name for one in self._labels]
            return (yield from choose(model, message, system, names, "label"))
        questions = (f"{question_about(one, template, content)} Answer yes or no." for one in self._labels)
        answers = yield from together(
            choose(model, content.message(template, one), system, ["yes", "no"], "answer")
            for one in questions
        )
        logs, is_known = map(np.array, zip(*answers, strict=True))
        return logs[:, 0] - logs[:, 1], is_known[:, 0] | is_known[:, 1]
