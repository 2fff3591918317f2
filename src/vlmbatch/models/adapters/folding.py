"""An adapter's changes, whatever wrote them, and how they enter a model."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np


@dataclass
class Change:
    """To one layer: `weight += scale * up @ down`, and then for DoRA, each row is given its `magnitude`."""

    up: Any = None
    down: Any = None
    scale: float = 1.0
    magnitude: Any = None
    replaced: dict[str, Any] = field(default_factory=dict)  # arrays that were trained whole


def is_adapted(module: nn.Module) -> bool:
    """Tells whether its weights now differ from the checkpoint's."""
    return bool(vars(module).get("is_adapted"))


def fold(model: nn.Module, changes: dict[str, Change], dtype: Any) -> None:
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
            module.weight = mx.array(_adapted(name, module.get("weight"), change), dtype)
        vars(module)["is_adapted"] = True


def _adapted(name: str, weight: Any, change: Change) -> np.ndarray:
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
