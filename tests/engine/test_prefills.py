"""A row that asks about its media again does not prefill them again."""

import gc
from dataclasses import replace

import pytest
from engine.test_batching import assert_same
from toy_model import CRASH, ROOMY, ToyRunner, drain, request, submit

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.requests import Branch, Generate, Pool, Request, Score

GOALS = [Score(((1, 2), (3,))), Generate(4)]


def asked(engine, visuals, goals, **how):
    """Asks about a row's own visuals, and gives how many tokens fewer than a new row it has prefilled."""
    fresh = Engine(ToyRunner(), ROOMY)
    wanted, one = submit(fresh, request(goals, image=1, **how)), request(goals, image=1, **how)
    branches = [Branch(replace(own.prompt, visuals=visuals), own.goal) for own in one.branches]
    before, found = engine.tokens["prefill"], submit(engine, Request(branches, visuals))
    drain(fresh)
    drain(engine)
    assert_same(found.result(0).results, wanted.result(0).results)
    return fresh.tokens["prefill"] - (engine.tokens["prefill"] - before)


def visuals_to_ask_again():
    visuals = request(GOALS, image=1).visuals
    visuals[0].is_asked_again = True
    return visuals


@pytest.mark.parametrize("step_tokens", [4, 1000])
@pytest.mark.parametrize("state", [0, 6])
@pytest.mark.parametrize("two_way", [False, True])
def test_later_requests_skip_the_media(step_tokens, state, two_way):
    runner, visuals = ToyRunner(is_lazy=two_way), visuals_to_ask_again()
    runner.costs = replace(runner.costs, sequence=state)
    engine = Engine(runner, replace(ROOMY, step_tokens=step_tokens))
    how = {"shared_prefix": (5,) * 40, "two_way": two_way}
    assert asked(engine, visuals, GOALS[:1], **how) == 0
    assert asked(engine, visuals, GOALS, text=(7, 8), **how) == 40 + 8 + two_way
    assert asked(engine, visuals, GOALS[1:], text=(), **how) == 40 + 8 + two_way


def test_another_start_and_a_mean_are_computed_whole():
    engine, visuals = Engine(ToyRunner(), ROOMY), visuals_to_ask_again()
    asked(engine, visuals, GOALS, shared_prefix=(5, 5))
    assert asked(engine, visuals, GOALS, shared_prefix=(5, 6)) == 0
    assert asked(engine, visuals, [Pool("mean")], shared_prefix=(5, 5)) == 0
    assert asked(engine, visuals, GOALS, shared_prefix=(5, 5)) == 2 + 8


def test_copies_stay_within_their_memory_and_go_with_their_rows():
    engine = Engine(ToyRunner(), replace(ROOMY, prefill_bytes=12))
    first, second = visuals_to_ask_again(), visuals_to_ask_again()
    assert [asked(engine, one, GOALS) for one in (first, second, first, second)] == [0, 0, 8, 0]
    del first
    gc.collect()
    assert [asked(engine, second, GOALS) for _ in range(2)] == [0, 8]


def test_no_copy_outlives_a_failed_step():
    engine, visuals = Engine(ToyRunner(), ROOMY), visuals_to_ask_again()
    asked(engine, visuals, GOALS)
    submit(engine, request(GOALS, (CRASH,)))
    drain(engine)
    assert asked(engine, visuals, GOALS) == 0
