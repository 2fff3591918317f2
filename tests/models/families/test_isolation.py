"""No row's result depends on its neighbours, on their order, or on how its prompt is cut up."""

from itertools import product

import numpy as np
import pytest
from models.families.driving import KERNELS, driving, long_on_mlx, picture, plain, words

from vlmbatch.engine.requests import Branch, Generate
from vlmbatch.errors import RowError


def run(driver, rows, apart=0):
    """Each row's answer. Each joins `apart` steps after the one before."""
    futures = []
    for message, length in rows:
        futures.append(driver.add(Branch(driver.prompt(message), Generate(length, logprobs=True))))
        for _ in range(apart):
            driver.engine.step()
    driver.finish()
    return [future.exception(0) or future.result().results[0] for future in futures]


def assert_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert one.tokens == other.tokens
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kernels", "dtype"),
    [
        *(("gemma3", kernels, "float32") for kernels in KERNELS),
        *(
            pytest.param(name, kernels, "float32", marks=long_on_mlx(name, kernels))
            for name, kernels in product(["qwen3_5", "gemma4_small"], KERNELS)
        ),
        ("smolvlm", "tuned", "int8"),
    ],
)
def test_neighbours_order_and_chunk_size_change_nothing(checkpoint, name, kernels, dtype):
    wide, tall = ([picture(1, 90, 24), "Say a lot."], 8), ([picture(2, 24, 60), words(3)], 4)
    rows = [wide, tall, ([plain("red", (24, 24)), "?"], 3), ([plain("blue", (24, 24)), "?"], 3)]
    with driving(checkpoint(name), kernels, dtype=dtype) as driver:
        driver.write_plainly()
        alone = [run(driver, [row])[0] for row in rows]
        assert_same(run(driver, rows, apart=3), alone)
        assert_same(run(driver, rows[::-1], apart=3), alone[::-1])
        driver.plan(step_tokens=7)
        assert_same(run(driver, rows), alone)
    assert alone[2].logprobs != pytest.approx(alone[3].logprobs, abs=1e-3)


def test_int8_rounds_the_tokens_of_images_and_answers_but_not_a_prompts_text(checkpoint, monkeypatch):
    def logits():
        with driving(checkpoint("smolvlm"), dtype="int8", detail="low") as driver:
            if "int8" in " ".join(driver.notes):
                pytest.skip("this processor has no int8 kernels")
            seen = driver.record()
            driver.write_plainly()
            run(driver, [([words(9)], 2), ([picture(1, 32, 32), "What?"], 1)])
        return [row for rows in seen.values() for row in rows], driver.runner._ops.has_fine_bytes

    (text, answer, image), has_fine_bytes = logits()
    monkeypatch.setattr("vlmbatch.models.families.smolvlm._MOST_COPIED", 0)
    exact_text, exact_answer, exact_image = logits()[0]
    assert np.array_equal(text, exact_text)
    assert np.array_equal(answer, exact_answer) != has_fine_bytes
    assert np.linalg.norm(answer - exact_answer) < 0.05 * np.linalg.norm(exact_answer)
    assert 0 < np.linalg.norm(image - exact_image) < 0.02 * np.linalg.norm(exact_image)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_row_of_nan_spoils_neither_its_neighbours_nor_those_after_it(checkpoint, kernels):
    rows = [([picture(seed, 24, 24), "What?"], 5) for seed in range(3)]
    with driving(checkpoint("qwen3_5"), kernels) as driver:
        driver.write_plainly()
        alone = [run(driver, [row])[0] for row in rows]
        broken = driver.prompt([picture(9, 64, 64), "A longer question than the others."])
        (features,) = driver.runner.encode(broken.visuals)
        broken.visuals[0].features = {"tokens": features["tokens"] * float("nan")}
        future = driver.add(Branch(broken, Generate(5)))
        assert_same(run(driver, rows, apart=2), alone)
    assert isinstance(error := future.exception(0), RowError) and error.kind == "model"
