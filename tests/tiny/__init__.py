"""Tiny checkpoints with random weights, laid out like the published ones. They need no torch or network."""

import importlib
from pathlib import Path

from tiny.parts import write

_RECIPES = {"smolvlm": "smolvlm:smolvlm", "idefics3": "smolvlm:idefics3"}
NAMES = tuple(_RECIPES)


def build(name, folder, *, seed=0, edit=None) -> Path:
    """Writes the checkpoint into `folder`. `edit` may change the files first: {name: JSON value or weights}."""
    module, recipe = _RECIPES[name].split(":")
    files = getattr(importlib.import_module(f"tiny.{module}"), recipe)()
    if edit:
        edit(files)
    return write(Path(folder), files, seed)
