"""Every batched family writes the same with drafts, forced tokens and a kept prefill as without."""

import functools
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tiny
from models.families.driving import KERNELS, driving, picture, words
from toy_model import Guesser

from vlmbatch.engine.requests import Branch, Generate
from vlmbatch.models.prompter import visuals_of

QUICK = [("smolvlm", "tuned"), ("qwen3_5", "tuned"), ("gemma4_small", "tuned"), ("gemma3", "mlx")]
FAMILIES = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.long])
    for case in product(tiny.NAMES, KERNELS)
    if case[1] == "tuned"
    or case[0] in ("smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_small", "paligemma2")
]
FIELDS = {
    "is_there": {"type": "boolean"},
    "the_count": {"enum": [1000000000000001, 20]},
    "end": {"const": "é"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def answers(driver, rows, can_rewind=True):
    """Gives each row's texts, and the passes that they took. Each row joins two steps after the last."""
    driver.runner.can_rewind, before, futures = can_rewind, driver.engine.tokens["steps"], []
    for branches in rows:
        futures.append(driver.add(*branches))
        driver.engine.step()
        driver.engine.step()
    driver.finish()
    return [future.result(0).results for future in futures], driver.engine.tokens["steps"] - before


def assert_same(found, wanted, kernels):
    for one, other in zip(sum(found, []), sum(wanted, []), strict=True):  # noqa: RUF017
        assert (one.tokens, one.text, one.finish_reason) == (other.tokens, other.text, other.finish_reason)
        tolerance = 0 if kernels == "tuned" else 1e-4
        np.testing.assert_allclose(one.logprobs, other.logprobs, rtol=0, atol=tolerance)
        np.testing.assert_allclose(one.allowed_logprobs, other.allowed_logprobs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("name", "kernels"), FAMILIES)
def test_drafts_that_are_partly_wrong_change_nothing(checkpoint, name, kernels):
    greedy, drawn = Generate(20, logprobs=True), Generate(14, 1.0, seed=3, logprobs=True)
    with driving(checkpoint(name), kernels, detail="low") as driver:
        driver.write_plainly()
        shown = driver.model.preprocess(picture(1, 40, 24))
        first, second, third = (driver.model.prompt([shown, words(count)]) for count in (2, 3, 4))
        rows = [
            [Branch(first, greedy), Branch(second, drawn)],
            [Branch(third, drawn)],
            [Branch(first, drawn)],
        ]
        wanted, plain_passes = answers(driver, rows)
        guessing = [
            [
                Branch(one.prompt, replace(one.goal, drafter=functools.partial(Guesser, text.tokens, 0.25)))
                for one, text in zip(branches, texts, strict=True)
            ]
            for branches, texts in zip(rows[:2], wanted, strict=False)
        ]
        assert_same(answers(driver, [*guessing, rows[2]])[0], wanted, kernels)
        found, passes = answers(driver, guessing[:1])
    assert_same(found, wanted[:1], kernels)
    assert passes <= plain_passes / 2


@pytest.mark.parametrize(
    ("name", "kernels"), [("smolvlm", "tuned"), ("qwen3_5", "tuned"), ("smolvlm", "mlx")]
)
def test_the_tokens_that_a_schema_forces_take_no_passes(checkpoint, name, kernels):
    with driving(checkpoint(name), kernels) as driver:
        prompt = driver.prompt([words(3)])
        goals = [
            Generate(limit, heat, logprobs=True, schema=SCHEMA) for limit, heat in ((99, 0), (99, 2), (7, 0))
        ]
        rows = [[Branch(prompt, driver.model.fitted(prompt, goal)) for goal in goals]]
        wanted, plain_passes = answers(driver, rows, can_rewind=False)
        found, passes = answers(driver, rows)
    assert_same(found, wanted, kernels)
    assert [text.finish_reason for text in found[0]] == ["stop", "stop", "length"]
    assert plain_passes > 40 and passes <= 9


def test_int8_is_the_same_bit_for_bit(checkpoint):
    with driving(checkpoint("smolvlm"), dtype="int8") as driver:
        driver.write_plainly()
        prompt, goal = driver.prompt([picture(1, 40, 24), "What?"]), Generate(30, 1.0, logprobs=True)
        wanted, _ = answers(driver, [[Branch(prompt, goal)]])
        goal = replace(goal, drafter=functools.partial(Guesser, wanted[0][0].tokens, 0.1))
        assert_same(answers(driver, [[Branch(prompt, goal)]])[0], wanted, "tuned")


PAGE = """Notes on the harbour
The pilot boat leaves the quay at dawn, and meets each ship
a mile beyond the breakwater. In fog it waits for the horn.
Berth Depth Length
North 12.5 310
South 9.0 180"""
TAGGED = """<title><loc_12><loc_30>Notes on the harbour</title>
<text><loc_12><loc_44>The  pilot  boat  leaves  the  quay  at  dawn,  and  meets  each  ship  a  mile  \
beyond  the  breakwater.  In  fog  it  waits  for  the  horn.</text>
<fcel>Berth<fcel>Depth<fcel>Length<nl><fcel>North<fcel>12.5<fcel>310<nl>"""
REORDERED = """| Berth | Depth | Length |
| North | 12.5 | 310 |
| South | 9.0 | 180 |

# Notes on the harbour

The **pilot** boat leaves the quai at dawn, and meets each ship a mile beyond the breakwater. In fog it \
waits."""


@pytest.fixture(scope="module")
def model(checkpoint):
    with driving(checkpoint("smolvlm")) as driver:
        return driver.model


def replay(model, known, answer):
    """Gives the passes and the wrong guesses for each token, if the model writes `answer`."""
    drafter = model.fitted(model.prompt(["?"]), Generate(9, known_text=known)).drafter()
    tokens = list(model.answer_after("\n", answer))
    total, passes, wrong = len(tokens), 0, 0
    while tokens:
        draft, passes = drafter.guess(24, 0.3), passes + 1
        while tokens:
            drafter.add(token := tokens.pop(0))
            if draft[:1] != [token]:
                break
            draft.pop(0)
        wrong += len(draft)
    return passes / total, wrong / total


@pytest.mark.parametrize("answer", [TAGGED, REORDERED], ids=["tags", "markdown"])
def test_a_text_is_followed_through_markup_misreadings_and_another_order(model, answer):
    assert replay(model, PAGE, answer)[0] < 0.5 < replay(model, "Something else entirely.", answer)[0]


@pytest.mark.parametrize("known", [PAGE, " ", "<image>\ud800<end_of_utterance>", "日本語" * 9])
def test_a_text_that_does_not_help_is_soon_given_up(model, known):
    noise = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz é日"), 400))
    assert replay(model, known, noise)[1] < 0.2


@pytest.mark.parametrize(("name", "kernels"), FAMILIES)
def test_a_second_request_from_the_kept_prefill_gives_the_same(checkpoint, name, kernels):
    with driving(checkpoint(name), kernels, detail="low") as driver:
        driver.write_plainly()
        found, prefilled = [], []
        for is_asked_again in (False, True):
            media = [driver.model.preprocess(picture(seed, 40, 24)) for seed in (1, 2)]
            for visual in visuals_of(media):
                visual.is_asked_again = is_asked_again
            for counts in ([2], [3, 4]):
                before, goal = driver.engine.tokens["prefill"], Generate(3, logprobs=True)
                prompts = [
                    [driver.model.prompt([one, words(n)], "Be brief. " * 4) for n in counts] for one in media
                ]
                texts, _ = answers(driver, [[Branch(one, goal) for one in own] for own in prompts])
            found.append(texts)
            prefilled.append(driver.engine.tokens["prefill"] - before)
    assert_same(*found, kernels)
    if not name.startswith("paligemma"):  # its image sees the question
        assert prefilled[0] - prefilled[1] >= sum(visual.tokens - 1 for visual in visuals_of(media))
