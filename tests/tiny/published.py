"""Checkpoints made of a published model's files, with fewer and narrower layers of random weights.

The sizes of heads, patches and vocabularies stay as published. Where the vocabulary is not among the files,
a tokenizer of bytes has the special tokens at their published ids.
"""

import json
import re
import shutil

import mlx.core as mx
import torch
import transformers
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tiny import parts

_LAYERS = 4
_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_TEXT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "hidden_size_per_layer_input": 8}
_VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "out_hidden_size": 64,
    "depth": 3,
    "num_hidden_layers": 2,
}
_VISION |= {"num_heads": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
_LLAMA = {"<|begin_of_text|>": 128000, "<|end_of_text|>": 128001, "<|start_header_id|>": 128006}
_LLAMA |= {"<|end_header_id|>": 128007, "<|eom_id|>": 128008, "<|eot_id|>": 128009}
_LLAMA |= {f"<|reserved_special_token_{number}|>": 128008 + number for number in (69, 70, 71)}


def build(source, folder, dtype=torch.bfloat16):
    """Writes it in transformers' format, from the files in `source`."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.index.json"), copy_function=shutil.copyfile
    )
    folder.chmod(0o700)
    config = {name: one for name, one in _read(source / "config.json").items() if "quantization" not in name}
    (folder / "config.json").write_text(json.dumps(_shrunk(config)))
    if not (folder / "vocab.json").exists():
        _write_tokenizer(source, folder, config)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    for name, tensor in model.state_dict().items():
        if tensor.ndim:
            tensor.copy_(torch.from_numpy(parts.random(name, tensor.shape, 0)))
            # Gemma 4's attention has no scale but this, and would be all or nothing.
            tensor *= 0.1 if config["model_type"] == "gemma4" and "q_norm" in name else 1
        else:
            tensor.fill_(2 if name.endswith("max") else -2)
    model.to(dtype).save_pretrained(folder / "saved")
    (folder / "saved" / parts.WEIGHTS).rename(folder / parts.WEIGHTS)
    return folder


def build_converted(source, folder, twin):
    """Writes a checkpoint that is quantised and sharded as `source` says, and its twin for transformers."""
    from mlx_vlm import utils

    shutil.copytree(
        build(source, twin, torch.float32), folder, ignore=shutil.ignore_patterns("*.safetensors")
    )
    # transformers would take the converter's short settings for the whole, and guess the size of a patch.
    (twin / "processor_config.json").unlink()
    config, index = _read(source / "config.json"), _read(source / "model.safetensors.index.json")
    files = {name: file for name, file in index["weight_map"].items() if _is_kept(name)}
    weights, plain = (
        dict(tree_flatten(utils.load_model(twin).parameters())),
        mx.load(str(twin / parts.WEIGHTS)),
    )
    for layer in (name.removesuffix(".scales") for name in files if name.endswith(".scales")):
        settings = config["quantization"].get(layer, config["quantization"])
        settings = settings["group_size"], settings["bits"]
        packed = mx.quantize(weights[f"{layer}.weight"], *settings)
        weights.update(
            zip((f"{layer}.{part}" for part in ("weight", "scales", "biases")), packed, strict=True)
        )
        theirs = layer.replace("language_model.model", "model.language_model").removeprefix("language_model.")
        plain[f"{theirs}.weight"] = mx.dequantize(*packed, *settings)
    assert weights.keys() == files.keys()
    mx.eval(plain)
    mx.save_safetensors(str(twin / parts.WEIGHTS), plain, {"format": "pt"})
    for file in set(files.values()):
        shard = {name: weights[name] for name in files if files[name] == file}
        mx.save_safetensors(str(folder / file), shard, {"format": "mlx"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(_shrunk(config)))
    return folder


def _is_kept(name):
    found = re.search(r"\.(layers|blocks)\.(\d+)\.", name)
    return not found or int(found[2]) < (_LAYERS if found[1] == "layers" else _VISION["depth"])


def _shrunk(config):
    text, vision = config["text_config"], config["vision_config"]
    for part, sizes in ((text, _TEXT), (vision, _VISION)):
        part.update({name: size for name, size in sizes.items() if name in part})
    text["num_hidden_layers"] = _LAYERS
    if config["model_type"] == "gemma4":
        text |= {"layer_types": text["layer_types"][3:5] * 2, "num_kv_shared_layers": 2}
        config["audio_config"] |= {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 64}
    elif config["model_type"] == "llava":  # mlx-vlm takes the size of a head from the width
        text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    elif "layer_types" in text:
        del text["layer_types"][_LAYERS:]
    if vision.get("deepstack_visual_indexes"):
        vision["deepstack_visual_indexes"] = [0, 1, 2]
    return config


def _write_tokenizer(source, folder, config):
    settings = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    plain = set()
    if config["model_type"] == "llava":
        ids = _LLAMA
    elif config["model_type"] == "gemma4":
        settings = _read(source / "tokenizer_config.json")
        ids = {
            settings[name[:-3]]: one
            for name, one in config.items()
            if name.endswith("token_id") and name[:-3] in settings and name[:3] != "eos"
        }
        ids |= {"<|video|>": config["video_token_id"], "<pad>": 0, "<eos>": 1, "<bos>": 2, "<turn|>": 106}
        others = [one for name, one in settings.items() if name.endswith("_token") and one not in ids]
        ids |= {token: number for number, token in enumerate(others, 3)}
    else:
        settings = _read(source / "tokenizer_config.json")
        added = _read(source.with_name("qwen3.5") / "tokenizer_config.json")["added_tokens_decoder"]
        ids = {token["content"]: int(number) for number, token in added.items()}
        plain = {token["content"] for token in added.values() if not token["special"]}
    pieces = {piece: number for number, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()), 200)}
    made = Tokenizer(models.BPE(pieces | ids, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens([token for token in ids if token not in plain])
    made.add_tokens(sorted(plain))
    if ids is _LLAMA:
        start = settings["bos_token"]
        made.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, ids[start])]
        )
    made.save(str(folder / "tokenizer.json"))
    (folder / "merges.txt").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )


def _read(file):
    return json.loads(file.read_text())
