"""Folds LoRA and DoRA adapters into a model's weights, so that they cost nothing at run time."""

import itertools
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.models.patches import quiet

_FILES = ("adapters.safetensors", "adapter_model.safetensors", "weights.safetensors")
_BASES = ("linear", "embedding", "original_layer")  # what an adapter's layer calls the one that it wraps
_FACTORS = ("lora_a", "lora_b", "m", "A", "B")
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


def fuse_adapters(model: nn.Module, adapter: str | None) -> None:
    """Folds in any adapter that the model was loaded with, and then the one at that path."""
    _fold(model, _detach(model))
    if not adapter:
        return
    try:
        weights, config = _read(Path(adapter))
        with quiet():
            changes = (_peft_changes if "peft_type" in config else _mlx_changes)(model, weights, config)
        if not changes:
            raise ValueError("it has no weights")
        _fold(model, changes)
    except MemoryError:
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else describe(error)
        raise VlmbatchError(f"The adapter {adapter} cannot be applied: {reason}.") from error


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """`path` is the adapter's folder, or its weights."""
    file = path if path.is_file() else next((path / name for name in _FILES if (path / name).is_file()), None)
    if file is None:
        raise ValueError(f"it has neither {_FILES[0]} nor {_FILES[1]}")
    try:
        config = json.loads(file.with_name("adapter_config.json").read_bytes())
    except FileNotFoundError:
        raise ValueError("there is no adapter_config.json beside its weights") from None
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise ValueError("its adapter_config.json is not a JSON object")
    try:
        return mx.load(str(file), format="safetensors"), config
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{file.name} is not a whole safetensors file") from error


@dataclass
class WeightChange:
    """To one layer: `weight += scale * up @ down`, and then for DoRA, each row is given its `magnitude`."""

    up: Any = None
    down: Any = None
    scale: float = 1.0
    magnitude: Any = None
    replaced: dict[str, Any] = field(default_factory=dict)  # arrays that were trained whole


def is_adapted(module: nn.Module) -> bool:
    """Tells whether its weights now differ from the checkpoint's."""
    return bool(vars(module).get("is_adapted"))


def _fold(model: nn.Module, changes: dict[str, WeightChange]) -> None:
    modules = dict(model.named_modules())
    for name, change in changes.items():
        if name not in modules:
            raise ValueError(f"the model has no layer {name}")
        module = modules[name]
        if "weight" in change.replaced and change.replaced["weight"].dtype != mx.uint32:
            _dequantise(module)
        for key, array in change.replaced.items():
            if not isinstance(module.get(key), mx.array):
                raise ValueError(f"the model has no weight {name}.{key}")
            _require_shape(f"{name}.{key}", array.shape, module[key].shape)
            module[key] = array
        if change.up is not None or change.down is not None or change.magnitude is not None:
            _dequantise(module)
            # In float32, as a small change would be lost in rounding to 16 bits.
            module.weight = mx.array(_adapted(name, module.get("weight"), change), mx.float32)
        vars(module)["is_adapted"] = True


def _adapted(name: str, weight: Any, change: WeightChange) -> np.ndarray:
    # In numpy, as MLX would take minutes over these products on a Linux CPU.
    if weight is None:
        raise ValueError(f"the model's {name} is not a layer with a weight")
    if (
        change.up is None
        or change.down is None
        or change.up.shape[-1] != change.down.shape[max(0, change.up.ndim - 2)]
    ):
        raise ValueError(f"its two matrices for {name} do not make a pair")
    up, down = _host(change.up), _host(change.down)
    delta = np.tensordot(up, down, 1) if up.ndim == 2 else up @ down  # a convolution's taps, or experts
    _require_shape(name, delta.shape, weight.shape)
    delta *= change.scale
    delta += _host(weight)
    if change.magnitude is not None:
        _require_shape(name, (change.magnitude.size,), weight.shape[:1])
        rows = delta.reshape(len(delta), -1)
        rows *= _host(change.magnitude).reshape(-1, 1) / np.linalg.norm(rows, axis=1, keepdims=True)
    if not np.isfinite(delta).all():
        raise ValueError(f"its numbers for {name} are not finite")
    return np.asarray(delta)


def _dequantise(module: nn.Module) -> None:
    """Quantising again would round much of the change away."""
    from mlx_vlm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

    if "scales" not in module:
        return
    plain = {
        nn.QuantizedLinear: nn.Linear,
        nn.QuantizedEmbedding: nn.Embedding,
        QuantizedSwitchLinear: SwitchLinear,
    }
    if type(module) not in plain:
        raise ValueError(f"the model's {type(module).__name__} layers cannot be adapted")
    scales, biases = module.pop("scales"), module.pop("biases", None)
    if module.mode == "affine":
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    settings = {name: vars(module).pop(name) for name in ("group_size", "bits", "mode")}
    module.weight = mx.dequantize(module.weight, scales, biases, **settings)
    module.__class__ = plain[type(module)]


def _require_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if tuple(found) != tuple(wanted):
        sizes = ["×".join(map(str, shape)) for shape in (found, wanted)]
        raise ValueError(
            f"it is for another model, as its {name} is {sizes[0]} and this model's is {sizes[1]}"
        )


def _host(array: Any) -> np.ndarray:
    return np.asarray(array.astype(mx.float32))


def _mlx_changes(
    model: nn.Module, weights: dict[str, Any], config: dict[str, Any]
) -> dict[str, WeightChange]:
    """Reads an adapter as the trainer of mlx-vlm saves it."""
    if quantisation := config.get("base_quantization"):
        from mlx_vlm.trainer.common.model import _restore_quantization

        _restore_quantization(model, quantisation)  # the adapter has learnt to make up for that rounding
        for name, module in model.named_modules():
            if name in quantisation:
                vars(module)["is_adapted"] = True
    modules, found = dict(model.named_modules()), defaultdict[str, WeightChange](WeightChange)
    for key, array in weights.items():
        name, _, part = key.rpartition(".")
        spellings = [name, re.sub(rf"\.({'|'.join(_BASES)})$", "", name), f"language_model.{name}"]
        name = next((one for one in spellings if one in modules), name)
        if part in _FACTORS and part not in modules.get(name, ()):
            _note(found[name], modules.get(name), part, array, _mlx_scale(config))
        else:
            found[name].replaced[part] = array
    return found


def _detach(model: nn.Module) -> dict[str, WeightChange]:
    """Takes adapters' layers out of the model, and gives what they stood for."""
    found, bases = defaultdict[str, WeightChange](WeightChange), []
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("mlx_vlm.trainer.peft"):
            base = next(layer[key] for key in _BASES if key in layer)
            bases.append((name, base))
            for part in layer.keys() & _FACTORS:
                _note(found[name], base, part, layer[part], layer.scale)
    if bases:
        model.update_modules(tree_unflatten(bases))
    return found


def _mlx_scale(config: dict[str, Any]) -> float:
    if "lora_parameters" in config:
        return float(config["lora_parameters"]["scale"])
    return float(config.get("alpha", 0.1) / config["rank"])  # the older form, with its default


def _note(change: WeightChange, base: Any, part: str, array: Any, scale: float) -> None:
    change.scale, is_first = scale, part in ("lora_a", "A")
    if part == "m":
        change.magnitude = array
    elif isinstance(base, nn.Embedding | nn.QuantizedEmbedding):
        setattr(change, "up" if is_first else "down", array)
    else:  # a linear layer's are stored transposed, and experts' are not
        setattr(change, "down" if is_first else "up", array.T if array.ndim == 2 else array)


def _peft_changes(
    model: nn.Module, weights: dict[str, Any], config: dict[str, Any]
) -> dict[str, WeightChange]:
    """Reads an adapter as PEFT saves it, under the names that transformers gives the layers."""
    if config["peft_type"] != "LORA":
        raise ValueError(f"it is of the kind {config['peft_type']}, and only LoRA and DoRA are supported")
    if used := [name for name in _UNSUPPORTED if config.get(name)]:
        raise ValueError(f"it uses {used[0]}, so merge it into the model with PEFT")
    if str(start := config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
        raise ValueError(f"{start} changes the base model too, so merge it into the model with PEFT")
    names, found = _Names(model), defaultdict[str, WeightChange](WeightChange)
    for key, array in weights.items():
        theirs, part = _split(key)
        change = found[names.ours(theirs)]
        if array.ndim > 2:  # a convolution's channels come last in MLX
            array = mx.moveaxis(array, 1, -1)
        if part == "lora_A":
            change.down, change.scale = array, _peft_scale(config, theirs, len(array))
        elif part == "lora_B":
            change.up = array.reshape(len(array), -1)
        elif part == "lora_embedding_A":
            change.up, change.scale = array.T, _peft_scale(config, theirs, len(array))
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


def _peft_scale(config: dict[str, Any], name: str, rank: int) -> float:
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
