"""One step: admit rows, encode their media, run all prefill and decode tokens together, read the results."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress

import numpy as np

from vlmbatch.engine.features import DiskCache, Encoder
from vlmbatch.engine.plan import Plan
from vlmbatch.engine.readout import Readout, SampledTokens
from vlmbatch.engine.requests import Completion, Tensor
from vlmbatch.engine.runner import Chunk, Runner
from vlmbatch.engine.scheduler import Node, Scheduler, SequenceGroup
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
        self._unread: SampledTokens | None = None  # the last step's tokens, perhaps still being computed
        self._reset()

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.active)

    def add(self, group: SequenceGroup) -> None:
        room, costs = self.scheduler.plan.cached_tokens, self.runner.costs
        group.add_to_each_sequence(-(-costs.sequence // costs.cached_token))
        if group.least_tokens > room:
            needs = f"its prompt and answer take {group.least_tokens} tokens, and there is room for {room}"
            _resolve(group, RowError("out_of_memory", f"The row does not fit in memory: {needs}."))
            return
        if self.runner.is_lazy:
            group.count_prefix_copies(room)
        self.scheduler.waiting.append(group)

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
        chunks = [self._chunk(node, None) for node in decoding] + [
            self._chunk(*chunk) for chunk in prefilling
        ]
        sampled = None
        if chunks:
            self.tokens.update(decode=len(decoding), prefill=sum(count for _, count in prefilling), steps=1)
            with self._timed("language"):
                hidden = self.runner.forward(chunks, self._last_tokens(decoding, earlier))
            with self._timed("logits"):
                nodes = decoding + [node for node, _ in prefilling]
                sampled = self._readout.read(nodes, chunks, hidden)
        # On a GPU this step is now queued, so the device works on while the last one's tokens are read.
        if earlier:
            self._readout.collect(earlier)
        if sampled and self.runner.is_lazy and not sampled.needed_on_host:
            self._unread = sampled
        elif sampled:
            self._readout.collect(sampled)

    def _admit(self) -> None:
        """Rows whose features were cached use up none of the step's tiles, so more may follow them."""
        tiles = self.encoder.tiles
        while self.encoder.tiles == tiles and (groups := self.scheduler.admit()):
            visuals = [visual for group in groups for visual in group.request.visuals]
            self.encoder.encode(visuals, self.scheduler.plan)

    def _chunk(self, node: Node, count: int | None) -> Chunk:
        if node.context is None:
            node.context = self.runner.fork(node.parent and node.parent.context)
        tokens = None if count is None else node.tokens[node.computed : node.computed + count]
        chunk = Chunk(
            node.context, node.prompt, node.start + node.computed, count or 1, tokens, 0, node.group
        )
        node.computed += chunk.length
        self._readout.ask_for_outputs(node, chunk)
        return chunk

    def _last_tokens(self, nodes: list[Node], unread: SampledTokens | None) -> Tensor | None:
        if not nodes:
            return None
        if unread:
            rows = {node: row for row, node in enumerate(unread.nodes)}
            return unread.tokens[self.runner.xp.array([rows[node] for node in nodes])]
        return self.runner.xp.array([node.generation.tokens[-1] for node in nodes if node.generation])

    def _hand_back(self) -> None:
        for group in list(self.scheduler.active):
            if group.error or not group.nodes:
                outcome = group.error or self._completion(group)
                self.scheduler.remove(group)
                _resolve(group, outcome)

    def _completion(self, group: SequenceGroup) -> Completion:
        names, features = group.request.features, []
        for visual in group.request.visuals if names else ():
            known = visual.features or {}
            features.append({name: self.runner.to_host(known[name]) for name in names if name in known})
        return Completion(group.results, features)

    def _drop_cancelled(self) -> None:
        for group in [group for group in self.scheduler.waiting if group.future.cancelled()]:
            self.scheduler.waiting.remove(group)
        for group in [group for group in self.scheduler.active if group.future.cancelled()]:
            self.scheduler.remove(group)

    def _recover(self, error: Exception) -> None:
        """Starts the step's rows over, in smaller batches each time, until a failing row is alone."""
        scheduler = self.scheduler
        groups, plan = scheduler.clear(), scheduler.plan
        if not groups:
            raise error  # no row can be at fault
        is_memory = isinstance(error, MemoryError) or any(
            word in str(error).lower() for word in _MEMORY_WORDS
        )
        if self.runner.is_lazy or is_memory:
            self.encoder.forget()
        self._reset()
        if is_memory and (len(groups) > 1 or not plan.is_smallest):
            scheduler.plan = plan.shrunk(len(groups))
            scheduler.waiting.extendleft(reversed(groups))
        elif len(groups) > 1:
            scheduler.retry(groups[: len(groups) // 2], groups[len(groups) // 2 :])
        elif is_memory:
            # It was this row that was too big, so the others need not go slowly.
            scheduler.plan = self._first_plan
            _resolve(
                groups[0], RowError("out_of_memory", f"The row does not fit in memory: {describe(error)}.")
            )
        else:
            failure = RowError("model", f"The model failed on this row: {describe(error)}.")
            _resolve(groups[0], error if isinstance(error, RowError) else failure)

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


def _resolve(group: SequenceGroup, outcome: Completion | RowError) -> None:
    with suppress(InvalidStateError):  # cancelled meanwhile
        if isinstance(outcome, RowError):
            group.future.set_exception(outcome)
        else:
            group.future.set_result(outcome)
