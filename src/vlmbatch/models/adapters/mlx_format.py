"""Adapters as mlx-vlm's trainer saves them, and as `mlx_vlm.load` attaches them."""

import re
from collections import defaultdict
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_unflatten

from vlmbatch.models.adapters.folding import Change

_BASES = ("linear", "embedding", "original_layer")  # what an adapter's layer calls the one that it wraps
_FACTORS = ("lora_a", "lora_b", "m", "A", "B")


def changes(model: nn.Module, weights: dict[str, Any], config: dict[str, Any]) -> dict[str, Change]:
    if quantisation := config.get("base_quantization"):
        from mlx_vlm.trainer.common.model import _restore_quantization

        _restore_quantization(model, quantisation)  # the adapter has learnt to make up for that rounding
        for name, module in model.named_modules():
            if name in quantisation:
                vars(module)["is_adapted"] = True
    modules, found = dict(model.named_modules()), defaultdict[str, Change](Change)
    for key, array in weights.items():
        name, _, part = key.rpartition(".")
        spellings = [name, re.sub(rf"\.({'|'.join(_BASES)})$", "", name), f"language_model.{name}"]
        name = next((one for one in spellings if one in modules), name)
        if part in _FACTORS and part not in modules.get(name, ()):
            _note(found[name], modules.get(name), part, array, _scale(config))
        else:
            found[name].replaced[part] = array
    return found


def detach(model: nn.Module) -> dict[str, Change]:
    """Takes adapters' layers out of the model, and gives what they stood for."""
    found, bases = defaultdict[str, Change](Change), []
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("mlx_vlm.trainer.peft"):
            base = next(layer[key] for key in _BASES if key in layer)
            bases.append((name, base))
            for part in layer.keys() & _FACTORS:
                _note(found[name], base, part, layer[part], layer.scale)
    if bases:
        model.update_modules(tree_unflatten(bases))
    return found


def _scale(config: dict[str, Any]) -> float:
    if "lora_parameters" in config:
        return float(config["lora_parameters"]["scale"])
    return float(config.get("alpha", 0.1) / config["rank"])  # the older form, with its default


def _note(change: Change, base: Any, part: str, array: Any, scale: float) -> None:
    change.scale, is_first = scale, part in ("lora_a", "A")
    if part == "m":
        change.magnitude = array
    elif isinstance(base, nn.Embedding | nn.QuantizedEmbedding):
        setattr(change, "up" if is_first else "down", array)
    else:  # a linear layer's are stored transposed, and experts' are not
        setattr(change, "down" if is_first else "up", array.T if array.ndim == 2 else array)
