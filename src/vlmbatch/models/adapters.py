"""LoRA adapters, folded into the weights so that they cost nothing at run time."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from vlmbatch.errors import VlmbatchError, describe


def fuse_adapters(model: Any, adapter: str | None) -> None:
    """Folds in the adapter at that path, and any that the model was loaded with."""
    if adapter:
        from mlx_vlm.trainer.peft.utils import apply_lora_layers

        try:
            apply_lora_layers(model, adapter)
        except Exception as error:
            raise VlmbatchError(f"The adapter {adapter} cannot be applied: {describe(error)}.") from error
    adapted = [(name, module) for name, module in model.named_modules() if "lora_a" in module]
    for _, module in adapted:
        module.set_dtype(mx.float32)  # a small change would be lost in rounding to 16 bits
    if adapted:
        model.update_modules(
            tree_unflatten([(name, module.fuse(dequantize=True)) for name, module in adapted])
        )
