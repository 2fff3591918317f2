"""The families on the configs, chat templates and processor settings that their makers publish."""

import numpy as np
import pytest
from models.families.driving import clip, driving, picture, tone

from vlmbatch.engine.requests import Branch, Generate
from vlmbatch.models import loading

pytest.importorskip("torch")
from models.families.reference import Reference
from tiny import published

pytestmark = pytest.mark.long
SYSTEM = "Be brief."
# For each folder: the tokens that must end an answer, and how a prompt with SYSTEM begins and ends.
QWEN = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
MODELS = {
    "qwen3-vl": ({151643, 151645}, QWEN, "assistant\n"),
    "qwen3.5": ({248044, 248046}, QWEN, "assistant\n<think>\n\n</think>\n\n"),
    "qwen3.8-mlx": ({248044, 248046}, QWEN, "assistant\n<think>\n\n</think>\n\n"),
    "gemma4": ({1, 50, 106}, f"<bos><|turn>system\n{SYSTEM}<turn|>\n", "<|turn>model\n"),
    "joycaption": ({128001, 128009}, "<|begin_of_text|><|start_header_id|>system", "<|end_header_id|>\n\n"),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, shared_data, tmp_path_factory):
    """Gives a model's name, its folder, and transformers' reading of it."""
    source, folder = shared_data / "checkpoints" / request.param, tmp_path_factory.mktemp("published")
    if request.param.endswith("mlx"):
        ours, theirs = published.build_converted(source, folder / "ours", folder / "twin"), folder / "twin"
    else:
        ours = theirs = published.build(source, folder / "ours")
    return request.param, ours, Reference(theirs)


def assert_rows_match(driver, model, rows):
    name, _, reference = model
    stops, start, end = MODELS[name]
    seen, prompts = driver.record(), [driver.prompt(message, system=SYSTEM) for message in rows]
    futures = [driver.add(Branch(prompt, Generate(2))) for prompt in prompts]
    driver.finish()
    assert stops <= driver.runner.stop_tokens
    for message, prompt, future in zip(rows, prompts, futures, strict=True):
        text, inputs = driver.model.vocabulary.decode(prompt.tokens, True), reference.inputs(message, SYSTEM)
        assert text.startswith(start) and text.endswith(end)
        assert prompt.tokens.tolist() == inputs["input_ids"][0].tolist()
        wanted = reference.logits(inputs, future.result(0).results[0].tokens[:1])
        np.testing.assert_allclose(seen[prompt][:2], wanted, atol=5e-4)


def test_a_mixed_batch_matches_transformers(model):
    name, folder, _ = model
    rows = [[picture(1, 330, 200), "What?"], ["No picture here."]]
    rows += [[clip([0.5, 61.5], 0.0, 62.0, (96, 64)), "What happens?"]] * (name in ("qwen3-vl", "gemma4"))
    rows += [["What is this?", tone(440, 4000)]] * (name == "gemma4")
    with driving(folder) as driver:
        assert not driver.notes
        assert_rows_match(driver, model, rows)


@pytest.mark.parametrize("model", ["gemma4", "joycaption"], indirect=True)
def test_the_general_path_matches_transformers_too(model, monkeypatch):
    monkeypatch.setattr(loading, "family_of", lambda _: None)
    name, folder, _ = model
    with driving(folder) as driver:
        assert_rows_match(driver, model, [["What?"] if name == "gemma4" else [picture(1, 330, 200), "What?"]])
