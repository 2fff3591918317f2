"""An adapter gives the logits of a checkpoint whose weights were merged by hand."""

import functools
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
import numpy as np
import pytest
from mlx_vlm.trainer.peft.utils import get_peft_model, save_adapter
from models.general.driving import assert_greedy, complete, noise, open_session, show, stock, write
from safetensors.numpy import load_file, save_file

from vlmbatch.engine.requests import Branch, Score
from vlmbatch.errors import VlmbatchError

pytestmark = pytest.mark.usefixtures("uncompiled")
QUERY = "model.text_model.layers.1.self_attn.q_proj"
CONV = "model.vision_model.embeddings.patch_embedding"
TABLE, NORM = "model.text_model.embed_tokens", "model.text_model.norm.weight"
TARGETS = (QUERY, "model.vision_model.encoder.layers.0.mlp.fc1", "lm_head", CONV, TABLE)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 8


@functools.cache
def logits(folder, detail="low", **options):
    with open_session(folder, detail=detail, **options) as session:
        prompt = session.prompter.prompt([show(session, noise(0)), "What?"])
        return np.concatenate(complete(session, Branch(prompt, Score(tuple((n,) for n in range(256)))))[0])


def save_peft(folder, weights, **config):
    folder.mkdir()
    save_file(
        {f"base_model.model.{key}": one for key, one in weights.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config)
    )
    return str(folder)


def pair(name, inputs=64, outputs=64):
    return {f"{name}.lora_A.weight": random(4, inputs), f"{name}.lora_B.weight": random(outputs, 4)}


def merged(base, folder, weights):
    shutil.copytree(base, folder)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("config", "batched"),
    [
        ({}, True),
        ({}, False),
        ({"use_dora": True}, True),
        ({"use_rslora": True, "alpha_pattern": {"q_proj": 2}}, True),
    ],
)
def test_peft(checkpoint, tmp_path, config, batched):
    base = checkpoint("smolvlm")
    weights, adapter = load_file(base / "model.safetensors"), {}
    for name in TARGETS[: 4 if "use_dora" in config else 5]:
        weight = weights[f"{name}.weight"]
        up, down = random(len(weight), 4), random(4, *weight.shape[1:])
        if name == TABLE:
            adapter |= {f"{name}.lora_embedding_A": up.T.copy(), f"{name}.lora_embedding_B": down.T.copy()}
        else:
            adapter[f"{name}.lora_A.weight"] = down
            adapter[f"{name}.lora_B.weight"] = up[..., None, None] if name == CONV else up
        scale = (1 if name == QUERY else 4) if "use_rslora" in config else 2
        rows = weight.reshape(len(weight), -1) + scale * up @ down.reshape(4, -1)
        if "use_dora" in config:
            magnitude = adapter[f"{name}.lora_magnitude_vector"] = 1 + random(len(weight))
            rows *= (magnitude / np.linalg.norm(rows, axis=1))[:, None]
        weights[f"{name}.weight"] = rows.reshape(weight.shape)
    adapter[NORM] = weights[NORM] = weights[NORM][::-1].copy()  # one of `modules_to_save`
    found = logits(base, batched=batched, adapter=save_peft(tmp_path / "lora", adapter, **config))
    np.testing.assert_allclose(
        found, logits(merged(base, tmp_path / "merged", weights), batched=batched), atol=1e-4
    )
    assert np.abs(found - logits(base, batched=True)).max() > 0.1


@pytest.mark.parametrize(
    "theirs", ["model.language_model.layers", "language_model.model.layers", "model.layers"]
)
def test_peft_names_of_every_version_of_transformers(checkpoint, tmp_path, theirs):
    base = checkpoint("qwen3_vl_moe")
    adapter = pair(f"{theirs}.0.self_attn.o_proj") | pair("model.visual.blocks.1.attn.proj", 32, 32)
    weights = load_file(base / "model.safetensors")
    for name, width in (
        ("language_model.model.layers.0.self_attn.o_proj", 64),
        ("vision_tower.blocks.1.attn.proj", 32),
    ):
        weights[f"{name}.weight"] += 2 * random(width, 4) @ random(4, width)
    found = logits(base, "high", adapter=save_peft(tmp_path / "lora", adapter))
    np.testing.assert_allclose(found, logits(merged(base, tmp_path / "merged", weights), "high"), atol=1e-4)


def trained(folder, is_quantised=False, **form):
    """A model with mlx-vlm's own adapter layers on it, which do something."""
    model, processor = mlx_vlm.load(str(folder))
    if is_quantised:
        nn.quantize(model.language_model, 32, 4)
    get_peft_model(model, rank=4, alpha=8, dropout=0, verbose=False, **form)
    for _, layer in model.named_modules():
        for key in layer.keys() & {"lora_b", "B", "m"}:
            layer[key] = layer[key] + mx.array(random(*layer[key].shape))
    return model, processor


@pytest.mark.parametrize(
    ("form", "batched"),
    [
        ({}, True),
        ({"use_dora": True}, False),
        ({"legacy": True}, True),
        ({"is_quantised": True}, False),
        ({"is_quantised": True, "use_dora": True}, True),
    ],
)
def test_mlx_vlm_adapters_from_a_folder_and_on_a_loaded_model(checkpoint, tmp_path, form, batched):
    base, (model, processor) = checkpoint("smolvlm"), trained(checkpoint("smolvlm"), **form)
    save_adapter(model, tmp_path / "adapters.safetensors")
    plain = mlx_vlm.load(str(base))
    if "is_quantised" in form:
        nn.quantize(plain[0].language_model, 32, 4)
    wanted = stock((model, processor), "Say it.")
    assert np.abs(wanted - stock(plain, "Say it.")).max() > 0.1
    for settings in ({"loaded": plain, "adapter": str(tmp_path)}, {"loaded": (model, processor)}):
        with open_session(None, batched=batched, **settings) as session:
            assert_greedy(write(session, ["Say it."]), wanted)
    np.testing.assert_array_equal(stock((model, processor), "Say it."), wanted)


@pytest.mark.parametrize(
    ("weights", "config", "words"),
    [
        (pair(QUERY, 96), {}, "for another model, as its .*q_proj is 64×96 and this model's is 64×64"),
        (pair(QUERY.replace("1", "7")), {}, "the model has no layer .*layers.7.self_attn.q_proj"),
        ({f"{QUERY}.lora_A.weight": random(4, 64)}, {}, "do not make a pair"),
        ({f"{QUERY}.ia3_l": random(64)}, {}, "the model has no weight .*ia3_l"),
        ({key: one * np.nan for key, one in pair(QUERY).items()}, {}, "not finite"),
        ({}, {}, "it has no weights"),
        (pair(QUERY), {"peft_type": "IA3"}, "only LoRA and DoRA"),
        (pair(QUERY), {"init_lora_weights": "pissa_niter_4"}, "changes the base model too"),
    ],
)
def test_an_adapter_that_does_not_fit(checkpoint, tmp_path, weights, config, words):
    adapter = save_peft(tmp_path / "lora", weights, **config)
    with pytest.raises(VlmbatchError, match=rf"^The adapter \S+lora cannot be applied: .*{words}[^\n]*\.$"):
        open_session(checkpoint("smolvlm"), batched=True, adapter=adapter)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("adapter_config.json", None, "no adapter_config.json"),
        ("adapter_config.json", "{", "not a JSON object"),
        ("adapter_config.json", '{"peft_type": "LORA"}', "it lacks 'lora_alpha'"),
        ("adapter_model.safetensors", None, "neither adapters.safetensors nor"),
        ("adapter_model.safetensors", "version https://git-lfs", "not a whole safetensors file"),
    ],
)
def test_a_damaged_adapter(checkpoint, tmp_path, name, content, words):
    adapter, file = save_peft(tmp_path / "lora", pair(QUERY)), tmp_path / "lora" / name
    file.write_text(content) if content else file.unlink()
    with pytest.raises(VlmbatchError, match=words):
        open_session(checkpoint("smolvlm"), batched=True, adapter=adapter)


def test_an_mlx_vlm_adapter_of_another_model(checkpoint, tmp_path):
    save_adapter(trained(checkpoint("florence2"))[0], tmp_path / "adapters.safetensors")
    with pytest.raises(VlmbatchError, match="the model has no layer"):
        open_session(checkpoint("smolvlm"), adapter=str(tmp_path))
