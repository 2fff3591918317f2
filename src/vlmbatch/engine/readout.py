"""Turns a step's hidden states into what each goal wants. Logits are computed only where they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from vlmbatch.engine.generation import Generation, Position, choose, log_normalisers
from vlmbatch.engine.requests import Attend, Generate, Goal, Pool, Score, Tensor
from vlmbatch.engine.runner import Chunk, Runner
from vlmbatch.engine.scheduler import Node, Scheduler, SequenceGroup
from vlmbatch.errors import RowError


@dataclass(frozen=True, slots=True)
class SampledTokens:
    """The next token of every generating node, and the one that follows each token of its draft."""

    nodes: list[Node]  # one for each token
    tokens: Tensor
    logprobs: Tensor
    allowed_logprobs: Tensor

    @property
    def needed_on_host(self) -> bool:
        generations = (node.generation for node in self.nodes if node.generation)
        return any(one.needs_history or one.can_draft for one in generations)


@dataclass(frozen=True, slots=True)
class _LogprobQuery:
    """One log-probability to look up, and where to put it."""

    row: int
    token: int
    group: SequenceGroup
    scores: np.ndarray
    index: int


class Readout:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler

    def ask_for_outputs(self, node: Node, chunk: Chunk) -> None:
        goal = _goal(node)
        if chunk.tokens is None or node.answer is not None or goal == Pool("mean"):
            chunk.outputs = chunk.length
        elif isinstance(goal, Attend):
            chunk.attention = [] if node.is_prefilled else None
        elif goal and node.is_prefilled:
            chunk.outputs = 1

    def is_last(self, node: Node) -> bool:
        """Tells whether the token that was chosen last, and is not read yet, reaches the limit."""
        generated = node.computed - len(node.tokens) + 1
        return node.generation is not None and generated >= node.generation.goal.max_tokens

    def read(self, nodes: list[Node], chunks: list[Chunk], hidden: Tensor) -> SampledTokens | None:
        generating: list[tuple[Node, int, int]] = []  # with a row of `hidden`, and the place in its answer
        wanted: list[_LogprobQuery] = []
        row = 0
        for node, chunk in zip(nodes, chunks, strict=True):
            goal = _goal(node)
            if isinstance(goal, Generate) and node.is_prefilled:
                first = node.computed - len(node.tokens) - chunk.outputs + 1
                generating += [(node, row + at, first + at) for at in range(chunk.outputs)]
            elif isinstance(goal, Score) and node.is_prefilled:
                wanted += _wanted(node, goal, row)
            elif isinstance(goal, Pool) and chunk.outputs:
                self._pool(node, self._runner.to_host(hidden[row : row + chunk.outputs]))
            elif chunk.attention is not None:
                _store(node, np.stack(chunk.attention))
            row += chunk.outputs
            if node.is_prefilled and node.generation is None:
                self._move_on(node, goal)
        self._score(wanted, hidden)
        return self._pick(generating, hidden) if generating else None

    def collect(self, sampled: SampledTokens) -> None:
        tensors = sampled.tokens, sampled.logprobs, sampled.allowed_logprobs
        columns = [self._runner.to_host(tensor).tolist() for tensor in tensors]
        for node, rows in groupby(zip(sampled.nodes, *columns, strict=True), lambda row: row[0]):
            group = node.group
            if not (group and node.generation and node in group.nodes):
                continue  # it ended, or was cancelled, after this token was queued
            try:
                self._take(group, node, node.generation, rows)
            except RowError as error:
                group.error = error

    def _take(
        self,
        group: SequenceGroup,
        node: Node,
        generation: Generation,
        rows: Iterator[tuple[Node, int, float, float]],
    ) -> None:
        """Takes the model's own tokens, up to and with the first that was not guessed."""
        draft, right = generation.draft, 0
        for _, token, logprob, allowed_logprob in rows:
            _check(group, logprob)
            if group.error:
                return
            if text := generation.add(token, logprob, allowed_logprob):
                group.results[node.branch or 0] = text
                return self._scheduler.finish(node)
            if draft[right : right + 1] != [token]:
                break
            right += 1
        if draft:
            self._runner.rewind(node.context, len(draft) - right)
            node.computed -= len(draft) - right

    def _move_on(self, node: Node, goal: Goal | None) -> None:
        self._scheduler.start_children(node)
        if isinstance(goal, Generate):
            node.generation = Generation(goal, self._runner.stop_tokens, self._runner.text)
            self._scheduler.running.append(node)
        elif node.group:
            self._scheduler.finish(node)

    def _pool(self, node: Node, states: np.ndarray) -> None:
        assert node.group and node.branch is not None
        before = node.group.results[node.branch]
        total = states.sum(axis=0, dtype=np.float64) + (0 if before is None else before)
        _store(node, total / len(node.tokens) if node.is_prefilled and _goal(node) == Pool("mean") else total)

    def _pick(self, generating: list[tuple[Node, int, int]], hidden: Tensor) -> SampledTokens:
        xp, size = self._runner.xp, self._scheduler.plan.logits_rows
        nodes = [node for node, _, _ in generating]
        parts = []
        for first in range(0, len(nodes), size):
            some = generating[first : first + size]
            logits = self._runner.logits(hidden[xp.array([row for _, row, _ in some])])
            positions = [Position(node.generation, number) for node, _, number in some if node.generation]
            parts.append(choose(xp, logits, positions))
        sampled = SampledTokens(nodes, *(xp.concatenate(list(column)) for column in zip(*parts, strict=True)))
        self._runner.launch(sampled.tokens, sampled.logprobs, sampled.allowed_logprobs)
        return sampled

    def _score(self, wanted: list[_LogprobQuery], hidden: Tensor) -> None:
        xp, size = self._runner.xp, self._scheduler.plan.logits_rows
        rows = sorted({one.row for one in wanted})
        for first in range(0, len(rows), size):
            places = {row: place for place, row in enumerate(rows[first : first + size])}
            some = [one for one in wanted if one.row in places]
            logits = self._runner.logits(hidden[xp.array(list(places))])
            which = xp.array([places[one.row] for one in some])
            found = logits[which, xp.array([one.token for one in some])] - log_normalisers(xp, logits)[which]
            for one, logprob in zip(some, self._runner.to_host(found), strict=True):
                one.scores[one.index] = logprob
                _check(one.group, logprob)


def _goal(node: Node) -> Goal | None:
    return node.group.request.branches[node.branch].goal if node.group and node.branch is not None else None


def _wanted(node: Node, goal: Score, row: int) -> list[_LogprobQuery]:
    """The prompt's last state predicts each answer's first token, and its own states predict the rest."""
    assert node.group and node.branch is not None
    group, scores = node.group, node.group.results[node.branch]
    if node.answer is None:
        return [
            _LogprobQuery(row, answer[0], group, own, 0)
            for answer, own in zip(goal.answers, scores, strict=True)
        ]
    rest = enumerate(goal.answers[node.answer][1:])
    return [_LogprobQuery(row + index, token, group, scores[node.answer], index + 1) for index, token in rest]


def _store(node: Node, result: np.ndarray) -> None:
    assert node.group and node.branch is not None
    node.group.results[node.branch] = result
    _check(node.group, result.sum())


def _check(group: SequenceGroup, number: float) -> None:
    if number != number:
        group.error = RowError(
            "model", "The model's numbers turned to NaN on this row; another --dtype may help."
        )
