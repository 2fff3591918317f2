"""Faults of a device that, like Metal, leaves its outputs unwritten and says so later."""

from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest
from toy_model import ROOMY, ToyRunner, drain, request, run, submit

from vlmbatch.cache import CacheTable
from vlmbatch.engine.engine import Engine
from vlmbatch.engine.requests import Generate, Pool, Request, Score
from vlmbatch.engine.service import Service
from vlmbatch.errors import VlmbatchError

METAL = "[METAL] Command buffer execution failed: {}."
OUT_OF_MEMORY = METAL.format("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)")
FAULTS = [
    METAL.format("Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"),
    METAL.format("Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"),
    "[metal::malloc] Resource limit (499000) exceeded.",
    "cudaGraphLaunch(graph_exec, stream_) failed: unspecified launch failure",
    "Cache thrashing is happening, please set the environment variable MLX_CUDA_SDPA_CACHE_SIZE",
]


class FailingRunner(ToyRunner):
    """The launches that `fails` picks by their number give zeros, and the next launch or wait raises."""

    def __init__(self, fails, message=FAULTS[0]):
        super().__init__(is_lazy=True)
        self.fails, self.message, self.launches, self.is_pending = fails, message, 0, False

    def sync(self):
        if self.is_pending:
            self.is_pending = False
            raise RuntimeError(self.message)

    def encode(self, visuals):
        kept = self._launch()
        return [{name: one * kept for name, one in own.items()} for own in super().encode(visuals)]

    def forward(self, chunks, generated):
        return self._launch() * super().forward(chunks, generated)

    def _launch(self):
        self.sync()
        self.is_pending, self.launches = self.fails(self.launches), self.launches + 1
        return int(not self.is_pending)


def rows():
    goals = [Generate(4), Generate(1), Score(((1, 2), (3,))), Pool("last")]
    features_only = Request([], request([], image=9).visuals, ("tokens",))
    return [*(request([goal], image=row % 3) for row, goal in enumerate(goals * 2)), features_only]


def outcomes(runner, plan, disk=None):
    engine = Engine(runner, plan, disk, getattr(runner, "sync", None))
    futures = [submit(engine, one) for one in rows()]
    drain(engine)
    return [repr(future.result(0)) for future in futures]


@pytest.mark.parametrize("message", [FAULTS[0], OUT_OF_MEMORY])
@pytest.mark.parametrize("batch", [1, 3, 16])
def test_nothing_from_before_a_fault_reaches_a_result_or_the_disk(tmp_path, batch, message):
    plan = replace(ROOMY, rows=batch, step_tiles=2)
    wanted = outcomes(sound := FailingRunner(lambda _: False), plan)
    assert sound.launches > 6
    for failing in range(sound.launches):
        with closing(CacheTable("features", "m", tmp_path / str(failing))) as disk:
            assert outcomes(FailingRunner(failing.__eq__, message), plan, disk) == wanted, failing
            assert outcomes(again := ToyRunner(), plan, disk) == wanted and not again.encoded, failing


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_that_passes_fails_no_row_and_is_met_with_smaller_steps(message):
    runner, long = FailingRunner(lambda launch: launch < 4, message), [request([Generate(3)], (7,) * 99)]
    assert run(long, runner=runner, sync=runner.sync) == run(long)
    assert runner.steps[0] == [100] and [62] in runner.steps


@pytest.mark.parametrize("message", [FAULTS[1], OUT_OF_MEMORY])
def test_a_fault_that_persists_stops_the_run_with_one_message(message):
    runner = FailingRunner(lambda _: True, message)
    with closing(Service(lambda: nullcontext(Engine(runner, ROOMY, None, runner.sync)))) as service:
        with pytest.raises(VlmbatchError, match=r"^The GPU keeps failing.*Command buffer.*--device cpu\.$"):
            futures = [service.submit(request([Generate(3)], (row + 1,))) for row in range(20)]
            futures[-1].result(10)
        assert runner.launches < 200


def test_batches_grow_back_after_a_passing_lack_of_memory():
    runner = FailingRunner(lambda launch: launch in (0, 1, 2), OUT_OF_MEMORY)
    engine = Engine(runner, ROOMY, None, runner.sync)
    futures, sizes = [submit(engine, request([Pool("last")])) for _ in range(100)], []
    while engine.is_busy:
        engine.step()
        sizes.append(engine.scheduler.plan.rows)
    assert min(sizes) == 2 and engine.scheduler.plan == ROOMY and len(runner.steps[-2]) == ROOMY.rows
    assert not any(future.exception(0) for future in futures)


def test_a_lasting_limit_is_tried_ever_more_seldom():
    runner = ToyRunner(most_tokens=40)
    results = run([request([Pool("last")]) for _ in range(600)], runner=runner)
    assert all(isinstance(one[0], np.ndarray) for one in results)
    assert 2 < sum(sum(step) > 40 for step in runner.steps) <= 6
