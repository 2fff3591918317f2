"""One step: admit rows, encode their media, run all prefill and decode tokens together, read the results."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import InvalidStateError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np

from vlmbatch.cache import CacheTable
from vlmbatch.engine.faults import Backoff, is_device_fault, is_out_of_memory
from vlmbatch.engine.features import Encoder, HostFeatures
from vlmbatch.engine.generation import Generation
from vlmbatch.engine.plan import BatchPlan
from vlmbatch.engine.prefills import Prefills
from vlmbatch.engine.readout import Readout, SampledTokens
from vlmbatch.engine.requests import Completion, Tensor
from vlmbatch.engine.runner import Chunk, Runner
from vlmbatch.engine.scheduler import Node, Scheduler, SequenceGroup
from vlmbatch.errors import RowError, describe

_log = logging.getLogger("vlmbatch")
_LONGEST_DRAFT = 24
_GAIN = 4  # what a right guess saves an answer that runs alone, in the time of wrong guesses


@dataclass(frozen=True, slots=True)
class _Finished:
    """A row that waits to learn that the device was sound while it was computed."""

    group: SequenceGroup
    outcome: Completion | RowError
    unsaved: dict[str, HostFeatures]


class Engine:
    def __init__(
        self,
        runner: Runner,
        plan: BatchPlan,
        disk: CacheTable | None = None,
        sync: Callable[[], None] | None = None,
        on_device: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`sync` waits for a device that reports its faults late, and raises any that it has.

        All work on tensors is done within `on_device`.
        """
        self._on_device = on_device
        self.runner, self._sync, self._backoff = runner, sync, Backoff()
        self.scheduler = Scheduler(plan, runner.release, runner.costs.footprint)
        self.encoder = Encoder(runner, disk, plan.feature_bytes, keeps_pixels=sync is not None)
        self.seconds: dict[str, float] = defaultdict(float)
        self.tokens: Counter[str] = Counter()
        self._readout, self._prefills = Readout(runner, self.scheduler), Prefills(runner)
        self._unread: SampledTokens | None = None  # the last step's tokens, perhaps still being computed
        self._finished: list[_Finished] = []
        self._has_warned = False
        with on_device():
            runner.reset(plan.cached_tokens)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.active or self._finished)

    def add(self, group: SequenceGroup) -> None:
        try:
            group.measure(self.scheduler.plan, self.runner.costs)
        except RowError as error:
            _resolve(group, error)
        else:
            self.scheduler.waiting.append(group)

    def step(self) -> None:
        with self._on_device():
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
        drafted = self._draft([node.generation for node in decoding if node.generation])
        prefilling = scheduler.prefill(drafted)
        chunks = [self._chunk(node, None) for node in decoding]
        chunks += [self._chunk(node, count) for node, count in prefilling]
        sampled = None
        if chunks:
            prefilled = sum(count for _, count in prefilling)
            self.tokens.update(decode=len(decoding), drafted=drafted, prefill=prefilled, steps=1)
            with self._timed("language"):
                hidden = self.runner.forward(chunks, self._last_tokens(decoding, earlier))
                for (node, _), chunk in zip(prefilling, chunks[len(decoding) :], strict=True):
                    self._prefills.keep(node, chunk, scheduler.plan.prefill_bytes)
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
            for group in groups:
                self._prefills.prepare(group)

    def _draft(self, generations: list[Generation]) -> int:
        """Has answers guess their next tokens, and counts them. They take at most half of a step.

        The more answers share a pass, the less each gains by saving one, and the surer a guess must be.
        """
        room = budget = self.scheduler.plan.step_tokens // 2
        for left, generation in zip(range(len(generations), 0, -1), generations, strict=True):
            if self.runner.can_rewind:
                least_chance = len(generations) / (len(generations) + _GAIN)
                generation.make_draft(min(_LONGEST_DRAFT, room // left), least_chance)
                room -= len(generation.draft)
        return budget - room

    def _chunk(self, node: Node, count: int | None) -> Chunk:
        if is_new := node.context is None:
            node.context, node.computed = self.runner.fork(node.parent and node.parent.context), node.skipped
        tokens = None if count is None else node.tokens[node.computed : node.computed + count]
        start, capacity = node.start + node.computed, node.group.capacity if node.group else len(node.tokens)
        length = 1 + len(node.generation.draft) if node.generation else count or 0
        chunk = Chunk(node.context, node.prompt, start, length, tokens, 0, node.group, capacity)
        if is_new and node.skipped:
            self._prefills.restore(node, chunk)
        node.computed += chunk.length
        self._readout.ask_for_outputs(node, chunk)
        return chunk

    def _last_tokens(self, nodes: list[Node], unread: SampledTokens | None) -> Tensor | None:
        if not nodes:
            return None
        if unread:
            rows = {node: row for row, node in enumerate(unread.nodes)}
            return unread.tokens[self.runner.xp.array([rows[node] for node in nodes])]
        generations = (node.generation for node in nodes if node.generation)
        return self.runner.xp.array([token for one in generations for token in (one.tokens[-1], *one.draft)])

    def _hand_back(self) -> None:
        """A row leaves once later work has been read from the device, or the device has been waited for."""
        sound = len(self._finished)
        for group in list(self.scheduler.active):
            if group.error or not group.nodes:
                outcome = group.error or self._completion(group)
                self._finished.append(
                    _Finished(group, outcome, self.encoder.take_unsaved(group.request.visuals))
                )
                self.scheduler.remove(group)
        if self._finished and not (self._sync and self._unread):
            sound = len(self._finished)
            if self._sync:
                self._sync()
        for _ in range(sound):
            one = self._finished.pop(0)
            self.encoder.confirm(one.group.request.visuals, one.unsaved)
            self.scheduler.plan = self._backoff.grow(self.scheduler.plan)
            _resolve(one.group, one.outcome)

    def _completion(self, group: SequenceGroup) -> Completion:
        names, features = group.request.features, []
        for visual in group.request.visuals if names else ():
            known = visual.features or {}
            features.append({name: self.runner.to_host(known[name]) for name in names if name in known})
        lengths = [len(branch.prompt.tokens) for branch in group.request.branches]
        return Completion(group.results, features, lengths)

    def _drop_cancelled(self) -> None:
        for group in [group for group in self.scheduler.waiting if group.future.cancelled()]:
            self.scheduler.waiting.remove(group)
        for group in [group for group in self.scheduler.active if group.future.cancelled()]:
            self.scheduler.remove(group)

    def _recover(self, error: Exception) -> None:
        """Starts all rows in flight over: in smaller steps after a fault of the device, else in halves."""
        scheduler, plan, error = self.scheduler, self.scheduler.plan, self._root_cause(error)
        groups = [*(one.group for one in self._finished), *scheduler.clear()]
        is_memory, is_device = is_out_of_memory(error), is_device_fault(error)
        if not groups and not is_device:
            raise error  # no row can be at fault
        if self._sync or is_memory:
            self.encoder.forget(
                one for group in (*groups, *scheduler.waiting) for one in group.request.visuals
            )
        self._unread, self._finished = None, []
        self._prefills.forget()
        self.runner.reset(plan.cached_tokens)
        if is_device and not self._has_warned:
            _log.warning("The GPU failed (%s); its rows run again, in smaller steps.", describe(error))
            self._has_warned = True
        if (is_memory or is_device) and (len(groups) != 1 or not plan.is_smallest):
            scheduler.plan = self._backoff.shrink(plan, len(groups))
            scheduler.waiting.extendleft(reversed(groups))
        elif len(groups) > 1:
            scheduler.retry(groups[: len(groups) // 2], groups[len(groups) // 2 :])
        else:
            self._fail_alone(groups[0], error)

    def _fail_alone(self, group: SequenceGroup, error: Exception) -> None:
        if is_device_fault(error):
            self._backoff.give_up_if_persistent(error)
        if is_out_of_memory(error):
            # It was this row that was too big, so the others need not go slowly.
            self.scheduler.plan = self._backoff.restore(self.scheduler.plan)
            _resolve(group, RowError("out_of_memory", f"The row does not fit in memory: {describe(error)}."))
        elif is_device_fault(error):
            self.scheduler.waiting.appendleft(group)
        else:
            failure = RowError("model", f"The model failed on this row: {describe(error)}.")
            _resolve(group, error if isinstance(error, RowError) else failure)

    def _root_cause(self, error: Exception) -> Exception:
        """Waits for the work that is queued. A fault of the device explains whatever else went wrong."""
        try:
            if self._sync:
                self._sync()
        except Exception as late:
            return error if is_device_fault(error) else late.with_traceback(None)
        return error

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
