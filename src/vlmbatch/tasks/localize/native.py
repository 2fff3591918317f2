"""Boxes that the model writes itself, in its family's convention."""

from dataclasses import replace

from vlmbatch.engine.requests import Branch, Prompt, Text
from vlmbatch.errors import RowError
from vlmbatch.models.grounding import Convention
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.tasks.base import GeneratingTask, Sample, Work
from vlmbatch.tasks.localize.detections import Detection


class NativeBoxes:
    """Asks for one row's boxes frame by frame, and keeps the answers for its text columns."""

    def __init__(self, task: GeneratingTask, sample: Sample, model: Prompter, convention: Convention) -> None:
        self._task, self._sample, self._model, self._convention = task, sample, model, convention
        self._branches: list[Branch[Text]] = []
        self._texts: list[Text] = []
        self._subjects: list[str] = []
        self._unread: list[tuple[str, Text]] = []

    def find(self, image: PreparedMedia, phrases: list[str], time: float | None) -> Work[list[Detection]]:
        branches = [self._branch(image, phrase, number) for number, phrase in enumerate(phrases)]
        texts, found = (yield from self._task.run(self._sample, [image], branches)), []
        for phrase, branch, text in zip(phrases, branches, texts, strict=True):
            subject = f'"{phrase}"' if time is None else f'"{phrase}" at {time:g} s'
            boxes = self._convention.boxes(text.text, phrase, image)
            if boxes is None or (not boxes and text.finish_reason != "stop"):
                self._unread.append((subject, text))
            distinct = list(dict.fromkeys(boxes or ()))
            found += [Detection(phrase, edges) for edges in distinct]
            is_looping = len(distinct) < len(boxes or ())
            self._texts.append(replace(text, finish_reason="repetition") if is_looping else text)
            self._subjects.append(subject)
            # Only its length is wanted later, and a long video's features add up.
            self._branches.append(replace(branch, prompt=Prompt(branch.prompt.tokens)))
        return found

    def finish(self) -> None:
        """Writes the text columns, and raises a RowError if an answer could not be read."""
        answers = [text.text for text in self._texts]
        named = (f"{subject}: {answer}" for subject, answer in zip(self._subjects, answers, strict=True))
        self._sample.record["raw"] = answers[0] if len(answers) == 1 else "\n".join(named)
        self._sample.record.update(self._task.generation_record(self._model, self._branches, self._texts))
        if self._unread:
            subject, text = self._unread[0]
            cause = (
                "reached the token limit before a box was complete; raise --max-tokens"
                if text.finish_reason == "length"
                else "holds no box that can be read; `raw` has its text"
            )
            raise RowError("parse", f"The answer for {subject} {cause}.")

    def _branch(self, image: PreparedMedia, phrase: str, number: int) -> Branch[Text]:
        task, convention = self._task, self._convention
        prompt = self._model.prompt([image, phrase], task.system, markup=convention.markup)
        limit, number = task.max_tokens or convention.max_tokens, len(self._texts) + number
        return task.branch(self._sample, self._model, prompt, limit, number, keep_special=True)
