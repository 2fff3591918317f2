"""Boxes that the model writes itself, in its family's convention."""

from dataclasses import replace

from vlmbatch.engine.requests import Text
from vlmbatch.errors import RowError
from vlmbatch.models.grounding import Convention
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.tasks.base import GeneratingTask, Sample, Work
from vlmbatch.tasks.localize.detections import Detection
from vlmbatch.tasks.lockstep import together


class NativeBoxes:
    """Asks for one row's boxes frame by frame, and keeps the answers for its text columns."""

    def __init__(self, task: GeneratingTask, sample: Sample, model: Prompter, convention: Convention) -> None:
        self._task, self._sample, self._model, self._convention = task, sample, model, convention
        self._answers: list[tuple[str, Text]] = []  # each with what it is about
        self._unread: list[tuple[str, Text]] = []

    def find(self, image: PreparedMedia, phrases: list[str], time: float | None) -> Work[list[Detection]]:
        first = len(self._answers)
        works = (self._ask(image, phrase, number) for number, phrase in enumerate(phrases, first))
        texts, found = (yield from together(works)), []
        for phrase, text in zip(phrases, texts, strict=True):
            subject = f'"{phrase}"' if time is None else f'"{phrase}" at {time:g} s'
            boxes = self._convention.boxes(text.text, phrase, image)
            if boxes is None or (not boxes and text.finish_reason != "stop"):
                self._unread.append((subject, text))
            distinct = list(dict.fromkeys(boxes or ()))
            found += [Detection(phrase, edges) for edges in distinct]
            is_looping = len(distinct) < len(boxes or ())
            self._answers.append((subject, replace(text, finish_reason="repetition") if is_looping else text))
        return found

    def finish(self) -> None:
        """Writes the text columns, and raises a RowError if an answer could not be read."""
        texts = [text for _, text in self._answers]
        named = (f"{subject}: {text.text}" for subject, text in self._answers)
        self._sample.record["raw"] = texts[0].text if len(texts) == 1 else "\n".join(named)
        self._sample.record.update(self._task.generation_record(self._sample, self._model, texts))
        if self._unread:
            subject, text = self._unread[0]
            cause = (
                "reached the token limit before a box was complete; raise --max-tokens"
                if text.finish_reason == "length"
                else "holds no box that can be read; `raw` has its text"
            )
            raise RowError("parse", f"The answer for {subject} {cause}.")

    def _ask(self, image: PreparedMedia, phrase: str, number: int) -> Work[Text]:
        prompt = self._model.prompt([image, phrase], self._task.system, markup=self._convention.markup)
        limit = self._task.max_tokens or self._convention.max_tokens
        return self._task.write(self._sample, self._model, prompt, limit, str, number, keep_special=True)
