"""Generates answers: samples each next token, in numpy or MLX, and decides when an answer ends."""

import itertools
import random
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from vlmbatch.engine.requests import FinishReason, Generate, Tensor, Text

_LONGEST_CYCLE = 128
# (copies, tokens) that make a loop. Tables and data really do repeat, so they are given far longer.
_PROSE = (4, 48)
_DATA = (32, 384)


class Generation:
    def __init__(
        self, goal: Generate, stop_tokens: frozenset[int], text: Callable[[Sequence[int], bool], str]
    ) -> None:
        self.goal = goal
        self.tokens: list[int] = []
        self.grammar = goal.grammar() if goal.grammar else None
        self.draft: list[int] = []  # the guessed tokens that the current forward pass checks
        self._drafter = goal.drafter() if goal.drafter and not self.grammar else None
        self._rng, self._draws = random.Random(goal.seed), list[float]()
        self._logprobs: list[float] = []
        self._allowed_logprobs: list[float] = []
        self._stop_tokens, self._decode = stop_tokens, text
        self._loop = LoopDetector(lambda tokens: text(tokens, True), is_data=self.grammar is not None)

    @property
    def needs_history(self) -> bool:
        """Tells whether a token can only be chosen once the one before it is known on the host."""
        return self.grammar is not None or self.goal.repetition_penalty != 1

    @property
    def can_draft(self) -> bool:
        return self.grammar is not None or self._drafter is not None

    def make_draft(self, most: int, least_chance: float) -> None:
        most = min(most, self.goal.max_tokens - len(self.tokens) - 1)
        if self.grammar:
            self.draft = self.grammar.forced()[:most]
        elif self._drafter:
            self.draft = self._drafter.guess(most, least_chance)

    def draw(self, index: int) -> float:
        """Gives the random number of the answer's token at `index`, however often that is chosen."""
        self._draws += [self._rng.random() for _ in range(len(self._draws), index + 1)]
        return self._draws[index]

    def add(self, token: int, logprob: float, allowed_logprob: float = 0.0) -> Text | None:
        """Takes the next token, and gives the answer if it has ended."""
        if token in self._stop_tokens:
            return self._finish("stop")
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self._drafter:
            self._drafter.add(token)
        if self.grammar:
            self._allowed_logprobs.append(allowed_logprob)
            if self.grammar.accept(token):
                return self._finish("stop")
        text = self._text() if self.goal.stop or self.goal.on_text or self.goal.is_complete else ""
        if found := [text.index(stop) for stop in self.goal.stop if stop in text]:
            return self._finish("stop", text[: min(found)])
        if self.goal.is_complete and self.goal.is_complete(text):
            return self._finish("stop")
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
        """Gives the text without an end that may yet prove to be half a character or a stop string."""
        text = text.rstrip("\ufffd")
        begun = [n for stop in self.goal.stop for n in range(len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)].strip()

    def _finish(self, reason: FinishReason, text: str | None = None) -> Text:
        text = (self._text() if text is None else text).strip()
        if self.goal.on_text:
            self.goal.on_text(text)
        pieces = self._pieces() if self.goal.logprobs or self.grammar else []
        scores = self._logprobs, self._allowed_logprobs
        return Text(text, reason, len(self.tokens), pieces, *scores, tokens=self.tokens)

    def _pieces(self) -> list[str]:
        """A token's text is what it adds, as alone it may lack its space or be half a character."""
        starts = (self._decode(self.tokens[:count], True) for count in range(len(self.tokens) + 1))
        ends, whole = list(itertools.accumulate(map(len, starts), max)), self._decode(self.tokens, True)
        return [whole[start:end] for start, end in itertools.pairwise(ends)]


class Position(NamedTuple):
    """A place in an answer, for which a token is chosen as if the draft were right up to there."""

    generation: Generation
    number: int  # of the tokens before it


class LoopDetector:
    def __init__(self, text: Callable[[list[int]], str], is_data: bool = False) -> None:
        self._text, self._is_data = text, is_data
        self._periods = np.arange(1, _LONGEST_CYCLE + 1)
        self._recent = np.full(_LONGEST_CYCLE, -1)  # the newest token first
        self._matches = np.zeros(_LONGEST_CYCLE, int)  # for each period, the tokens in a row that kept to it

    def add(self, token: int) -> bool:
        self._matches = (self._matches + 1) * (self._recent == token)
        self._recent[1:], self._recent[0] = self._recent[:-1], token
        period = self._shortest(*_PROSE)
        if not period:
            return False
        is_data = self._is_data or _is_tabular(self._text(self._recent[:period][::-1].tolist()))
        return not is_data or bool(self._shortest(*_DATA))

    def _shortest(self, copies: int, tokens: int) -> int:
        looping = self._matches + self._periods >= np.maximum(copies * self._periods, tokens + 1)
        return int(looping.argmax()) + 1 if looping.any() else 0


def _is_tabular(cycle: str) -> bool:
    if any(mark in cycle for mark in ("|", "\t", "<td", "cel>", "&")):
        return True
    is_numbers = not any(map(str.isalpha, cycle)) and any(map(str.isdigit, cycle))
    is_delimited_line = "\n" in cycle and any(mark in cycle for mark in ",;") and " " not in cycle.strip()
    return is_numbers or is_delimited_line


def log_normalisers(xp: ModuleType, logits: Tensor) -> Tensor:
    """Gives what to subtract from each row to get log-probabilities; NaN where the row holds one."""
    if xp is np and len(logits) > 1:  # one row stays in the processor's cache
        return np.concatenate([log_normalisers(np, row) for row in logits[:, None]])
    peak = logits.max(axis=1, keepdims=True)
    return peak[:, 0] + xp.log(xp.exp(logits - peak).sum(axis=1))


def choose(xp: ModuleType, logits: Tensor, positions: Sequence[Position]) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each row's next token, its log-probability, and that among the tokens that a grammar allows.

    The first log-probability is NaN for broken logits.
    """
    rows, generations = xp.arange(len(positions)), [one.generation for one in positions]
    adjusted = logits
    if any(generation.needs_history for generation in generations):
        adjusted = xp.stack([_adjust(xp, logits[row], *one) for row, one in enumerate(positions)])
    tokens = xp.argmax(adjusted, axis=1)
    if drawn := [row for row, generation in enumerate(generations) if generation.goal.temperature > 0]:
        which = xp.array(drawn)
        tokens[which] = _draw(xp, adjusted[which], [positions[row] for row in drawn]).astype(tokens.dtype)
    if any(generation.goal.logprobs for generation in generations):
        logprobs = logits[rows, tokens] - log_normalisers(xp, logits)
    else:
        # Nobody reads these, so only their soundness is worked out: an infinite peak times 0 is NaN too.
        logprobs = xp.where(xp.isnan(logits.sum(axis=1)), float("nan"), logits.max(axis=1) * 0)
    if any(generation.grammar for generation in generations):
        return tokens, logprobs, adjusted[rows, tokens] - log_normalisers(xp, adjusted)
    return tokens, logprobs, logprobs


def _adjust(xp: ModuleType, logits: Tensor, generation: Generation, number: int) -> Tensor:
    penalty, ahead = generation.goal.repetition_penalty, generation.draft[: number - len(generation.tokens)]
    if penalty != 1 and generation.tokens:
        used = np.zeros(logits.shape[0], bool)
        used[generation.tokens + ahead] = True
        logits = xp.where(xp.array(used), xp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if generation.grammar:
        allowed = generation.grammar.allowed(logits.shape[0], ahead)
        logits = xp.where(xp.array(allowed), logits, -float("inf"))
    return logits


def _draw(xp: ModuleType, logits: Tensor, positions: Sequence[Position]) -> Tensor:
    settings = [(one.goal.temperature, one.goal.top_p, one.draw(number)) for one, number in positions]
    temperature, top_p, draws = (xp.array(column[:, None]) for column in np.array(settings, np.float32).T)
    weights = xp.exp((logits - logits.max(axis=1, keepdims=True)) / temperature)
    if any(one.goal.top_p < 1 for one, _ in positions):
        ranked = -xp.sort(-weights, axis=1)
        sums = xp.cumsum(ranked, axis=1)
        kept = (sums < top_p * sums[:, -1:]).sum(axis=1, keepdims=True)
        weights = xp.where((weights >= xp.take_along_axis(ranked, kept, axis=1)) | (top_p >= 1), weights, 0.0)
    sums = xp.cumsum(weights, axis=1)
    return xp.argmax((sums >= draws * sums[:, -1:]) & (weights > 0), axis=1)
