"""Gives a model the output layer that its checkpoint means: its embeddings, or a matrix of its own.

Many of mlx-vlm's families allow only one of the two, and some read the wrong level of the config.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from vlmbatch.models.patches import override

Weights = dict[str, mx.array]

_HEAD = "language_model.lm_head."


def note_head(model: nn.Module, weights: Weights) -> None:
    """Keeps the saved output layer aside, before mlx-vlm can drop it or write over it."""
    vars(model)["saved_head"] = _below(weights, "lm_head.") or _below(weights, _HEAD)


def load_with_head(
    load: Callable[..., nn.Module],
    model: nn.Module,
    config: dict[str, Any],
    weights: Weights,
    *arguments: Any,
    **keywords: Any,
) -> nn.Module:
    """Stands in for mlx-vlm's `load_model_weights`."""
    head, language = vars(model).pop("saved_head", {}), model.get("language_model")
    table = _below(weights, "language_model.model.embed_tokens.") or _below(
        weights, "language_model.embed_tokens."
    )
    if language is None or not table:
        return load(model, config, weights, *arguments, **keywords)
    # Where the two levels disagree, the outer one counts, as in transformers.
    levels = (config, config.get("text_config") or {})
    flags = [level["tie_word_embeddings"] for level in levels if "tie_word_embeddings" in level]
    is_own, body = bool(head and flags and not flags[0]), language.get("model", language)
    if adds_head := is_own and "lm_head" not in language:
        language.lm_head = nn.Linear(*body.embed_tokens.weight.shape[::-1], bias=False)
    if not head and (any(flags) or not flags):
        head = _below(weights, _HEAD) or table
    if head:
        weights = {name: one for name, one in weights.items() if not name.startswith((_HEAD, "lm_head."))}
        weights |= {_HEAD + name: one for name, one in head.items() if "lm_head" in language}
    model = load(model, config, weights, *arguments, **keywords)
    body.embed_tokens.is_untied = is_own
    if adds_head:
        override(body.embed_tokens, "as_linear", lambda _, embedding, x: language.lm_head(x))
    return model


def is_untied(embedding: nn.Module) -> bool:
    return getattr(embedding, "is_untied", False)


def _below(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): one for name, one in weights.items() if name.startswith(prefix)}
