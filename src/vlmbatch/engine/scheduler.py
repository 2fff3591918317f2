"""Decides what each step computes. It holds no tensors."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable

from vlmbatch.engine.plan import Plan
from vlmbatch.engine.runner import Context
from vlmbatch.engine.tree import Job, Node


class Scheduler:
    """A job waits, is admitted with the cache it needs reserved, and leaves when all its nodes are done."""

    def __init__(self, plan: Plan, release: Callable[[Context], None]) -> None:
        self.plan = plan
        self.waiting: deque[Job] = deque()
        self.active: list[Job] = []
        self.running: list[Node] = []  # generating
        self._ready: list[Node] = []  # to be prefilled
        self._openings: dict[bytes, Node] = {}
        self._release = release
        self._cohorts = itertools.count(1)

    def admit(self) -> list[Job]:
        admitted: list[Job] = []
        tiles, backlog = 0.0, sum(len(node.tokens) - node.fed for node in self._ready)
        while self.waiting and len(self.active) < self.plan.rows and backlog < self.plan.step_tokens:
            job = self.waiting[0]
            tiles += job.tiles
            if (admitted and tiles > self.plan.step_tiles) or not self._reserve(job):
                break
            admitted.append(self.waiting.popleft())
            self.active.append(job)
            opening = self._opening(job)
            first = job.plant(opening)
            backlog += sum(len(node.tokens) for node in first)
            if opening is None:
                self._ready += first
            elif opening.is_fed:
                self.fed(opening)
        return admitted

    def prefill(self) -> list[tuple[Node, int]]:
        """The nodes to prefill in this step, each with its number of tokens."""
        chosen, budget = [], self.plan.step_tokens
        for node in self._ready:
            if budget <= 0:
                break
            if node.fed == 0 and not self._make_room(node):
                continue
            count = len(node.tokens) - node.fed
            if count > budget and node.answer is None:
                at = node.start + node.fed
                count = node.prompt.cut_after(at + budget) - at
            chosen.append((node, count))
            budget -= count
        return chosen

    def fed(self, node: Node) -> None:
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
            if current.users or current.job is None:
                return
            self._release(current.context)
            current.job.nodes.remove(current)
            current.job.room += self._own_room(current)
            current = current.parent

    def remove(self, job: Job) -> None:
        """Takes out a job, finished or not."""
        self.active.remove(job)
        self._ready = [node for node in self._ready if node.job is not job]
        self.running = [node for node in self.running if node.job is not job]
        for node in sorted(job.nodes, key=lambda node: -node.start):
            if node.context is not None:
                self._release(node.context)
            if node.parent and node.parent.job is None:
                node.parent.users -= 1
                node.parent.waiting = [other for other in node.parent.waiting if other is not node]
        job.nodes = set()

    def clear(self) -> list[Job]:
        """Forgets everything that was begun, and gives the jobs that were active."""
        jobs, self.active, self.running, self._ready, self._openings = self.active, [], [], [], {}
        for job in jobs:
            job.nodes = set()
        return jobs

    def retry(self, groups: Iterable[list[Job]]) -> None:
        """Runs each group again, first and apart from all other jobs."""
        for group in reversed(list(groups)):
            cohort = next(self._cohorts)
            for job in reversed(group):
                job.cohort = cohort
                self.waiting.appendleft(job)

    def _reserve(self, job: Job) -> bool:
        if self.active and self.active[0].cohort != job.cohort:
            return False
        wanted = min(job.common + sum(job.needs), self.plan.cached_tokens)
        self._drop_unused_openings(keep=self._opening_key(job))
        # An opening is counted once, and not again for each job that shares it.
        openings = {key: len(node.tokens) for key, node in self._openings.items()}
        openings[self._opening_key(job)] = job.opening
        used = sum(other.reserved for other in self.active) + sum(openings.values())
        job.reserved, job.room = wanted - job.opening, wanted - job.common
        return used + job.reserved <= self.plan.cached_tokens

    def _make_room(self, node: Node) -> bool:
        """Whether a node may start. Only a job too big to run all at once ever has to wait."""
        job, need = node.job, self._own_room(node)
        if job is None or need == 0:
            return True
        if need > job.room:
            return False
        job.room -= need
        return True

    def _own_room(self, node: Node) -> int:
        """Scored answers need none: they are gone after their step, which the plan allows for."""
        if node.job is None or node.branch is None or node.answer is not None:
            return 0
        return node.job.needs[node.branch]

    def _opening_key(self, job: Job) -> bytes:
        return job.request.branches[0].prompt.tokens[: job.opening].tobytes() if job.opening else b""

    def _opening(self, job: Job) -> Node | None:
        key = self._opening_key(job)
        if key and key not in self._openings:
            prompt = job.request.branches[0].prompt
            self._openings[key] = Node(None, None, prompt, 0, prompt.tokens[: job.opening])
            self._ready.append(self._openings[key])
        return self._openings.get(key)

    def _drop_unused_openings(self, keep: bytes) -> None:
        for key, node in list(self._openings.items()):
            if key != keep and node.users == 1:
                del self._openings[key]
                self._ready = [other for other in self._ready if other is not node]
                if node.context is not None:
                    self._release(node.context)
