"""A model and its processor, loaded by mlx-vlm."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.models import hub
from vlmbatch.options import ModelOptions

_DEFAULT_CONTEXT = 8192


@dataclass
class Checkpoint:
    model: Any
    processor: Any
    folder: Path | None = None  # None for a model that the caller loaded

    @classmethod
    def load(cls, options: ModelOptions) -> "Checkpoint":
        """The weights are read only as they are used."""
        folder = hub.folder_of(options)
        try:
            model, processor = _mlx_vlm().load(
                str(folder), lazy=True, trust_remote_code=options.trust_remote_code
            )
        except Exception as error:
            hint = "; it may need --trust-remote-code" if "trust_remote_code" in str(error) else ""
            raise VlmbatchError(
                f"The model {options.model} cannot be loaded: {describe(error)}{hint}."
            ) from error
        if not (hasattr(model, "language_model") and hasattr(model, "get_input_embeddings")):
            raise VlmbatchError(f"The model {options.model} is not a vision-language model.")
        return cls(model, processor, folder)

    @classmethod
    def borrow(cls, model: Any, processor: Any) -> "Checkpoint":
        """A copy that shares the caller's weights, and that we may change. Call it on the caller's thread."""
        mx.eval(model.state)  # a lazy array belongs to the thread that made it
        return cls(copy.deepcopy(model), processor)

    @property
    def model_type(self) -> str:
        return str(self.model.config.model_type)

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def stop_tokens(self) -> list[int]:
        criteria = getattr(self.tokenizer, "stopping_criteria", None)
        return list(criteria.eos_token_ids) if criteria else [self.tokenizer.eos_token_id]

    @property
    def context(self) -> int:
        text = getattr(self.model.config, "text_config", None) or self.model.config
        known = self.saved("text_config").get("max_position_embeddings")
        return int(known or getattr(text, "max_position_embeddings", None) or _DEFAULT_CONTEXT)

    def saved(self, part: str) -> dict[str, Any]:
        """A section of config.json as it was written, for the settings that mlx-vlm does not read."""
        return (json.loads((self.folder / "config.json").read_bytes()).get(part) or {}) if self.folder else {}


def _mlx_vlm() -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing, as it should be
    import mlx_vlm

    return mlx_vlm
