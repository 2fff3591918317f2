from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from vlmbatch.engine.generation import Generation, Position, choose
from vlmbatch.engine.requests import Generate

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def write(pieces, **goal):
    """The answer, if the model says these pieces one by one; None if it has not ended."""
    known = list(dict.fromkeys(pieces))
    generation = Generation(
        Generate(**{"max_tokens": 2000} | goal),
        frozenset(),
        lambda tokens, _: "".join(known[t] for t in tokens),
    )
    return next(filter(None, (generation.add(known.index(piece), 0.0) for piece in pieces)), None)


def sampled(xp, probabilities, goals, history=()):
    generations = [Generation(goal, frozenset(), lambda *_: "") for goal in goals]
    for generation in generations:
        generation.tokens += history
    positions = [Position(generation, len(history)) for generation in generations]
    tokens, logprobs, _ = choose(xp, xp.array(np.log(np.float32([probabilities] * len(goals)))), positions)
    return tokens.tolist(), logprobs.tolist()


@pytest.mark.parametrize("cycle", [["!"], [" very"], [" a", " man", " and"], [f" w{n}" for n in range(30)]])
def test_an_answer_that_cycles_is_stopped_and_flagged(cycle):
    answer = write(["There", " is", *cycle * 200])
    assert answer.finish_reason == "repetition" and len(answer.tokens) <= max(52, 2 + 4 * len(cycle))


@pytest.mark.parametrize(
    "row", [["|", " yes", " |", " yes", " |\n"], ["0", ",", "0", ",", "0", "\n"], ["<td>", "-", "</td>"]]
)
def test_a_table_whose_cells_really_repeat_goes_on(row):
    assert write(row * 25) is None
    assert write(row * 300).finish_reason == "repetition"


def test_a_stop_string_across_tokens_is_cut_off_and_never_streamed():
    seen = []
    answer = write(["A", " cat", " EN", "D", " more"], stop=("END",), on_text=seen.append)
    assert (answer.text, answer.finish_reason) == ("A cat", "stop")
    assert seen == ["A", "A cat", "A cat", "A cat"]


def test_the_token_limit_is_exact():
    answer = write(list("abcdef"), max_tokens=4)
    assert (answer.text, answer.finish_reason) == ("abcd", "length")


@pytest.mark.parametrize("xp", [np, mx])
class TestChoosing:
    def test_greedy_takes_the_likeliest_and_gives_its_log_probability(self, xp):
        tokens, logprobs = sampled(xp, [0.2, 0.5, 0.3], [Generate(9, logprobs=True)])
        assert tokens == [1] and logprobs == pytest.approx([np.log(0.5)], abs=1e-6)

    @pytest.mark.parametrize(
        ("temperature", "top_p", "shares"),
        [
            (1, 1, [0.2, 0.5, 0.3]),
            (0.5, 1, [4 / 38, 25 / 38, 9 / 38]),
            (1, 0.7, [0, 5 / 8, 3 / 8]),
            (1, 0.1, [0, 1, 0]),
        ],
    )
    def test_draws_follow_temperature_and_top_p(self, xp, temperature, top_p, shares):
        counts = Counter(
            sampled(xp, [0.2, 0.5, 0.3], [Generate(9, temperature, top_p, seed) for seed in range(10_000)])[0]
        )
        assert [counts[token] / 10_000 for token in range(3)] == pytest.approx(shares, abs=0.02)

    def test_the_penalty_falls_on_tokens_that_were_used(self, xp):
        assert sampled(xp, [0.2, 0.5, 0.3], [Generate(9, repetition_penalty=2), Generate(9)], [1])[0] == [
            2,
            1,
        ]

    @pytest.mark.parametrize("broken", [np.nan, np.inf])
    @pytest.mark.parametrize("logprobs", [False, True])
    def test_broken_logits_are_noticed(self, xp, broken, logprobs):
        assert np.isnan(sampled(xp, [0.2, broken, 0.3], [Generate(9, logprobs=logprobs)])[1][0])
