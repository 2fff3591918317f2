"""What the MLX path asks of a GPU, counted on MLX's graphs, and what it holds in memory."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from models.gpu.qwen_2b import LAYERS
from toy_model import ToyRunner, submit

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.plan import make_plan
from vlmbatch.engine.requests import Branch, Generate, Prompt, Request, Score, Visual
from vlmbatch.engine.runner import Costs
from vlmbatch.models import devices
from vlmbatch.models.groups import Groups, end_to_end
from vlmbatch.models.ops import Heads
from vlmbatch.models.ops.native import NativeOps
from vlmbatch.models.packed import PackedRunner

HEADS = Heads(1, 1, 2, 1.0)
# Qwen3-VL-2B in bfloat16
WEIGHTS = 4_260_000_000
COSTS = Costs(LAYERS * 2 * 8 * 128 * 2, (8 * 2048 + 3 * 6144) * 4, 48_234_496, 16 * 151_936)


@pytest.fixture(scope="module")
def counts():
    paths = [str(Path(__file__).parents[2]), *sys.path]
    command = [sys.executable, Path(__file__).with_name("graphs.py"), "1", "14"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1]).values()


@pytest.mark.long
def test_a_decode_layer_takes_at_most_20_launches(counts):
    for count in counts:
        assert 19 < count["theirs"]["decode"]["launches"] / LAYERS < 20  # so the count misses nothing
        assert 10 < count["ours"]["decode"]["launches"] / LAYERS <= 15


@pytest.mark.long
def test_prefill_moves_no_more_bytes_than_mlx_vlm(counts):
    for count in counts:
        assert 0.5 < count["ours"]["prefill"]["bytes"] / count["theirs"]["prefill"]["bytes"] <= 1


@pytest.mark.long
def test_no_step_makes_the_host_wait(counts):
    for count in counts:
        assert count["ours"]["prefill"]["waits"] == count["ours"]["decode"]["waits"] == 0
        assert count["theirs"]["prefill"]["waits"] > 0


class Skeleton(ToyRunner):
    """Has the real cache and attention, and no weights. Only the cache is ever computed."""

    fork, stop_tokens = PackedRunner.fork, frozenset()

    def __init__(self):
        super().__init__()
        self.ops, self.most_rows, self.most_tokens = NativeOps(mx.float16), 0, 0
        self.costs = replace(COSTS, footprint=self.ops.footprint)

    def reset(self, cached_tokens):
        assert not self.most_rows, "the engine has recovered from an error"
        self.cache = self.ops.cache([HEADS], cached_tokens)

    def release(self, context):
        self.cache.release(context)

    def encode(self, visuals):
        patches = [4 * visual.tokens for visual in visuals]
        attend = lambda qkv, members: self.ops.attend_within(qkv, len(members), HEADS)  # noqa: E731
        Groups(mx, end_to_end(patches)).map(attend, mx.zeros((sum(patches), 3, 2)))
        return [{} for _ in visuals]

    def forward(self, chunks, generated):
        length = sum(chunk.length for chunk in chunks)
        self.cache.begin(chunks)
        qkv, turns = mx.zeros((length, 3, 2), mx.float16), mx.zeros((length, 1), mx.float16)
        self.cache.attend(0, HEADS, qkv, turns, turns, None)
        mx.eval(held := self.cache.state())
        self.most_tokens = max(self.most_tokens, sum(array.size for array in held) // 4)
        self.most_rows = max(self.most_rows, len({chunk.row for chunk in chunks}))
        return np.random.default_rng(length).random((sum(chunk.outputs for chunk in chunks), 26))


def photo(number, tokens, goals, shared_prefix=0):
    visual = Visual(str(number), tokens, tokens / 256, {})
    prompts = [np.array([*[0] * (shared_prefix + tokens + 21), branch]) for branch in range(len(goals))]
    branches = [
        Branch(Prompt(one, shared_prefix=shared_prefix), goal)
        for one, goal in zip(prompts, goals, strict=True)
    ]
    return Request(branches, (visual,))


def complete(requests, free):
    engine = Engine(runner := Skeleton(), make_plan(runner.costs, free, None, None))
    futures = [submit(engine, one) for one in requests]
    while engine.is_busy:
        engine.step()
    assert not any(future.exception(0) for future in futures)
    assert runner.most_tokens <= engine.scheduler.plan.cached_tokens
    return runner


@pytest.mark.long
def test_photos_of_random_sizes_need_few_shapes_of_attention(monkeypatch):
    shapes, attention, rng = set(), mx.fast.scaled_dot_product_attention, np.random.default_rng(0)

    def noted(queries, keys, values, **settings):
        shapes.add((queries.shape, keys.shape, type(settings["mask"])))
        return attention(queries, keys, values, **settings)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noted)
    sizes = rng.integers(6, 33, (5000, 2)).prod(axis=1).tolist()  # up to a megapixel, in tokens
    complete((photo(n, tokens, [Generate(2 + n % 9)]) for n, tokens in enumerate(sizes)), 70 << 30)
    assert 50 < len(shapes) <= 200


@pytest.mark.parametrize("free", [1400 << 20, 7 << 30])
def test_the_cache_stays_within_its_plan_whatever_the_rows(free):
    rng = np.random.default_rng(0)
    goals = [[Generate(3)], [Generate(9)] * 3, [Score(((1, 2, 3),) * 40), Generate(2)]]
    sizes = rng.choice([1, 30, 300, 1000, 1900, 3500], 90).tolist()
    rows = [
        photo(n, size, goals[rng.integers(3)], int(rng.choice([0, 0, 400]))) for n, size in enumerate(sizes)
    ]
    assert complete(rows, free).most_tokens > 0.8 * make_plan(COSTS, free, None, None).cached_tokens


@pytest.mark.parametrize(
    ("working_set", "rows"), [(5_730_000_000, 4), (11_450_000_000, 16)], ids=["8 GB", "16 GB"]
)
def test_a_small_mac_batches_phone_photos_however_little_is_called_available(monkeypatch, working_set, rows):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(devices.machine, "memory_limit", lambda: 400_000_000)
    monkeypatch.setattr(mx, "device_info", lambda _: {"max_recommended_working_set_size": working_set})
    monkeypatch.setattr(mx, "get_active_memory", lambda: WEIGHTS)
    photos = [photo(number, 972, [Generate(64)]) for number in range(24)]  # at `--detail medium`
    assert complete(photos, devices.free_memory("gpu", None)).most_rows >= rows
