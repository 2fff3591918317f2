"""LoRA adapters as Hugging Face's PEFT saves them, under transformers' names for the layers."""

import itertools
import math
import re
from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from vlmbatch.models.adapters.folding import Change

_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "use_qalora",
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")
_WRAPPERS = {"model", "language_model", "text_model", "llm"}
_TOWERS = {"visual", "vision_model", "vision_tower"}


def changes(model: nn.Module, weights: dict[str, Any], config: dict[str, Any]) -> dict[str, Change]:
    if config["peft_type"] != "LORA":
        raise ValueError(f"it is of the kind {config['peft_type']}, and only LoRA and DoRA are supported")
    if used := [name for name in _UNSUPPORTED if config.get(name)]:
        raise ValueError(f"it uses {used[0]}, so merge it into the model with PEFT")
    if str(start := config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
        raise ValueError(f"{start} changes the base model too, so merge it into the model with PEFT")
    names, found = _Names(model), defaultdict[str, Change](Change)
    for key, array in weights.items():
        theirs, part = _split(key)
        change = found[names.ours(theirs)]
        if array.ndim > 2:  # a convolution's channels come last in MLX
            array = mx.moveaxis(array, 1, -1)
        if part == "lora_A":
            change.down, change.scale = array, _scale(config, theirs, len(array))
        elif part == "lora_B":
            change.up = array.reshape(len(array), -1)
        elif part == "lora_embedding_A":
            change.up, change.scale = array.T, _scale(config, theirs, len(array))
        elif part == "lora_embedding_B":
            change.down = array.T
        elif part == "lora_magnitude_vector":
            change.magnitude = array
        else:
            change.replaced[part] = names.converted(theirs, part, array)
    return found


def _split(key: str) -> tuple[str, str]:
    """Gives a layer's name, and which of its arrays this is."""
    key = re.sub(r"^base_model\.model\.|\.base_layer(?=\.)", "", key)
    name, _, part = re.sub(r"(\.lora_\w+)\.weight$", r"\1", key).rpartition(".")
    return name, part


def _scale(config: dict[str, Any], name: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return float(next(own, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank))


class _Names:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        self._by_stem = defaultdict(list)
        for name in self._modules:
            self._by_stem[_stem(name)].append(name)

    def ours(self, theirs: str) -> str:
        """mlx-vlm renames checkpoints' weights. A loaded model of transformers may wrap them otherwise."""
        renamed = [
            key.removesuffix(".weight") for key in self._sanitised(f"{theirs}.weight", mx.zeros((1, 1)))
        ]
        for name in [*renamed[:1], theirs]:
            if name in self._modules:
                return name
            alike = [one for one in self._by_stem[_stem(name)] if "weight" in self._modules[one]]
            if len(alike) == 1:
                return alike[0]
        return theirs

    def converted(self, theirs: str, part: str, array: Any) -> Any:
        """Gives a norm's weight as mlx-vlm stores it, which for some families is one more."""
        found = self._sanitised(f"{theirs}.{part}", array) if array.ndim == 1 else {}
        return next(iter(found.values()), array)

    def _sanitised(self, key: str, array: Any) -> dict[str, Any]:
        try:
            return dict(self._model.sanitize({key: array}))
        except Exception:  # it has no such method, or one that needs all the weights
            return {}


def _stem(name: str) -> tuple[str, ...]:
    words = ("vision" if word in _TOWERS else word for word in name.split(".") if word not in _WRAPPERS)
    return tuple(word for word, _ in itertools.groupby(words))
