"""A runner whose numbers are a hash of all that a sequence has seen, so any mix-up changes them."""

import zlib
from concurrent.futures import Future
from itertools import islice

import numpy as np

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.plan import BatchPlan
from vlmbatch.engine.requests import Branch, Prompt, Request, Visual
from vlmbatch.engine.runner import Costs
from vlmbatch.engine.scheduler import SequenceGroup

VOCABULARY, STOP, IMAGE = 26, 0, 100
CRASH, NAN, HUGE = 101, 102, 103  # tokens that break the model
ROOMY = BatchPlan(rows=16, step_tokens=1000, step_tiles=8, cached_tokens=100_000)


class ToyRunner:
    xp, costs, stop_tokens = np, Costs(1, 1, 1, 1), frozenset([STOP])
    can_rewind = True

    def __init__(self, is_lazy=False, most_tokens=None):
        self.is_lazy, self.most_tokens = is_lazy, most_tokens
        self.encoded, self.steps, self.logits_rows = [], [], 0

    def text(self, tokens, keep_special):
        return "".join(chr(ord("a") + token) for token in tokens)

    def encode(self, visuals):
        self.encoded += [visual.key for visual in visuals]
        return [
            {"tokens": np.arange(one.tokens) + one.pixels["value"], "pooled": np.ones(2)} for one in visuals
        ]

    def reset(self, cached_tokens):
        self.room, self.live = cached_tokens, {}

    def fork(self, parent):
        context = list(parent or [])
        assert parent is None or id(parent) in self.live
        self.live[id(context)] = context, len(context)
        return context

    def release(self, context):
        del self.live[id(context)]

    def rewind(self, context, count):
        del context[len(context) - count :]

    def copy(self, context, start, stop):
        return context[start:stop]

    def restore(self, chunk, copied):
        chunk.context.extend(copied)

    def forward(self, chunks, generated):
        self.steps.append([chunk.length for chunk in chunks])
        if self.most_tokens and sum(self.steps[-1]) > self.most_tokens:
            raise RuntimeError("[metal::malloc] Attempting to allocate too much")
        generated, hidden = iter([] if generated is None else generated), []
        for chunk in chunks:
            assert len(chunk.context) == chunk.start and id(chunk.context) in self.live
            if (
                chunk.tokens is not None
                and chunk.prompt.sees is not None
                and chunk.start < len(chunk.prompt.sees)
            ):
                assert chunk.prompt.sees[chunk.start + chunk.length - 1] <= chunk.start + chunk.length, (
                    "a block was split"
                )
            own = map(int, islice(generated, chunk.length)) if chunk.tokens is None else self._embed(chunk)
            chunk.context.extend(own)
            if CRASH in chunk.context:
                raise ValueError("the toy crashed")
            if HUGE in chunk.context:
                raise MemoryError
            ends = range(len(chunk.context) - chunk.outputs + 1, len(chunk.context) + 1)
            hidden += [state(chunk.context[:end]) for end in ends]
            if chunk.attention is not None:
                chunk.attention.append(state(chunk.context)[None])
        assert sum(len(context) - inherited for context, inherited in self.live.values()) <= self.room
        for row, capacity in {chunk.row: chunk.capacity for chunk in chunks if chunk.row}.items():
            held = [self.live[id(node.context)] for node in row.nodes if node.context is not None]
            assert (
                sum(len(context) - inherited for context, inherited in held) + row.shared_prefix <= capacity
            )
        return np.array(hidden).reshape(-1, VOCABULARY)

    def logits(self, hidden):
        self.logits_rows += len(hidden)
        return hidden.copy()

    def launch(self, *tensors):
        pass

    def to_host(self, tensor):
        return tensor

    from_host = to_host

    def _embed(self, chunk):
        values = chunk.tokens.copy()
        for visual, places in zip(chunk.prompt.visuals, chunk.prompt.places, strict=True):
            here = (places >= chunk.start) & (places < chunk.start + chunk.length)
            values[places[here] - chunk.start] = 1000 + visual.features["tokens"][here]
        return values.tolist()


def state(seen):
    numbers = np.random.default_rng(zlib.crc32(repr(seen).encode())).standard_normal(VOCABULARY, np.float32)
    return numbers * (np.nan if NAN in seen else 1)


def request(goals, text=(1, 2, 3), image=None, shared_prefix=(), two_way=False):
    """One branch for each goal, each with an ending of its own."""
    visuals = () if image is None else (Visual(f"image {image}", 9, 1.0, {"value": image * 10}),)
    places = tuple(np.arange(9) + len(shared_prefix) for _ in visuals)
    branches = []
    for number, goal in enumerate(goals):
        tokens = np.array(
            [*shared_prefix, *[IMAGE] * 9 * len(visuals), *text, *[number + 1] * (number % 3 + 1)]
        )
        sees = (
            np.where(tokens == IMAGE, len(shared_prefix) + 9, np.arange(len(tokens)) + 1) if two_way else None
        )
        branches.append(
            Branch(Prompt(tokens, visuals, places, sees=sees, shared_prefix=len(shared_prefix)), goal)
        )
    return Request(branches, visuals)


def submit(engine, one) -> Future:
    engine.add(group := SequenceGroup(one))
    return group.future


def drain(engine):
    for _ in range(20_000):
        if not engine.is_busy:
            return
        engine.step()
    raise AssertionError("the engine is stuck")


def run(requests, plan=ROOMY, runner=None, disk=None, sync=None):
    """Each request's results, or its error."""
    engine = Engine(runner or ToyRunner(), plan, disk, sync)
    futures = [submit(engine, one) for one in requests]
    drain(engine)
    return [future.exception(0) or future.result().results for future in futures]


class Guesser:
    """A drafter that knows the answer, and spoils the share `wrong` of its guesses."""

    def __init__(self, tokens, wrong=0.0):
        self.rest, self.wrong, self.rng = [*tokens, STOP, 1, 2], wrong, np.random.default_rng(len(tokens))

    def add(self, token):
        self.rest = self.rest[1:]

    def guess(self, most, least_chance):
        return [token ^ (self.rng.random() < self.wrong) for token in self.rest[:most]]
