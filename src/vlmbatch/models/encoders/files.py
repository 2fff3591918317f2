"""Reads a checkpoint in transformers' format directly, as importing transformers would take seconds."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vlmbatch.models.hub import read_config, set_cache_keys, weights_identity

if TYPE_CHECKING:
    import mlx.nn as nn
    from tokenizers import Tokenizer

_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_LARGE_TOKENIZER_BYTES = 8 << 20
_CLIP_START, _CLIP_END = "<|startoftext|>", "<|endoftext|>"


@dataclass(frozen=True)
class TowerConfig:
    """The settings of one tower, under transformers' names."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5
    image_size: int = 224
    patch_size: int = 16
    max_position_embeddings: int = 64

    def updated(self, config: dict[str, Any], tower: str) -> TowerConfig:
        saved = (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})
        return replace(self, **{one.name: saved[one.name] for one in fields(self) if one.name in saved})


_SIGLIP = TowerConfig(hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6)
_CLIP_TEXT = TowerConfig(512, 2048, 8, max_position_embeddings=77)
_OWL_TEXT = replace(_CLIP_TEXT, max_position_embeddings=16)
# config.json leaves out the settings that equal transformers' defaults, which are these.
_DEFAULTS = {
    "siglip": (_SIGLIP, _SIGLIP),
    "siglip2": (_SIGLIP, _SIGLIP),
    "clip": (TowerConfig(patch_size=32), _CLIP_TEXT),
    "owlvit": (TowerConfig(image_size=768, patch_size=32), _OWL_TEXT),
    "owlv2": (TowerConfig(image_size=768), _OWL_TEXT),
}


class EncoderFiles:
    """The settings, tokenizer and weights in a model's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, config = folder, read_config(folder)
        self.identity = weights_identity(folder)
        self.model_type: str = config["model_type"]
        self.is_siglip = self.model_type.startswith("siglip")
        vision, text = _DEFAULTS[self.model_type]
        self.vision, self.text = vision.updated(config, "vision"), text.updated(config, "text")
        nested = self._settings("processor_config.json").get("image_processor")
        self.image_processor = nested or json.loads((folder / "preprocessor_config.json").read_bytes())
        self._weight_files = sorted(folder.glob("model*.safetensors"))
        if not self._weight_files:
            raise ValueError("it has no weights in the safetensors format")
        self._tensors = {
            self._short(name): (file, entry)
            for file in self._weight_files
            for name, entry in _header(file).items()
        }

    def shape(self, name: str) -> list[int]:
        return list(self._tensors[name][1]["shape"])

    def rows(self, name: str, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Reads some rows of a tensor as float32. SigLIP 2's whole table of tokens would take 0.8 GB."""
        file, entry = self._tensors[name]
        stored = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}[entry["dtype"]]
        rows = np.array(np.memmap(file, stored, "r", entry["start"], tuple(entry["shape"]) or (1,))[indices])
        if stored is np.uint16:
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32)

    def module(self, prefix: str, dtype: Any = None) -> nn.Module:
        """Builds MLX layers around the weights under a name. They are read only as they are used."""
        import mlx.core as mx
        from mlx.utils import tree_unflatten

        weights = {
            self._short(name).replace("pre_layernorm", "pre_layrnorm"): array  # as CLIP spells it
            for file in self._weight_files
            for name, array in mx.load(str(file)).items()
        }
        own = [
            (name.removeprefix(f"{prefix}."), array.astype(dtype or array.dtype))
            for name, array in weights.items()
            if name.startswith(f"{prefix}.")
        ]
        if not own:
            raise ValueError(f"it has no weights for {prefix}")
        eps = (self.text if prefix.startswith("text") else self.vision).layer_norm_eps
        module = _module(prefix, tree_unflatten(own), eps)
        set_cache_keys(module, f"{self.identity} {prefix}")
        return module

    def tokenizer(self, text: str | None = None) -> Tokenizer:
        """Gives a tokenizer that splits texts at the tower's length, and takes no text for a special token.

        One that is wanted only for `text` may be far quicker to make.
        """
        from tokenizers import Tokenizer

        from vlmbatch.models.encoders.trimmed_tokenizer import trimmed_tokenizer

        file = self._folder / "tokenizer.json"
        if not file.exists():
            tokenizer = _clip_tokenizer(self._folder)
        else:
            trimmed = None if text is None else trimmed_tokenizer(file, self.identity, text)
            tokenizer = trimmed or Tokenizer.from_file(str(file))
        tokenizer.encode_special_tokens = True
        tokenizer.enable_truncation(self.text.max_position_embeddings)
        tokenizer.no_padding()
        if self.is_siglip:  # it was trained on padded texts, and attends to the padding
            pad = self._settings("tokenizer_config.json").get("pad_token", "<pad>")
            pad_id = tokenizer.token_to_id(pad["content"] if isinstance(pad, dict) else pad)
            tokenizer.enable_padding(pad_id=pad_id, length=self.text.max_position_embeddings)
        return tokenizer

    @property
    def has_large_tokenizer(self) -> bool:
        file = self._folder / "tokenizer.json"
        return file.exists() and file.stat().st_size > _LARGE_TOKENIZER_BYTES

    def _settings(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _short(self, name: str) -> str:
        """A detector has its towers under its own name."""
        return name.removeprefix(f"{self.model_type}.")


def _header(file: Path) -> dict[str, dict[str, Any]]:
    """The type, shape and first byte of each tensor in a safetensors file."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if 8 + length > file.stat().st_size:
            raise ValueError(f"{file.name} is damaged")
        entries = json.loads(stream.read(length))
    entries.pop("__metadata__", None)
    return {name: one | {"start": 8 + length + one["data_offsets"][0]} for name, one in entries.items()}


def _module(name: str, weights: Any, eps: float) -> Any:
    import mlx.nn as nn

    if isinstance(weights, list):
        return [_module(name, one, eps) for one in weights]
    if not isinstance(weights, dict):
        return weights
    if "weight" not in weights:
        module = nn.Module()
    elif "norm" in name:
        module = nn.LayerNorm(1, eps)
    else:
        module = nn.Embedding(1, 1) if name == "position_embedding" else nn.Linear(1, 1, bias=False)
        if weights["weight"].ndim == 4:  # a convolution, whose channels come last in MLX
            weights["weight"] = weights["weight"].transpose(0, 2, 3, 1)
    for key, value in weights.items():
        module[key] = _module(key, value, eps)
    return module


def _clip_tokenizer(folder: Path) -> Tokenizer:
    """Older checkpoints have only the vocabulary and the merges."""
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = Tokenizer(models.BPE.from_file(*files, end_of_word_suffix="</w>", unk_token=_CLIP_END))
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False)])
    ends = [(token, tokenizer.token_to_id(token)) for token in (_CLIP_START, _CLIP_END)]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_CLIP_START} $A {_CLIP_END}", special_tokens=ends
    )
    return tokenizer
