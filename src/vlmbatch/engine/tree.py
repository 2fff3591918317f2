"""A row's work as a tree of token runs: one prefix, its branches, and the answers that they score."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vlmbatch.engine.generation import Generation
from vlmbatch.engine.requests import Branch, Completion, Generate, Pool, Prompt, Request, Score
from vlmbatch.engine.runner import Context
from vlmbatch.errors import RowError

_SHORTEST_OPENING = 32  # a shorter one is not worth a step of its own


@dataclass(eq=False, slots=True)
class Node:
    job: Job | None  # None for an opening that rows share
    parent: Node | None
    prompt: Prompt
    start: int
    tokens: np.ndarray
    branch: int | None = None  # the index of the request's branch that it serves
    answer: int | None = None  # and of that branch's scored answer
    fed: int = 0  # tokens given to the model so far, generated ones included
    waiting: list[Node] = field(default_factory=list)  # children that start when it is fed
    users: int = 1  # itself, and its children that are not finished
    context: Context | None = None
    generation: Generation | None = None

    @property
    def is_fed(self) -> bool:
        return self.fed >= len(self.tokens)

    def add_child(self, child: Node) -> Node:
        self.users += 1
        self.waiting.append(child)
        return child


class Job:
    """A request on its way through the engine."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.future: Future[Completion] = Future()
        self.cohort = 0  # only jobs of one cohort run together
        self.opening, self.shared = _shared_tokens(request.branches)
        self.needs = [_branch_tokens(branch) - self.shared for branch in request.branches]
        self.common = self.shared  # the cache that its branches share
        self.tiles = sum(visual.tiles for visual in request.visuals)
        arrays = [array for visual in request.visuals for array in (visual.pixels or {}).values()]
        arrays += [array for branch in request.branches for array in (branch.prompt.inputs or {}).values()]
        self.bytes = sum(getattr(array, "nbytes", 0) for array in arrays)
        self.results: list[Any] = []
        self.error: RowError | None = None
        self.nodes: set[Node] = set()  # those that are not finished
        self.reserved = self.room = 0  # cached tokens: all that it may use, and what its branches have left

    @property
    def least_tokens(self) -> int:
        """The cache that it needs if its branches take turns."""
        return self.common + max(self.needs, default=0)

    def add_to_each_sequence(self, tokens: int) -> None:
        """Counts the state of recurrent layers as so many more cached tokens."""
        self.needs = [need + tokens for need in self.needs]
        self.common += tokens * ((self.opening > 0) + (self.shared > self.opening))

    def count_prefix_copies(self, room: int) -> None:
        """On MLX each generating branch copies the prefix. The cost of a cached token allows for one copy."""
        writers = [n for n, branch in enumerate(self.request.branches) if isinstance(branch.goal, Generate)]
        for number in writers if len(writers) > 1 else ():
            self.needs[number] = min(self.needs[number] + self.shared, room - self.common)

    def plant(self, opening: Node | None) -> list[Node]:
        """Builds the tree afresh, and gives the nodes that come first."""
        branches = self.request.branches
        self.results, self.nodes, self.error = [None] * len(branches), set(), None
        trunk = opening
        if self.shared > self.opening:
            prompt = branches[0].prompt
            trunk = self._grow(opening, prompt, self.opening, prompt.tokens[self.opening : self.shared])
        for index, branch in enumerate(branches):
            prompt = branch.prompt
            node = self._grow(trunk, prompt, self.shared, prompt.tokens[self.shared :], branch=index)
            if isinstance(branch.goal, Score):
                self.results[index] = [np.zeros(len(answer), np.float32) for answer in branch.goal.answers]
                for number, answer in enumerate(branch.goal.answers):
                    if len(answer) > 1:
                        self._grow(
                            node,
                            prompt,
                            len(prompt.tokens),
                            np.array(answer[:-1]),
                            branch=index,
                            answer=number,
                        )
        return sorted(
            (node for node in self.nodes if node.parent is opening), key=lambda node: node.branch or 0
        )

    def _grow(self, parent: Node | None, prompt: Prompt, start: int, tokens: np.ndarray, **role: Any) -> Node:
        node = Node(self, parent, prompt, start, tokens, **role)
        self.nodes.add(node)
        return parent.add_child(node) if parent else node


def _shared_tokens(branches: list[Branch]) -> tuple[int, int]:
    """How many leading tokens are shared with other rows, and how many among the branches."""
    # A mean over the prompt needs every token's own state.
    if not branches or any(branch.goal == Pool("mean") for branch in branches):
        return 0, 0
    first = branches[0].prompt
    shared = min(len(branch.prompt.tokens) for branch in branches) - 1
    for branch in branches[1:]:
        differ = np.flatnonzero(branch.prompt.tokens[:shared] != first.tokens[:shared])
        shared = int(differ[0]) if len(differ) else shared
        # Equal placeholders may stand for different pictures.
        for mine, theirs, places in zip(branch.prompt.visuals, first.visuals, first.places, strict=False):
            shared = shared if mine.key == theirs.key else min(shared, int(places[0]))
    shared = min(branch.prompt.cut_before(shared) for branch in branches)
    opening = first.cut_before(min(first.opening, shared))
    opening = opening if opening >= _SHORTEST_OPENING else 0
    return opening, shared if len(branches) > 1 else opening


def _branch_tokens(branch: Branch) -> int:
    length, goal = len(branch.prompt.tokens), branch.goal
    if isinstance(goal, Generate):
        return length + goal.max_tokens
    if isinstance(goal, Score):
        return length + max((len(answer) - 1 for answer in goal.answers), default=0)
    return length
