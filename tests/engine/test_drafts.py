"""Drafted tokens change the number of passes, and nothing else."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
from toy_model import ROOMY, Guesser, ToyRunner, request, run

from vlmbatch.engine.plan import BatchPlan
from vlmbatch.engine.requests import Generate, Score


class Form:
    """A grammar in which only every fourth token is free."""

    def __init__(self):
        self.length = 0

    def allowed(self, vocabulary, after=()):
        at = self.length + len(after)
        return np.arange(vocabulary) == 1 + at % 7 if at % 4 else np.arange(vocabulary) > 0

    def forced(self):
        return [1 + at % 7 for at in range(self.length, min(self.length + -self.length % 4, 22))]

    def accept(self, token):
        self.length += 1
        return self.length == 23


def random_goal(rng):
    return Generate(
        rng.randint(1, 60),
        rng.choice([0, 0.8]),
        rng.choice([0.7, 1]),
        rng.randrange(99),
        stop=rng.choice([(), ("bc", "zz", "d")]),
        repetition_penalty=rng.choice([1, 1, 1.5]),
        logprobs=True,
        grammar=rng.choice([None, None, Form]),
        is_complete=rng.choice([None, None, lambda text: text.count("e") == 2]),
    )


def plain_runner():
    runner = ToyRunner()
    runner.can_rewind = False
    return runner


def drafted(goal, text, wrong=0.0):
    return replace(goal, drafter=functools.partial(Guesser, text.tokens, wrong))


@pytest.mark.parametrize("seed", range(24))
def test_answers_and_their_streams_are_those_of_plain_decoding(seed):
    rng = random.Random(seed)
    goals = [[random_goal(rng) for _ in range(rng.choice([1, 1, 3]))] for _ in range(6)]

    def results(goals, *how):
        streams = {}
        listened = [
            [replace(goal, on_text=streams.setdefault((row, n), []).append) for n, goal in enumerate(own)]
            for row, own in enumerate(goals)
        ]
        rows = [request([*own, Score(((1, 2, 3),))], (row + 1,) * 9, row) for row, own in enumerate(listened)]
        return [own[:-1] for own in run(rows, *how)], streams

    wanted, streams = results(goals, ROOMY, plain_runner())
    guessing = [
        [rng.choice([goal, *[drafted(goal, text, 0.2)] * 2]) for goal, text in zip(*pair, strict=True)]
        for pair in zip(goals, wanted, strict=True)
    ]
    plan = BatchPlan(rng.choice([1, 3, 16]), rng.choice([7, 32, 500]), 1, rng.choice([100, 9000]), 5)
    runner = ToyRunner(is_lazy=seed % 2)
    assert results(guessing, plan, runner) == (wanted, streams)
    assert not runner.live and max(map(sum, runner.steps)) <= plan.step_tokens + 18


@pytest.mark.parametrize("is_lazy", [False, True])
def test_right_guesses_and_forced_tokens_save_their_passes(is_lazy):
    def steps(goal):
        runner = ToyRunner(is_lazy)
        runner.stop_tokens = frozenset()
        return run([request([goal])], runner=runner)[0][0], [sum(step) for step in runner.steps[1:]]

    text, plain = steps(Generate(41))
    assert plain == [1] * 40
    assert steps(drafted(Generate(41), text)) == (text, [25, 15])
    assert steps(Generate(99, grammar=Form))[1] == [4, 4, 4, 4, 4, 2]


def test_a_loop_ends_at_the_same_token_in_the_middle_of_a_draft():
    def answer(goal):
        runner = ToyRunner()
        runner.logits = lambda hidden: np.tile(np.arange(26, dtype=np.float32), (len(hidden), 1))
        return run([request([goal])], runner=runner)[0][0], len(runner.steps)

    text, passes = answer(Generate(500))
    assert text.finish_reason == "repetition" and passes == 49
    assert answer(Generate(500, drafter=functools.partial(Guesser, [25] * 500))) == (text, 3)
