"""Stands in for the engine, so that a test can say what the model believes and writes."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Completion, Generate, Text
from vlmbatch.media.decoded import Picture
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample
from vlmbatch.tasks.yes_no import Lean, YesNoScorer

PHOTO = Path(__file__).parents[1] / "sample_data" / "cat.jpg"


class Script:
    """Each table maps a pattern in the prompt to the reply, and the first that is found counts.

    `believes` gives the log-odds of yes, `writes` a text, and `prefers` each choice's log-probability.
    """

    def __init__(self, model, believes=(), writes=(), prefers=()):
        self.model, self.believes, self.writes, self.prefers = (
            model,
            dict(believes),
            dict(writes),
            dict(prefers),
        )
        self.prompts, self.requests, self.lean = [], 0, Lean(can_judge=True)

    def drive(self, steps):
        try:
            request = next(steps)
            while True:
                self.requests += 1
                request = steps.send(Completion(list(map(self.reply, request.branches))))
        except StopIteration as end:
            return end.value

    def record(self, task, on_text=None, **cells):
        with Image.open(PHOTO) as image:
            media = [self.model.preprocess(Picture.of(image.convert("RGB"), image.size))]
        scorer = YesNoScorer(self.model, self.lean, None)
        sample = Sample(Row("row", cells=cells), media, scorer, on_text=on_text)
        self.drive(task.work(sample, self.model))
        return sample.record

    def belief(self, prompt, branch):
        return _found(self.believes, prompt)

    def reply(self, branch):
        vocabulary = self.model.vocabulary
        self.prompts.append(prompt := vocabulary.decode(branch.prompt.tokens.tolist()))
        if isinstance(branch.goal, Generate):
            text = _found(self.writes, prompt)
            tokens = list(vocabulary.continuation("\n", text))
            for end in range(len(text) + 1) if branch.goal.on_text else ():
                branch.goal.on_text(" ".join(text.split(" ")[:end]))
            pieces, logprobs = [vocabulary.decode([token]) for token in tokens], [-0.01] * len(tokens)
            return Text(text.strip(), "stop", len(tokens), pieces, logprobs, logprobs)
        texts = [vocabulary.decode(answer).strip().lower() for answer in branch.goal.answers]
        if set(texts) == {"yes", "no"}:
            odds = self.belief(prompt, branch)
            logs = {"yes": -np.logaddexp(0, -odds), "no": -np.logaddexp(0, odds)}
        else:
            logs = _found(self.prefers, prompt)
        return [np.array([logs.get(text, -20.0)]) for text in texts]


def _found(table, prompt):
    found = [reply for pattern, reply in table.items() if re.search(pattern, prompt)]
    assert found, f"The script has no reply to {prompt!r}"
    return found[0]
