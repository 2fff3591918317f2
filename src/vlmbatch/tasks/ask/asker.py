"""What the answers of one row share: the model, the row's media, and the count of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vlmbatch.engine.requests import Branch, Request, ResultT, Text
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter
from vlmbatch.tasks.base import GeneratingTask, Sample, Work, visuals_of
from vlmbatch.tasks.lockstep import in_lockstep
from vlmbatch.tasks.templates import message, with_line
from vlmbatch.tasks.yes_no import Check, YesNoScorer, branches_of, log_odds


@dataclass
class Asker:
    task: GeneratingTask
    sample: Sample[PreparedMedia, Any]
    model: Prompter
    yes_no: YesNoScorer
    cells: dict[str, Any] | None  # that the questions name; None where they are the row's own
    token_limit: int
    branches: list[Branch] = field(default_factory=list)  # all that have run

    @property
    def checks(self) -> bool:
        """Whether answers are scored and checked. Under sampling, they are drawn as the model writes them."""
        return self.yes_no.can_judge and not self.task.temperature

    @property
    def sees(self) -> bool:
        """Whether there is a picture, in which a thing can be looked for."""
        return any(one.kind != "audio" for one in self.sample.media)

    def message(self, template: str, then: str = "") -> Message:
        """`then` follows on a line of its own, and its braces are text."""
        return with_line(message(template, self.sample.media, self.cells), then)

    def all(self, works: Sequence[Work[ResultT]]) -> Work[list[ResultT]]:
        """Runs the row's answers side by side, with one prefill of its media for each round of requests."""
        steps = in_lockstep(works, kin=lambda request: True)
        try:
            request = next(steps)
            while True:
                request = steps.send((yield from self.task.complete(self.sample, request)))
        except StopIteration as end:
            return end.value

    def run(
        self, branches: list[Branch], checks: Sequence[Check] = ()
    ) -> Work[tuple[list[Any], list[float]]]:
        """Gives the branches' results, and each check's log-odds of yes."""
        together = [*branches, *branches_of(checks)]
        if not together:
            return [], []
        self.branches += together
        results = (yield Request(together, visuals_of(self.sample.media))).results
        return results[: len(branches)], log_odds(checks, results[len(branches) :])

    def scored(self, text: str, probability: float) -> Text:
        """Gives an answer that was scored, as if it had been written. Its first token has its probability."""
        tokens = list(self.model.vocabulary.continuation("\n", text))
        return Text(text, "stop", tokens, [math.log(max(probability, 1e-300))] + [0.0] * (len(tokens) - 1))
