"""Tiny checkpoints with random weights, laid out like the published ones. They need no torch or network."""

import importlib
from pathlib import Path

from tiny.parts import write

_MODULES = {
    "smolvlm": ("smolvlm", "idefics3"),
    "qwen": ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    "gemma": ("gemma3", "paligemma", "paligemma2"),
    "gemma4": ("gemma4_small", "gemma4_moe"),
    "llava": ("llava", "llava_padded", "llava_siglip", "joycaption", "llava_next"),
}
_RECIPES = {name: module for module, names in _MODULES.items() for name in names}
NAMES = tuple(_RECIPES)
DUAL_ENCODERS, DETECTORS = ("siglip", "siglip2", "clip"), ("owlvit", "owlv2")
_RECIPES |= dict.fromkeys(DUAL_ENCODERS + DETECTORS, "encoders")


def build(name, folder, *, seed=0, edit=None) -> Path:
    """Writes it into `folder`. `edit` may change the files first: {name: JSON value or weights}."""
    files = getattr(importlib.import_module(f"tiny.{_RECIPES[name]}"), name)()
    if edit:
        edit(files)
    return write(Path(folder), files, seed)
