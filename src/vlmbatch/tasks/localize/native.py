"""Boxes that the model writes itself, in its family's convention."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from vlmbatch.engine.requests import Branch, Prompt, Request, Text
from vlmbatch.errors import RowError
from vlmbatch.models.grounding import Convention
from vlmbatch.tasks.base import Sample, Steps
from vlmbatch.tasks.generating import Writer
from vlmbatch.tasks.localize.found import Box, Found, pooled_in

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia, Prompter


class Transcript:
    """One row's questions and answers, over all its frames."""

    def __init__(self, sample: Sample, model: Prompter, convention: Convention, writer: Writer) -> None:
        self._sample, self._model, self._convention, self._writer = sample, model, convention, writer
        self._branches: list[Branch] = []
        self._texts: list[Text] = []
        self._subjects: list[str] = []
        self._unread: list[tuple[str, Text]] = []

    def find(
        self, shown: PreparedMedia, phrases: list[str], time: float | None, features: tuple[str, ...]
    ) -> Steps[Found]:
        branches = [self._branch(shown, phrase, number) for number, phrase in enumerate(phrases)]
        completion = yield Request(branches, shown.visuals, features)
        found = Found(pooled=pooled_in(completion))
        for phrase, branch, text in zip(phrases, branches, completion.results, strict=True):
            subject = f'"{phrase}"' if time is None else f'"{phrase}" at {time:g} s'
            boxes = self._convention.boxes(text.text, phrase, shown)
            if boxes is None or (not boxes and text.finish_reason != "stop"):
                self._unread.append((subject, text))
            distinct = list(dict.fromkeys(boxes or ()))
            found.boxes += [Box(phrase, edges) for edges in distinct]
            is_looping = len(distinct) < len(boxes or ())
            self._texts.append(replace(text, finish_reason="repetition") if is_looping else text)
            self._subjects.append(subject)
            # Only its length is wanted later, and a long video's features add up.
            self._branches.append(replace(branch, prompt=Prompt(branch.prompt.tokens)))
        return found

    def note(self) -> None:
        """Writes the text columns."""
        answers = [text.text for text in self._texts]
        named = (f"{subject}: {answer}" for subject, answer in zip(self._subjects, answers, strict=True))
        self._sample.record["raw"] = answers[0] if len(answers) == 1 else "\n".join(named)
        self._sample.record.update(self._writer.record(self._model, self._branches, self._texts))

    def check(self) -> None:
        if self._unread:
            subject, text = self._unread[0]
            cause = (
                "reached the token limit before a box was complete; raise --max-tokens"
                if text.finish_reason == "length"
                else "holds no box that can be read; `raw` has its text"
            )
            raise RowError("parse", f"The answer for {subject} {cause}.")

    def _branch(self, shown: PreparedMedia, phrase: str, number: int) -> Branch:
        prompt = self._model.prompt(
            [shown, phrase], self._writer.options.system, markup=self._convention.markup
        )
        return self._writer.branch(
            self._sample, self._model, prompt, len(self._texts) + number, keep_special=True
        )
