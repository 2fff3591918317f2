import random
from dataclasses import replace

import numpy as np
import pytest
from toy_model import CRASH, HUGE, NAN, ROOMY, ToyRunner, drain, request, run, state, submit

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.plan import BatchPlan, make_plan
from vlmbatch.engine.requests import Attend, Generate, Pool, Request, Score
from vlmbatch.engine.runner import Costs
from vlmbatch.models.ops.native_cache import footprint


def random_requests(seed):
    rng = random.Random(seed)

    def goal():
        answers = tuple(tuple(rng.choices(range(26), k=rng.randint(1, 4))) for _ in range(rng.randint(1, 30)))
        sampled = Generate(rng.randint(1, 30), 0.8, rng.choice([0.7, 1]), rng.randrange(99), logprobs=True)
        penalised = Generate(12, repetition_penalty=1.5, stop=("ab", "z"))
        return rng.choice(
            [
                Generate(rng.randint(1, 30)),
                sampled,
                penalised,
                Score(answers),
                Pool("mean"),
                Pool("last"),
                Attend(),
            ]
        )

    return [
        request(
            [goal() for _ in range(rng.choice([1, 1, 2, 6]))],
            rng.choices(range(1, 26), k=rng.choice([0, 3, 30, 100])),
            image=rng.choice([None, 1, 2, 3, 4]),
            shared_prefix=rng.choice([(), (5,) * 40, (6,) * 50]),
            two_way=seed % 2,
        )
        for _ in range(12)
    ]


def assert_same(found, wanted):
    if isinstance(wanted, list):
        for one, other in zip(found, wanted, strict=True):
            assert_same(one, other)
    elif isinstance(wanted, np.ndarray):
        assert np.allclose(found, wanted, atol=1e-6)
    else:
        assert (found.text, found.tokens, found.finish_reason) == (
            wanted.text,
            wanted.tokens,
            wanted.finish_reason,
        )


@pytest.mark.parametrize("seed", range(24))
def test_every_branch_gets_what_it_would_alone_under_any_plan(seed):
    rng = random.Random(seed)
    alone = [
        [run([Request([branch], one.visuals)])[0][0] for branch in one.branches]
        for one in random_requests(seed)
    ]
    plan = BatchPlan(
        rng.choice([1, 3, 16]),
        rng.choice([7, 32, 500]),
        rng.choice([1, 4]),
        rng.choice([200, 400, 9000]),
        5,
    )
    runner = ToyRunner(is_lazy=seed % 3 == 0)
    if seed % 6 == 0:
        runner.costs, plan = replace(runner.costs, footprint=footprint), replace(plan, whole_prompts=True)
    assert_same(run(random_requests(seed), plan, runner), alone)
    assert len(runner.live) <= 2, "only the shared prefixes stay in the cache"


def test_scores_are_the_models_log_probabilities():
    [[[scores]]] = run([request([Score(((4, 5),))], text=(7,))])
    wanted = [
        logits[token] - np.log(np.exp(logits).sum())
        for logits, token in [(state([7, 1]), 4), (state([7, 1, 4]), 5)]
    ]
    assert np.allclose(scores, wanted, atol=1e-6)


def test_no_work_is_done_twice():
    runner, shared_prefix = ToyRunner(), (5,) * 40
    run(
        [request([Score(((1,), (2,)))] * 2, (row + 1,) * 20, row % 2, shared_prefix) for row in range(6)],
        runner=runner,
    )
    assert runner.encoded == ["image 0", "image 1"]
    assert sum(map(sum, runner.steps)) == 40 + 6 * (9 + 20 + 1 + 2)
    assert runner.logits_rows == 6 * 2


def test_waiting_rows_join_while_others_decode():
    runner = ToyRunner()
    runner.stop_tokens = frozenset()
    run([request([Generate(limit)]) for limit in (30, 2, 2, 2)], replace(ROOMY, rows=2), runner)
    assert len(runner.steps) == 30 and runner.steps[2] == [1, 4] and max(map(len, runner.steps)) == 2


def test_a_long_prompt_is_prefilled_in_chunks():
    runner = ToyRunner()
    run([request([Generate(1)], (3,) * 99)], replace(ROOMY, step_tokens=32), runner)
    assert runner.steps == [[32], [32], [32], [4]]


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("goal", [Generate(9), Score(((1, 2),)), Pool("last")])
@pytest.mark.parametrize(("token", "kind"), [(CRASH, "model"), (NAN, "model"), (HUGE, "out_of_memory")])
def test_a_row_that_breaks_the_model_fails_alone(token, kind, goal, is_lazy):
    def rows(bad):
        return [request([goal], (token,) if row in bad else (row + 1,), row, (5,) * 40) for row in range(11)]

    found, wanted = run(rows({3, 8}), runner=ToyRunner(is_lazy)), run(rows(set()))
    for row in range(11):
        if row in (3, 8):
            assert found[row].kind == kind
        else:
            assert_same(found[row], wanted[row])


def test_running_out_of_memory_shrinks_the_batch_and_fails_no_row():
    def rows():
        return [request([Generate(5)], (row + 1,) * 100) for row in range(10)]

    assert_same(run(rows(), runner=ToyRunner(most_tokens=70)), run(rows()))


def test_only_the_row_that_cannot_fit_alone_fails():
    small, large = run(
        [request([Generate(5)], (1,) * size) for size in (20, 200)], replace(ROOMY, cached_tokens=100)
    )
    assert small[0].text and large.kind == "out_of_memory" and "206 tokens" in large.message


def test_recurrent_state_counts_against_the_cache():
    runner = ToyRunner()
    runner.costs = replace(runner.costs, sequence=400)
    run([request([Generate(5)]) for _ in range(6)], replace(ROOMY, cached_tokens=1000), runner)
    assert max(map(len, runner.steps)) == 2


def test_branches_hold_their_prefix_once_in_a_cache_of_lanes():
    runner = ToyRunner(is_lazy=True)
    runner.costs = replace(runner.costs, footprint=footprint)
    run([request([Generate(5)] * 6, text=[1] * 200)], replace(ROOMY, cached_tokens=256), runner)
    assert max(map(len, runner.steps)) == 6


def test_a_prefix_is_not_shared_where_its_copy_would_not_fit():
    runner = ToyRunner()
    runner.costs = replace(runner.costs, footprint=footprint)
    [[text]] = run(
        [request([Generate(5)], shared_prefix=(5,) * 200)], replace(ROOMY, cached_tokens=300), runner
    )
    assert text.tokens and runner.steps[0] == [204]


def test_whole_prompts_wait_for_a_step_with_room():
    runner, plan = ToyRunner(), replace(ROOMY, step_tokens=100, whole_prompts=True)
    run([request([Pool("last")], (3,) * length) for length in (59, 59, 29, 149)], plan, runner)
    assert runner.steps == [[60], [60, 30], [100], [50]]


def test_a_cancelled_row_leaves_and_frees_its_cache():
    runner = ToyRunner()
    runner.stop_tokens = frozenset()
    engine = Engine(runner, replace(ROOMY, rows=2))
    running, kept, waiting = (submit(engine, request([Generate(limit)] * 2)) for limit in (900, 5, 900))
    for _ in range(3):
        engine.step()
    assert running.cancel() and waiting.cancel()
    drain(engine)
    assert len(kept.result().results[0].tokens) == 5 and len(runner.steps) < 8 and not runner.live


@pytest.mark.parametrize("cores", [None, 2, 64])
@pytest.mark.parametrize("free", [300 << 20, 2 << 30, 80 << 30])
def test_a_plan_fits_in_the_memory_that_it_is_given(free, cores):
    costs = Costs(cached_token=50_000, step_token=100_000, tile=40 << 20, logits_row=800_000)
    plan = make_plan(costs, free, None, cores)
    step = max(
        plan.step_tokens * costs.step_token, plan.step_tiles * costs.tile, plan.logits_rows * costs.logits_row
    )
    assert (
        step
        + plan.cached_tokens * costs.cached_token
        + plan.waiting_bytes
        + plan.feature_bytes
        + plan.prefill_bytes
        + plan.decode_bytes
        <= free
    )
    assert make_plan(costs, free, 3, cores).rows == 3
