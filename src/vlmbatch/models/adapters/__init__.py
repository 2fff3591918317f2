"""LoRA and DoRA adapters, folded into the weights so that they cost nothing at run time."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.models.adapters import mlx_format, peft_format
from vlmbatch.models.adapters.folding import fold, is_adapted
from vlmbatch.models.patches import quiet

__all__ = ["fuse_adapters", "is_adapted"]
_FILES = ("adapters.safetensors", "adapter_model.safetensors", "weights.safetensors")


def fuse_adapters(model: nn.Module, adapter: str | None, arithmetic: str = "float32") -> None:
    """Folds in any adapter that the model was loaded with, and then the one at that path."""
    # Otherwise float32, as a small change would be lost in rounding to 16 bits.
    dtype = getattr(mx, arithmetic) if arithmetic in ("bfloat16", "float16") else mx.float32
    fold(model, mlx_format.detach(model), dtype)
    if not adapter:
        return
    try:
        weights, config = _read(Path(adapter))
        with quiet():
            changes = (peft_format if "peft_type" in config else mlx_format).changes(model, weights, config)
        if not changes:
            raise ValueError("it has no weights")
        fold(model, changes, dtype)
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
