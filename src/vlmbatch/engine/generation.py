"""One answer being written: its tokens, sampler state and grammar, and when it ends."""

import random
from collections.abc import Callable, Sequence

from vlmbatch.engine.repetition import LoopDetector
from vlmbatch.engine.requests import FinishReason, Generate, Text


class Generation:
    def __init__(
        self, goal: Generate, stop_tokens: frozenset[int], text: Callable[[Sequence[int], bool], str]
    ) -> None:
        self.goal = goal
        self.tokens: list[int] = []
        self.grammar = goal.grammar() if goal.grammar else None
        self.random = random.Random(goal.seed)
        self._logprobs: list[float] = []
        self._stop_tokens, self._decode = stop_tokens, text
        self._loop = LoopDetector(lambda tokens: text(tokens, True), is_data=self.grammar is not None)

    @property
    def needs_history(self) -> bool:
        """Whether a token can only be chosen once the one before it is known on the host."""
        return self.grammar is not None or self.goal.repetition_penalty != 1

    def add(self, token: int, logprob: float) -> Text | None:
        """Takes the next token, and gives the answer if it has ended."""
        if token in self._stop_tokens:
            return self._finish("stop")
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self.grammar and self.grammar.accept(token):
            return self._finish("stop")
        text = self._text() if self.goal.stop or self.goal.on_text else ""
        if found := [text.index(stop) for stop in self.goal.stop if stop in text]:
            return self._finish("stop", text[: min(found)])
        if self._loop.add(token):
            return self._finish("repetition")
        if len(self.tokens) >= self.goal.max_tokens:
            return self._finish("length")
        if self.goal.on_text:
            self.goal.on_text(self._settled(text))
        return None

    def _text(self) -> str:
        return self._decode(self.tokens, self.goal.keep_special)

    def _settled(self, text: str) -> str:
        """The text without an end that may yet prove to be half a character or a stop string."""
        text = text.rstrip("\ufffd")
        begun = [n for stop in self.goal.stop for n in range(len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)].strip()

    def _finish(self, reason: FinishReason, text: str | None = None) -> Text:
        text = (self._text() if text is None else text).strip()
        if self.goal.on_text:
            self.goal.on_text(text)
        return Text(text, reason, self.tokens, self._logprobs)
