"""In a mixed batch, each row's logits are those that transformers gives for the row alone."""

import functools
import json

import mlx.core as mx
import numpy as np
import pytest
import tiny
from models.families.driving import (
    KERNELS,
    PLAIN_TOKENS,
    clip,
    driving,
    long_on_mlx,
    picture,
    plain,
    tone,
    words,
)
from tiny.parts import VOCABULARY, WEIGHTS, WIDTH

from vlmbatch.engine.requests import Attend, Branch, Generate, Score
from vlmbatch.errors import VlmbatchError
from vlmbatch.models import loading

pytest.importorskip("torch")
from models.families.reference import Reference

TOLERANCE = 5e-4  # logits have a spread of about one
WIDE, TALL = picture(1, 150, 50), picture(2, 45, 100)
SYSTEM = "Answer every question in as few words as you can."  # long enough for rows to share its cache
# For each row: the step at which it joins, the length of its answer, its message, and how it is put.
ROWS = {
    "wide": (0, 24, [WIDE, "Say a lot."], {}),
    "red": (0, 3, [plain("red"), words(3)], {}),
    "blue": (0, 3, [plain("blue"), words(3)], {}),
    "small": (0, 5, [picture(3, 64, 64), words(30)], {}),
    "large": (0, 2, [picture(4, 2048, 2048), words(200)], {}),
    "text": (0, 6, ["No picture here."], {}),
    "tall": (14, 6, [TALL, "And this?"], {"answer": "It is"}),
    "two images": (14, 4, ["Is", picture(5, 20, 18), "like", TALL, "?"], {}),
    "video": (20, 4, [clip([61.0, 62.5, 64.0, 65.5, 67.0], 60.0, 67.5), "What happens?"], {}),
    "one frame": (20, 2, [clip([0.0], 0.0, 0.1), "What happens?"], {}),
    "instructed": (24, 3, [plain("red"), "What?"], {"system": SYSTEM}),
    "instructed too": (24, 3, ["Why?"], {"system": SYSTEM}),
}
QUESTIONS, ANSWERS = ("Who?", "Who is it?", "Where is it?"), ((7, 8, 9), (7,), (20, 21), (30, 31))

# These differ from "llava" in nothing that the kernels see.
CASES = [
    pytest.param(name, kernels, marks=long_on_mlx(name, kernels))
    for name in tiny.NAMES
    for kernels in (KERNELS[:1] if name in ("llava_padded", "llava_siglip") else KERNELS)
]


@pytest.fixture(scope="module")
def reference(checkpoint):
    return functools.lru_cache(1)(lambda name: Reference(checkpoint(name)))


def assert_matches(reference, inputs, prompt, text, logits, row):
    assert prompt.tokens.tolist() == inputs["input_ids"][0].tolist(), row
    wanted = reference.logits(inputs, text.tokens[:-1])
    np.testing.assert_allclose(logits, wanted, atol=TOLERANCE, err_msg=row)
    assert text.tokens == np.argmax(np.array(logits)[:, :PLAIN_TOKENS], axis=1).tolist(), row


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_a_mixed_batch_matches_each_row_alone(checkpoint, reference, name, kernels):
    reference = reference(name)
    # PaliGemma has no system turn in transformers.
    rows = {row: own for row, own in ROWS.items() if not (name.startswith("pali") and "system" in own[3])}
    if name in ("idefics3", "llava_next"):  # transformers would cut each frame into tiles
        del rows["video"], rows["one frame"]
    if name.startswith("qwen"):
        rows["all kinds"] = (3, 3, [clip([0.5, 4.0, 7.5, 11.0], 0.0, 14.0), "or", WIDE, "?"], {})
    if name == "gemma4_small":
        rows["sounds"] = (3, 3, [tone(440, 9000), "or", WIDE, "or", tone(900, 2100), "?"], {})
    with driving(checkpoint(name), kernels) as driver:
        assert not driver.notes
        seen = driver.record()
        driver.write_plainly()
        driver.plan(step_tokens=37 if kernels == "tuned" else 53, step_tiles=100)
        prompts = {row: driver.prompt(message, **more) for row, (_, _, message, more) in rows.items()}
        shown = driver.model.preprocess(TALL)
        *asked, scored, probed = (
            driver.model.prompt([shown, text]) for text in (*QUESTIONS, "Is it?", "So?")
        )
        goals = [Branch(prompt, Generate(4)) for prompt in asked]
        tree, futures = driver.add(*goals, Branch(scored, Score(ANSWERS)), Branch(probed, Attend())), {}
        for step in range(25):
            for row, (joins, length, *_) in rows.items():
                if joins == step:
                    futures[row] = driver.add(Branch(prompts[row], Generate(length)))
            driver.engine.step()
        driver.finish()
    for row, (_, length, message, more) in rows.items():
        (text,) = futures[row].result(0).results
        assert len(text.tokens) == length or text.finish_reason == "repetition"
        logits = seen[prompts[row]][: len(text.tokens)]
        assert_matches(reference, reference.inputs(message, **more), prompts[row], text, logits, row)
    assert np.abs(seen[prompts["red"]][0] - seen[prompts["blue"]][0]).max() > 50 * TOLERANCE
    *texts, scores, attention = tree.result(0).results
    for question, prompt, text in zip(QUESTIONS, asked, texts, strict=True):
        assert_matches(reference, reference.inputs([TALL, question]), prompt, text, seen[prompt], question)
    for answer, found in zip(ANSWERS, scores, strict=True):
        logits = reference.logits(reference.inputs([TALL, "Is it?"]), answer[:-1])[:, :PLAIN_TOKENS]
        wanted = logits[range(len(answer)), answer] - np.logaddexp.reduce(logits, axis=1)
        np.testing.assert_allclose(found, wanted, atol=TOLERANCE)
    layers = reference.run(reference.inputs([TALL, "So?"]), output_attentions=True).attentions
    np.testing.assert_allclose(attention, [layer[0, :, -1].numpy() for layer in layers], atol=TOLERANCE)


@pytest.mark.parametrize(
    "name",
    ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "qwen3_vl_moe", "qwen3_5_moe", "gemma4_small", "gemma4_moe"],
)
def test_a_quantised_checkpoint_matches_its_dequantised_weights(tmp_path, name):
    packed, unpacked = (tiny.build(name, tmp_path / form) for form in ("packed", "unpacked"))
    quantise(packed, unpacked)
    reference, message = Reference(unpacked), [picture(6, 40, 30), "What?"]
    for kernels in KERNELS:
        with driving(packed, kernels) as driver:
            seen, prompt = driver.record(), driver.prompt(message)
            driver.write_plainly()
            future = driver.add(Branch(prompt, Generate(3)))
            driver.finish()
        (text,) = future.result(0).results
        assert_matches(reference, reference.inputs(message), prompt, text, seen[prompt], kernels)


@pytest.mark.parametrize("is_batched", [True, False])
def test_float32_is_exact_from_bfloat16_files(tmp_path, monkeypatch, is_batched):
    """mlx-vlm adds one to the weights of Qwen3.5's norms as it reads them."""
    file = str(tiny.build("qwen3_5", tmp_path) / WEIGHTS)
    weights = {name: weight.astype(mx.bfloat16) for name, weight in mx.load(file).items()}
    mx.eval(weights)
    mx.save_safetensors(file, weights, {"format": "pt"})
    if not is_batched:
        monkeypatch.setattr(loading, "family_of", lambda _: None)
    assert_first_logits_match(tmp_path, Reference(tmp_path), ["What is a cat?"])


ONE_OF_EACH = [name for name in tiny.NAMES if name not in ("llava_padded", "llava_siglip", "paligemma2")]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_family_loads_with_tied_and_with_untied_embeddings(tmp_path, monkeypatch, name):
    def swap(files):
        """The other tests have each family one way, and this has it the other."""
        weights, config = files[WEIGHTS], files["config.json"]
        if heads := [key for key in weights if key.endswith("lm_head.weight")]:
            del weights[heads[0]]
        else:
            is_nested = any(key.startswith("language_model.") for key in weights)
            weights["language_model." * is_nested + "lm_head.weight"] = VOCABULARY, WIDTH
        for level in (config, config.get("text_config", {})):
            level["tie_word_embeddings"] = bool(heads)

    reference = Reference(tiny.build(name, tmp_path, edit=swap))
    assert_first_logits_match(tmp_path, reference, [plain("red"), "What?"])
    if name in ("smolvlm", "qwen3_vl", "gemma3", "gemma4_small"):
        monkeypatch.setattr(loading, "family_of", lambda _: None)
        assert_first_logits_match(tmp_path, reference, ["What?"])


def test_a_missing_weight_is_named_and_an_untied_head_is_not_made_up(tmp_path):
    tiny.build("smolvlm", tmp_path, edit=lambda files: files[WEIGHTS].pop("lm_head.weight"))
    with (
        pytest.raises(VlmbatchError, match=r"Missing 1 parameters: \S*lm_head\.weight\.$"),
        driving(tmp_path),
    ):
        pass


def test_the_general_path_lets_gemma_4_see_both_ways_only_in_windows(checkpoint, reference, monkeypatch):
    monkeypatch.setattr(loading, "family_of", lambda _: None)
    assert_first_logits_match(checkpoint("gemma4_moe"), reference("gemma4_moe"), [WIDE, "What?"])


def assert_first_logits_match(folder, reference, message):
    with driving(folder) as driver:
        seen, prompt = driver.record(), driver.prompt(message)
        driver.add(Branch(prompt, Generate(1)))
        driver.finish()
    np.testing.assert_allclose(seen[prompt], reference.logits(reference.inputs(message), []), atol=TOLERANCE)


def quantise(packed, unpacked):
    """Gives one checkpoint four-bit matrices, and its twin the values that they stand for."""
    weights, settings = dict(mx.load(str(packed / WEIGHTS))), {"group_size": 32, "bits": 4}
    codes, values = dict(weights), dict(weights)
    config = json.loads((packed / "config.json").read_text())

    def rounded(layer, weight):
        parts = mx.quantize(weight, **settings)
        codes.update(zip((f"{layer}.{part}" for part in ("weight", "scales", "biases")), parts, strict=True))
        return mx.dequantize(*parts, **settings)

    for name, weight in weights.items():
        if name.endswith(".weight") and weight.ndim == 2 and weight.shape[1] % 32 == 0:
            values[name] = rounded(name.removesuffix(".weight"), weight)
        elif ".experts." in name:  # mlx-vlm's converter gives each projection of them a name of its own
            layer, _, joined = name.partition(".experts.")
            layer += ".experts.switch_glu" if config["model_type"] == "gemma4" else ".switch_mlp"
            axes = (0, 2, 1) if config["model_type"] == "qwen3_vl_moe" else (0, 1, 2)
            names = joined.split("_")[:-1]
            pieces = zip(names, mx.split(codes.pop(name).transpose(axes), len(names), 1), strict=True)
            pieces = [rounded(f"{layer}.{own}_proj", piece) for own, piece in pieces]
            values[name] = mx.concatenate(pieces, 1).transpose(axes)
    if config["model_type"] == "gemma3":  # mlx-vlm's converter writes its tied head out
        tied = [name for name in codes if "embed_tokens" in name]
        codes |= {name.replace("model.embed_tokens", "lm_head"): codes[name] for name in tied}
    mx.eval(codes, values)
    mx.save_safetensors(str(packed / WEIGHTS), codes, {"format": "pt"})
    mx.save_safetensors(str(unpacked / WEIGHTS), values, {"format": "pt"})
    (packed / "config.json").write_text(json.dumps(config | {"quantization": settings}))
