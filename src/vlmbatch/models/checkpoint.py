"""A model and its processor, loaded by mlx-vlm."""

import copy
import inspect
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from vlmbatch.errors import VlmbatchError, describe, option_name
from vlmbatch.models import hub
from vlmbatch.models.patches import patched, quiet
from vlmbatch.models.repairs import loading_patches
from vlmbatch.options import ModelOptions

_DEFAULT_CONTEXT = 8192
_FOREIGN_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "bitsandbytes": "bitsandbytes", "hqq": "HQQ"}


@dataclass
class Checkpoint:
    model: nn.Module
    processor: Any
    folder: Path | None = None  # None for a model that the caller loaded

    @classmethod
    def load(cls, options: ModelOptions) -> "Checkpoint":
        """Loads lazily: the weights are read only as they are used."""
        folder = hub.folder_of(options)
        refused: list[bool] = []

        def refuse(*_: Any, **__: Any) -> NoReturn:
            refused.append(True)
            raise ValueError("it has code of its own")

        try:
            with quiet(), ExitStack() as guards:
                from mlx_vlm import tokenizer_utils, utils
                from transformers import dynamic_module_utils as remote

                # We use no detokenizer of mlx-vlm's, and all but this one go through the whole vocabulary.
                cheapest = tokenizer_utils.NaiveStreamingDetokenizer
                guards.enter_context(patched([(utils, "load_tokenizer", lambda *_, **__: cheapest)]))
                guards.enter_context(patched(loading_patches()))
                if not options.trust_remote_code:  # some of mlx-vlm's processors grant it to themselves
                    entries = ("get_cached_module_file", "get_class_in_module")
                    guards.enter_context(patched((remote, entry, refuse) for entry in entries))
                model, processor = utils.load(
                    str(folder), lazy=True, trust_remote_code=options.trust_remote_code
                )
        except Exception as error:
            if refused or (not options.trust_remote_code and "trust_remote_code" in str(error)):
                needed = option_name("trust_remote_code")
                message = f"The model {options.model} has its own code, which runs only with {needed}."
                raise VlmbatchError(message) from error
            cause = _foreign_quantisation(folder) or describe(error)
            raise VlmbatchError(f"The model {options.model} cannot be loaded: {cause}.") from error
        return cls(_checked(model, f"The model {options.model}"), processor, folder)

    @classmethod
    def borrow(cls, model: nn.Module, processor: Any) -> "Checkpoint":
        """Makes a copy that shares the caller's weights. Call it on the caller's thread."""
        modules = _checked(model, "The model").modules()
        held = [value for module in modules for _, value in tree_flatten([dict(module), vars(module)])]
        # Compiled functions and Metal kernels cannot be copied, and need not be.
        copies = {
            id(one): one
            for one in held
            if callable(one) and not (inspect.ismethod(one) or isinstance(one, dict))
        }
        model, processor = copy.deepcopy((model, processor), copies)
        # A lazy array belongs to the thread that made it.
        mx.eval([one for one in copies.values() if isinstance(one, mx.array)])
        model.eval()
        return cls(model, processor)

    def unread_modules(self) -> dict[str, Any]:
        """Opens the modules again, by name, with their weights still on disk. It gives none on failure."""
        if self.folder is None:
            return {}
        from mlx_vlm import utils

        try:
            with quiet(), patched(loading_patches()):
                return dict(utils.load_model(self.folder, lazy=True).named_modules())
        except Exception:
            logging.getLogger("vlmbatch").debug("The weights cannot be opened again.", exc_info=True)
            return {}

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
        """Gives a section of config.json as it was written, for the settings that mlx-vlm does not read."""
        return (hub.read_config(self.folder).get(part) or {}) if self.folder else {}


def _foreign_quantisation(folder: Path) -> str | None:
    """Names the cause where a checkpoint is quantised for another runtime, and mlx-vlm has failed on it."""
    method = (hub.read_config(folder).get("quantization_config") or {}).get("quant_method")
    if method not in _FOREIGN_METHODS:
        return None
    return (
        f"it is quantised with {_FOREIGN_METHODS[method]}, which MLX cannot read; "
        "use the model that it was made from, or a version that is quantised for MLX"
    )


def _checked(model: nn.Module, subject: str) -> Any:
    if not (hasattr(model, "language_model") and hasattr(model, "get_input_embeddings")):
        raise VlmbatchError(f"{subject} is not a vision-language model.")
    return model
