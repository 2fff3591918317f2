"""Decides what each step computes. It holds no tensors.

A row's work is a tree of token runs: one prefix, its branches, and the answers that they score.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vlmbatch.engine.generation import Generation
from vlmbatch.engine.plan import BatchPlan
from vlmbatch.engine.requests import Branch, Completion, Generate, Pool, Prompt, Request, Score
from vlmbatch.engine.runner import CacheHandle, Costs, Footprint
from vlmbatch.errors import RowError

_SHORTEST_SHARED_PREFIX = 32  # a shorter one is not worth a step of its own


@dataclass(eq=False, slots=True)
class Node:
    group: SequenceGroup | None  # None for a prefix that rows share
    parent: Node | None
    prompt: Prompt
    start: int
    tokens: np.ndarray
    branch: int | None = None  # the index of the request's branch that it serves
    answer: int | None = None  # and of that branch's scored answer
    computed: int = 0  # tokens given to the model so far, generated ones included
    skipped: int = 0  # leading tokens whose cache is copied from an earlier request
    pause: int = 0  # leading tokens with which a step must end
    waiting: list[Node] = field(default_factory=list)  # children that start once it is prefilled
    users: int = 1  # itself, and its children that are not finished
    context: CacheHandle | None = None
    generation: Generation | None = None

    @property
    def is_prefilled(self) -> bool:
        return self.computed >= len(self.tokens)


class SequenceGroup:
    """One row's request in the engine, with a sequence for each of its branches."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.future: Future[Completion] = Future()
        self.cohort = 0  # only groups of one cohort run together
        self.tiles = sum(visual.tiles for visual in request.visuals)
        arrays = [array for visual in request.visuals for array in (visual.pixels or {}).values()]
        arrays += [array for branch in request.branches for array in (branch.prompt.inputs or {}).values()]
        self.bytes = sum(getattr(array, "nbytes", 0) for array in arrays)
        self.results: list[Any] = []
        self.error: RowError | None = None
        self.nodes: set[Node] = set()  # those that are not finished
        self.room = 0  # the cached tokens that its branches have left

    def measure(self, plan: BatchPlan, costs: Costs, shares_prefix: bool = True) -> None:
        """Works out the cache that it needs. Raises a RowError if it would not fit even alone."""
        branches, state = self.request.branches, -(-costs.sequence // costs.cached_token)
        self.shared_prefix, self.prefix = _shared_tokens(branches, shares_prefix)
        self.prefix_key = branches[0].prompt.tokens[: self.shared_prefix].tobytes() if branches else b""
        # The state of recurrent layers counts as so many more cached tokens.
        self.needs = [_branch_tokens(branch) - self.prefix + state for branch in branches]
        prefixes = (self.shared_prefix > 0) + (self.prefix > self.shared_prefix)
        common = self.prefix + state * prefixes
        room = _most_for_a_row(plan.cached_tokens, costs.footprint, self.shared_prefix)
        least = common + max(self.needs, default=0)  # if its branches take turns
        if least > room and self.shared_prefix:
            return self.measure(plan, costs, shares_prefix=False)
        if least > room:
            needs = f"its prompt and answer take {least} tokens, and there is room for {room}"
            raise RowError("out_of_memory", f"The row does not fit in memory: {needs}.")
        # Scored answers are cached for their own step only. A branch's need covers just one of them.
        answers = [
            one for branch in branches if isinstance(branch.goal, Score) for one in branch.goal.answers
        ]
        self.answer_room = min(sum(len(one) - 1 for one in answers), plan.step_tokens, room - least)
        self.branch_room = min(sum(self.needs), room - self.answer_room - common)
        self.reserved = common + self.branch_room + self.answer_room
        states = state * (prefixes + len(branches))
        self.capacity = min(self.reserved, common + sum(self.needs) + self.answer_room - states)

    def build_tree(self, root: Node | None) -> list[Node]:
        """Builds the tree afresh under the prefix that rows share, and gives the nodes that come first."""
        branches = self.request.branches
        self.room = self.branch_room
        self.results, self.nodes, self.error = [None] * len(branches), set(), None
        trunk = root
        if self.prefix > self.shared_prefix:
            prompt, start = branches[0].prompt, self.shared_prefix
            trunk = self._add(Node(self, root, prompt, start, prompt.tokens[start : self.prefix]))
        for index, branch in enumerate(branches):
            prompt, end = branch.prompt, len(branch.prompt.tokens)
            node = self._add(Node(self, trunk, prompt, self.prefix, prompt.tokens[self.prefix :], index))
            if isinstance(branch.goal, Score):
                self.results[index] = [np.zeros(len(answer), np.float32) for answer in branch.goal.answers]
                for number, answer in enumerate(branch.goal.answers):
                    if len(answer) > 1:
                        self._add(Node(self, node, prompt, end, np.array(answer[:-1]), index, number))
        return sorted((node for node in self.nodes if node.parent is root), key=lambda node: node.branch or 0)

    def _add(self, node: Node) -> Node:
        self.nodes.add(node)
        if node.parent:
            node.parent.users += 1
            node.parent.waiting.append(node)
        return node


@functools.lru_cache(maxsize=8)
def _most_for_a_row(cached_tokens: int, footprint: Footprint | None, shared_prefix: int) -> int:
    if footprint is None:
        return cached_tokens
    room = cached_tokens - footprint([shared_prefix])
    return max(0, bisect.bisect(range(room + 1), room, key=lambda tokens: footprint([tokens])) - 1)


def _shared_tokens(branches: list[Branch], shares_prefix: bool) -> tuple[int, int]:
    """Gives how many leading tokens are shared with other rows, and how many among the branches."""
    # A mean over the prompt needs every token's own state.
    if not branches or any(branch.goal == Pool("mean") for branch in branches):
        return 0, 0
    first = branches[0].prompt
    prefix = min(len(branch.prompt.tokens) for branch in branches) - 1
    for branch in branches[1:]:
        differ = np.flatnonzero(branch.prompt.tokens[:prefix] != first.tokens[:prefix])
        prefix = int(differ[0]) if len(differ) else prefix
        # Equal placeholders may stand for different pictures.
        for mine, theirs, places in zip(branch.prompt.visuals, first.visuals, first.places, strict=False):
            prefix = prefix if mine.key == theirs.key else min(prefix, int(places[0]))
    prefix = min(branch.prompt.cut_before(prefix) for branch in branches)
    shared_prefix = first.cut_before(min(first.shared_prefix, prefix))
    shared_prefix = shared_prefix if shares_prefix and shared_prefix >= _SHORTEST_SHARED_PREFIX else 0
    return shared_prefix, prefix if len(branches) > 1 else shared_prefix


def _branch_tokens(branch: Branch) -> int:
    length, goal = len(branch.prompt.tokens), branch.goal
    if isinstance(goal, Generate):
        return length + goal.max_tokens
    if isinstance(goal, Score):
        return length + max((len(answer) - 1 for answer in goal.answers), default=0)
    return length


class Scheduler:
    """A group waits, is admitted with the cache it needs reserved, and leaves when all its nodes are done."""

    def __init__(
        self, plan: BatchPlan, release: Callable[[CacheHandle], None], footprint: Footprint | None
    ) -> None:
        self.plan, self._footprint = plan, footprint
        self.waiting: deque[SequenceGroup] = deque()
        self.active: list[SequenceGroup] = []
        self.running: list[Node] = []  # generating
        self._ready: list[Node] = []  # to be prefilled
        self._shared_prefixes: dict[bytes, Node] = {}
        self._release = release
        self._cohorts = itertools.count(1)

    def admit(self) -> list[SequenceGroup]:
        admitted: list[SequenceGroup] = []
        tiles, backlog = 0.0, sum(len(node.tokens) - node.computed for node in self._ready)
        while self.waiting and len(self.active) < self.plan.rows and backlog < self.plan.step_tokens:
            group = self.waiting[0]
            tiles += group.tiles
            if (admitted and tiles > self.plan.step_tiles) or not self._fits(group):
                break
            admitted.append(self.waiting.popleft())
            self.active.append(group)
            shared_prefix = self._prefix_node(group)
            first = group.build_tree(shared_prefix)
            backlog += sum(len(node.tokens) for node in first)
            if shared_prefix is None:
                self._ready += first
            elif shared_prefix.is_prefilled:
                self.start_children(shared_prefix)
        return admitted

    def prefill(self, drafted: int) -> list[tuple[Node, int]]:
        """Gives the nodes to prefill beside so many drafted tokens, each with its number of tokens."""
        chosen: list[tuple[Node, int]] = []
        budget, scored = self.plan.step_tokens - drafted, dict[SequenceGroup, int]()
        for node in self._ready:
            done = node.computed or node.skipped
            count = (node.pause if done < node.pause else len(node.tokens)) - done
            if budget <= 0 or (count > budget and chosen and self.plan.whole_prompts):
                break
            if node.group and node.answer is not None:
                if scored.get(node.group, -count) + count > node.group.answer_room:
                    continue
                scored[node.group] = scored.get(node.group, -count) + count  # the first has its branch's room
            elif node.computed == 0 and not self._make_room(node):
                continue
            elif count > budget:
                at = node.start + done
                count = node.prompt.cut_after(at + budget) - at
            chosen.append((node, count))
            budget -= count
        return chosen

    def start_children(self, node: Node) -> None:
        """All of a node's own tokens are in the cache, so its children can start."""
        if node in self._ready:
            self._ready.remove(node)
        # Children go first: finishing what is begun frees its cache soonest.
        self._ready[:0] = node.waiting
        node.waiting = []

    def finish(self, node: Node) -> None:
        """A node's own work is done. It keeps its cache until its children are done too."""
        if node in self.running:
            self.running.remove(node)
        current: Node | None = node
        while current:
            current.users -= 1
            if current.users or current.group is None:
                return
            self._release(current.context)
            current.group.nodes.remove(current)
            current.group.room += self._own_room(current)
            current = current.parent

    def remove(self, group: SequenceGroup) -> None:
        """Takes out a group, finished or not."""
        self.active.remove(group)
        self._ready = [node for node in self._ready if node.group is not group]
        self.running = [node for node in self.running if node.group is not group]
        for node in sorted(group.nodes, key=lambda node: -node.start):
            if node.context is not None:
                self._release(node.context)
            if node.parent and node.parent.group is None:
                node.parent.users -= 1
                node.parent.waiting = [other for other in node.parent.waiting if other is not node]
        group.nodes = set()

    def clear(self) -> list[SequenceGroup]:
        """Forgets everything that was begun, and gives the groups that were active."""
        groups, self.active, self.running, self._ready, self._shared_prefixes = self.active, [], [], [], {}
        for group in groups:
            group.nodes = set()
        return groups

    def retry(self, *cohorts: list[SequenceGroup]) -> None:
        """Runs each cohort again, first and apart from all other groups."""
        for members in reversed(cohorts):
            cohort = next(self._cohorts)
            for group in reversed(members):
                group.cohort = cohort
                self.waiting.appendleft(group)

    def _fits(self, group: SequenceGroup) -> bool:
        if self.active and self.active[0].cohort != group.cohort:
            return False
        self._drop_unused_prefixes(keep=group.prefix_key)
        prefixes = {key: len(node.tokens) for key, node in self._shared_prefixes.items()}
        prefixes[group.prefix_key] = group.shared_prefix
        groups = [*self.active, group]
        if footprint := self._footprint:
            used = footprint(one.capacity for one in groups) + sum(
                one.reserved - one.capacity for one in groups
            )
            used += sum(footprint([length]) for length in prefixes.values())
        else:  # a shared prefix is counted once, and not again for each group that shares it
            used = sum(one.reserved - one.shared_prefix for one in groups) + sum(prefixes.values())
        return used <= self.plan.cached_tokens or not self.active

    def _make_room(self, node: Node) -> bool:
        """Tells whether a node may start. Only a group too big to run all at once ever has to wait."""
        group, need = node.group, self._own_room(node)
        if group is None or need == 0:
            return True
        if need > group.room:
            return False
        group.room -= need
        return True

    def _own_room(self, node: Node) -> int:
        if node.group is None or node.branch is None or node.answer is not None:
            return 0
        return node.group.needs[node.branch]

    def _prefix_node(self, group: SequenceGroup) -> Node | None:
        key = group.prefix_key
        if key and key not in self._shared_prefixes:
            prompt = group.request.branches[0].prompt
            self._shared_prefixes[key] = Node(None, None, prompt, 0, prompt.tokens[: group.shared_prefix])
            self._ready.append(self._shared_prefixes[key])
        return self._shared_prefixes.get(key)

    def _drop_unused_prefixes(self, keep: bytes) -> None:
        for key, node in list(self._shared_prefixes.items()):
            if key != keep and node.users == 1:
                del self._shared_prefixes[key]
                self._ready = [other for other in self._ready if other is not node]
                if node.context is not None:
                    self._release(node.context)
