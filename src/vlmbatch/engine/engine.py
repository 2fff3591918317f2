"""One step: admit rows, encode their media, run all prefill and decode tokens together, read the results."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress

import numpy as np

from vlmbatch.engine.disk_cache import DiskCache
from vlmbatch.engine.features import Encoder
from vlmbatch.engine.plan import Plan
from vlmbatch.engine.readout import Picks, Readout
from vlmbatch.engine.requests import Completion, Tensor
from vlmbatch.engine.runner import Runner, Span
from vlmbatch.engine.scheduler import Scheduler
from vlmbatch.engine.tree import Job, Node
from vlmbatch.errors import RowError, describe

_MEMORY_WORDS = (
    "out of memory",
    "insufficient memory",
    "unable to allocate",
    "attempting to allocate",
    "bad_alloc",
)


class Engine:
    def __init__(self, runner: Runner, plan: Plan, disk: DiskCache | None = None) -> None:
        self.runner, self._first_plan = runner, plan
        self.scheduler = Scheduler(plan, runner.release)
        self.encoder = Encoder(runner, disk)
        self.seconds: dict[str, float] = defaultdict(float)
        self.tokens: Counter[str] = Counter()
        self._readout = Readout(runner, self.scheduler)
        self._unread: Picks | None = None  # the last step's tokens, perhaps still being computed
        self._reset()

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.active)

    def add(self, job: Job) -> None:
        room, costs = self.scheduler.plan.cached_tokens, self.runner.costs
        job.add_to_each_sequence(-(-costs.sequence // costs.cached_token))
        if job.least_tokens > room:
            needs = f"its prompt and answer take {job.least_tokens} tokens, and there is room for {room}"
            _resolve(job, RowError("out_of_memory", f"The row does not fit in memory: {needs}."))
            return
        if self.runner.is_lazy:
            job.count_prefix_copies(room)
        self.scheduler.waiting.append(job)

    def step(self) -> None:
        self._drop_cancelled()
        try:
            with np.errstate(all="ignore"):  # a row whose numbers break is told so in its own result
                self._compute()
            self._hand_back()
        except Exception as error:
            self._recover(error.with_traceback(None))

    def _compute(self) -> None:
        scheduler = self.scheduler
        with self._timed("vision"):
            self._admit()
        earlier, self._unread = self._unread, None
        decoding = [node for node in scheduler.running if not (earlier and self._readout.is_last(node))]
        prefilling = scheduler.prefill()
        spans = [self._span(node, None) for node in decoding] + [self._span(*chunk) for chunk in prefilling]
        picks = None
        if spans:
            self.tokens.update(decode=len(decoding), prefill=sum(count for _, count in prefilling), steps=1)
            with self._timed("language"):
                hidden = self.runner.forward(spans, self._last_tokens(decoding, earlier))
            with self._timed("logits"):
                nodes = decoding + [node for node, _ in prefilling]
                picks = self._readout.read(nodes, spans, hidden)
        # On a GPU this step is now queued, so the device works on while the last one's tokens are read.
        if earlier:
            self._readout.settle(earlier)
        if picks and self.runner.is_lazy and not picks.needed_on_host:
            self._unread = picks
        elif picks:
            self._readout.settle(picks)

    def _admit(self) -> None:
        """Rows whose features were cached use up none of the step's tiles, so more may follow them."""
        tiles = self.encoder.tiles
        while self.encoder.tiles == tiles and (jobs := self.scheduler.admit()):
            visuals = [visual for job in jobs for visual in job.request.visuals]
            self.encoder.encode(visuals, self.scheduler.plan)

    def _span(self, node: Node, count: int | None) -> Span:
        if node.context is None:
            node.context = self.runner.fork(node.parent and node.parent.context)
        tokens = None if count is None else node.tokens[node.fed : node.fed + count]
        span = Span(node.context, node.prompt, node.start + node.fed, tokens, 0, node.job)
        node.fed += len(span)
        self._readout.ask_for_outputs(node, span)
        return span

    def _last_tokens(self, nodes: list[Node], unread: Picks | None) -> Tensor | None:
        if not nodes:
            return None
        if unread:
            rows = {node: row for row, node in enumerate(unread.nodes)}
            return unread.tokens[self.runner.xp.array([rows[node] for node in nodes])]
        return self.runner.xp.array([node.generation.tokens[-1] for node in nodes if node.generation])

    def _hand_back(self) -> None:
        for job in list(self.scheduler.active):
            if job.error or not job.nodes:
                outcome = job.error or self._completion(job)
                self.scheduler.remove(job)
                _resolve(job, outcome)

    def _completion(self, job: Job) -> Completion:
        names, features = job.request.features, []
        for visual in job.request.visuals if names else ():
            known = visual.features or {}
            features.append({name: self.runner.to_host(known[name]) for name in names if name in known})
        return Completion(job.results, features)

    def _drop_cancelled(self) -> None:
        for job in [job for job in self.scheduler.waiting if job.future.cancelled()]:
            self.scheduler.waiting.remove(job)
        for job in [job for job in self.scheduler.active if job.future.cancelled()]:
            self.scheduler.remove(job)

    def _recover(self, error: Exception) -> None:
        """Starts the step's rows over, in smaller groups each time, until a failing row is alone."""
        scheduler = self.scheduler
        jobs, plan = scheduler.clear(), scheduler.plan
        if not jobs:
            raise error  # no row can be at fault
        is_memory = isinstance(error, MemoryError) or any(
            word in str(error).lower() for word in _MEMORY_WORDS
        )
        if self.runner.is_lazy or is_memory:
            self.encoder.forget()
        self._reset()
        if is_memory and (len(jobs) > 1 or not plan.is_smallest):
            scheduler.plan = plan.shrunk(len(jobs))
            scheduler.waiting.extendleft(reversed(jobs))
        elif len(jobs) > 1:
            scheduler.retry([jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]])
        elif is_memory:
            # It was this row that was too big, so the others need not go slowly.
            scheduler.plan = self._first_plan
            _resolve(
                jobs[0], RowError("out_of_memory", f"The row does not fit in memory: {describe(error)}.")
            )
        else:
            failure = RowError("model", f"The model failed on this row: {describe(error)}.")
            _resolve(jobs[0], error if isinstance(error, RowError) else failure)

    def _reset(self) -> None:
        self._unread = None
        plan = self.scheduler.plan
        # Scored answers are not reserved for: they are in the cache for their own step only.
        self.runner.reset(plan.cached_tokens + 2 * plan.step_tokens)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start


def _resolve(job: Job, outcome: Completion | RowError) -> None:
    with suppress(InvalidStateError):  # cancelled meanwhile
        if isinstance(outcome, RowError):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
