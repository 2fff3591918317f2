"""Corrects mlx-vlm where it refuses a published checkpoint, or computes otherwise than transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from vlmbatch.models import hub, tied
from vlmbatch.models.patches import Patch, override
from vlmbatch.models.rotary import rope_of

_POOLING_HEAD = "vision_model.head."  # of SigLIP, which LLaVA saves and does not use
_BARE_TOWER = "vision_tower.embeddings."
_TEXT_SETTINGS = ("padding", "padding_side", "add_special_tokens")


def loading_patches() -> list[Patch]:
    """Gives the patches that mlx-vlm's `load` and `load_model` are to run under."""
    from mlx_vlm import utils

    return [
        (utils, "load_config", _config),
        (utils, "sanitize_weights", _weights),
        (utils, "load_model", _model),
        (utils, "load_model_weights", tied.load_with_head),
        (utils, "load_processor", _processor),
    ]


def _config(load: Callable[..., dict[str, Any]], *arguments: Any, **keywords: Any) -> dict[str, Any]:
    config = load(*arguments, **keywords)
    if config.get("model_type") == "llava":
        config["text_config"].pop("rope_scaling", None)  # mlx-vlm refuses Llama 3's, so `_llava` sets it
        if config["vision_config"].get("model_type") == "siglip_vision_model":
            config["vision_config"].setdefault("layer_norm_eps", 1e-6)
    return config


def _weights(sanitize: Callable[..., Any], model: Any, weights: dict[str, mx.array], *more: Any) -> Any:
    if not isinstance(model, nn.Module):  # the class of one of its parts, which come after the whole
        return sanitize(model, weights, *more)
    tied.note_head(model, weights)
    # transformers 5 saves a CLIP or SigLIP tower without the module that used to be around it.
    if "vision_model" in (model.get("vision_tower") or ()) and any(_BARE_TOWER in name for name in weights):
        weights = {
            name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in weights.items()
        }
    if type(model).__module__ == "mlx_vlm.models.llava.llava":
        weights = {name: array for name, array in weights.items() if _POOLING_HEAD not in name}
    # For some models mlx-vlm adds one to the norms' weights, and in bfloat16 that would round them.
    norms = [name for name, array in weights.items() if name.endswith("norm.weight") and array.ndim == 1]
    return sanitize(model, weights | {name: weights[name].astype(mx.float32) for name in norms}, *more)


def _model(load: Callable[..., nn.Module], folder: Path, *arguments: Any, **keywords: Any) -> nn.Module:
    model = load(folder, *arguments, **keywords)
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type == "llava":
        _llava(model, hub.read_config(folder))
    elif model_type == "gemma4":
        override(model.language_model.model, "_make_masks", _gemma4_masks)
    return model


def _llava(model: nn.Module, config: dict[str, Any]) -> None:
    from mlx_vlm.models.rope_utils import initialize_rope

    text, rope = model.config.text_config, rope_of(config["text_config"])
    for layer in model.layers:
        attention, context = layer.self_attn, text.max_position_embeddings
        attention.rope = initialize_rope(attention.rope.dims, rope["rope_theta"], False, rope, context)
    activation = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}.get(tower_activation(config["vision_config"]))
    for layer in model.vision_tower.vision_model.encoder.layers if activation else ():
        layer.mlp.activation_fn = nn.GELU(activation)  # mlx-vlm gives every tower that of CLIP


def tower_activation(vision: dict[str, Any]) -> str:
    """Gives transformers' name for the activation of a CLIP or SigLIP tower with these settings."""
    usual = "quick_gelu" if vision.get("model_type") == "clip_vision_model" else "gelu_pytorch_tanh"
    return str(vision.get("hidden_act", usual))


def _gemma4_masks(
    make: Callable[..., list[Any]], body: nn.Module, x: mx.array, cache: Any, kinds: Any = None
) -> list[Any]:
    """An image's tokens see each other only in the layers that have a window."""
    choices = zip(body.layers, make(body, x, cache, kinds), make(body, x, cache), strict=True)
    return [two_way if layer.self_attn.is_sliding else causal for layer, two_way, causal in choices]


def _processor(load: Callable[..., Any], folder: Path, *arguments: Any, **keywords: Any) -> Any:
    processor, config = load(folder, *arguments, **keywords), hub.read_config(folder)
    if config.get("model_type") == "llava" and hasattr(processor, "image_processor"):
        if (token := config.get("image_token_index")) is not None:
            processor.image_token = processor.tokenizer.convert_ids_to_tokens(token)
        override(processor.image_processor, "preprocess", _without_text_settings)
    return processor


def _without_text_settings(preprocess: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """mlx-vlm hands the tokenizer's settings to LLaVA's image processor too, which refuses them."""
    own = {name: value for name, value in settings.items() if name not in _TEXT_SETTINGS}
    return preprocess(*arguments, **own)
