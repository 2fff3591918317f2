"""What the answers of one row share: the model, the row's media and their text, and the limit on tokens."""

from dataclasses import dataclass, replace
from typing import Any

from vlmbatch.engine.requests import Prompt, Text
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter, visuals_of
from vlmbatch.tasks.ask.page import PageText
from vlmbatch.tasks.ask.reading import may_need_print
from vlmbatch.tasks.base import GeneratingTask, Sample, Work
from vlmbatch.tasks.templates import message
from vlmbatch.tasks.yes_no import YesNoScorer, probability


@dataclass
class Asker:
    task: GeneratingTask
    sample: Sample[PreparedMedia, YesNoScorer]
    model: Prompter
    cells: dict[str, Any] | None  # that the questions name; None where they are the row's own
    token_limit: int
    page: PageText | None = None  # the text in the pictures, if they were read
    shown: str = ""  # what the model is given of it

    def about(self, topic: str) -> "Asker":
        """Gives the asker for one question or field, which is put the same whatever else is asked."""
        if self.page and (self.page.is_for_all or may_need_print(topic)):
            return replace(self, shown=self.page.shown(topic))
        return replace(self, page=None)

    @property
    def checks(self) -> bool:
        """Whether answers are scored and checked. Under sampling, they are drawn as the model writes them."""
        return self.sample.prepared.can_judge and not self.task.temperature

    @property
    def sees(self) -> bool:
        """Whether there is a picture, in which a thing can be looked for."""
        return any(one.kind != "audio" for one in self.sample.media)

    def expect_another_round(self) -> None:
        """Spares the next request the prefill of the row's media."""
        for visual in visuals_of(self.sample.media):
            visual.is_asked_again = True

    def message(self, template: str, then: str = "") -> Message:
        """`then` follows on a line of its own, and its braces are text."""
        return message(template, self.sample.media, self.cells, self.shown, then)

    def prompt(self, template: str, then: str = "", lead: str = "") -> Prompt:
        return self.model.prompt(self.message(template, then), self.task.system, lead)

    def log_odds(self, template: str, then: str = "") -> Work[float]:
        """Of yes, to a question of yes or no."""
        return self.sample.prepared.question(self.message(template, then))

    def chance(self, log_odds: float) -> float:
        """Gives the calibrated probability of yes."""
        return probability(log_odds * self.sample.prepared.scale)

    def write(self, prompt: Prompt, most_tokens: int | None = None, **how: Any) -> Work[Text]:
        limit = min(self.token_limit, most_tokens or self.token_limit)
        return self.task.write(self.sample, self.model, prompt, limit, **how)

    def scored(self, text: str, confidence: float) -> Text:
        return self.model.as_written(text, confidence)
