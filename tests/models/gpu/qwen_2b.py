"""Builds a checkpoint of Qwen3-VL-2B's shape with random weights.

As a script it prints the model to check a GPU with: the real one, or else one that it builds in a folder.
"""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import mlx.core as mx
from tiny import parts, qwen

LAYERS = 28


def build(folder, is_narrow=False, layers=LAYERS, blocks=24):
    """A narrow one has 1/64 of the widths, and as many tokens for images with a quarter of the edges."""
    scale, patch = (64, 4) if is_narrow else (1, 16)
    heads, dim, vocabulary = (2, 16, parts.VOCABULARY) if is_narrow else (16, 128, 151_936)
    widths = {"WIDTH": 2048 // scale, "VISION_WIDTH": 1024 // scale, "VISION_INNER": 4096 // scale}
    sizes = {"INNER": 6144 // scale, "HEADS": heads, "KEY_HEADS": heads // 2, "VOCABULARY": vocabulary}
    mlp = parts.gated_mlp(widths["WIDTH"], sizes["INNER"])
    with (
        mock.patch.multiple(parts, **widths, **sizes),
        mock.patch.multiple(qwen, **widths, _MERGED=4096 // scale, _DEPTH=blocks),
    ):
        sections = [4, 2, 2] if is_narrow else [24, 20, 20]
        rope = {"rope_type": "default", "mrope_section": sections, "mrope_interleaved": True}
        text = parts.text_config("qwen3_vl_text", layers, head_dim=dim, rope_theta=5e6, rope_scaling=rope)
        mixers = [parts.attention(dim, head_norms=True, key_heads=heads // 2)] * layers
        deep = sorted({blocks * quarter // 4 for quarter in (1, 2, 3)})
        files = qwen._third("qwen3_vl", text, mixers, [mlp] * layers, deep)
    files["config.json"]["vision_config"] |= {"num_heads": max(1, 16 // scale), "patch_size": patch}
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        pixels = {"shortest_edge": (16 * patch) ** 2, "longest_edge": (64 * patch) ** 2}
        files[name] |= {"patch_size": patch, "size": pixels}
    tokenizer = json.loads(files["tokenizer.json"])
    known = tokenizer["model"]["vocab"] | {one["content"]: one["id"] for one in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"] = known | {f"w{number}": number for number in range(len(known), vocabulary)}
    shapes = files.pop(parts.WEIGHTS)
    shapes["model.visual.patch_embed.proj.weight"] = widths["VISION_WIDTH"], 3, 2, patch, patch
    parts.write(Path(folder), files | {"tokenizer.json": tokenizer}, 0)
    mx.random.seed(0)
    weights = {name: _random(name, shape) for name, shape in shapes.items()}
    mx.save_safetensors(str(Path(folder, parts.WEIGHTS)), weights, {"format": "pt"})
    return Path(folder)


def _random(name, shape):
    if len(shape) == 1:
        return mx.full(shape, name.endswith("weight"), mx.bfloat16)
    return mx.random.normal(shape, mx.bfloat16, scale=0.5 / math.sqrt(math.prod(shape[1:])))


if __name__ == "__main__":
    from vlmbatch.errors import VlmbatchError
    from vlmbatch.models import hub, resolve
    from vlmbatch.options import ModelOptions

    try:
        hub.folder_of(resolve.resolve(ModelOptions(resolve.GPU_MODEL)))
        print(resolve.GPU_MODEL)
    except VlmbatchError as error:
        print(error, "Random weights of its size stand in for it.", file=sys.stderr)
        print(sys.argv[1] if Path(sys.argv[1], parts.WEIGHTS).exists() else build(sys.argv[1]))
