"""Keeps all of a loaded checkpoint but its matrices in the cache folder, as an outline.

Importing transformers and mlx-vlm takes most of a short run. An outline records what they made of the
checkpoint: its modules, settings, tokenizer and chat template. With the matrices that the tuned kernels have
cached, a later run builds the same model without either library.
"""

import dataclasses
import json
from types import SimpleNamespace
from typing import Any, NoReturn

import jinja2
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer

from vlmbatch.cache import Fields
from vlmbatch.models.checkpoint import Checkpoint

_WITH_MATRIX = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)
_IMAGE, _TEXT = {"type": "image"}, {"type": "text", "text": "Why?"}
_SAMPLE_CHATS = [
    [{"role": "user", "content": [_TEXT]}],
    [{"role": "system", "content": [_TEXT]}, {"role": "user", "content": [_IMAGE, _TEXT, _IMAGE]}],
]


class MatrixNotCachedError(Exception):
    """A layer's own matrix is needed, and an outline has only its shape."""


class _AbsentMatrix:
    def __init__(self, shape: list[int]) -> None:
        self.shape = tuple(shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise MatrixNotCachedError


class _OutlinedProcessor:
    """Stands in for a processor of transformers and its tokenizer, as far as batched families use them."""

    def __init__(self, outline: Fields) -> None:
        self.image_processor = SimpleNamespace(**outline["image_processor"])
        self.backend_tokenizer = SimpleNamespace(to_str=outline["tokenizer"].tobytes().decode)
        self.added_tokens_decoder = {number: AddedToken(**token) for number, token in outline["added_tokens"]}
        self.stopping_criteria = SimpleNamespace(eos_token_ids=outline["stop_tokens"])
        self.chat_template, self._special_tokens = outline["chat_template"], outline["special_tokens"]
        self.bos_token = self._special_tokens.get("bos_token")
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self._template = environment.from_string(self.chat_template, {"raise_exception": _refuse_chat})

    def convert_tokens_to_ids(self, spelling: str) -> int | None:
        """Looks among the added tokens first, as the whole vocabulary is slow to parse."""
        added = {token.content: number for number, token in self.added_tokens_decoder.items()}
        return added.get(spelling) or Tokenizer.from_str(self.backend_tokenizer.to_str()).token_to_id(
            spelling
        )

    def apply_chat_template(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        return self._template.render(messages=messages, **self._special_tokens, **variables)


def outline_of(checkpoint: Checkpoint) -> Fields | None:
    """Describes a checkpoint whose layers are not yet used up. It gives None if no outline would be exact."""
    processor, tokenizer = checkpoint.processor, checkpoint.tokenizer
    renderer = processor if getattr(processor, "chat_template", None) else tokenizer
    if not (isinstance(renderer.chat_template, str) and hasattr(tokenizer, "backend_tokenizer")):
        return None
    outline: Fields = {
        "config": dataclasses.asdict(checkpoint.model.config),
        "image_processor": json.loads(processor.image_processor.to_json_string()),
        "tokenizer": np.frombuffer(tokenizer.backend_tokenizer.to_str().encode(), np.uint8),
        "added_tokens": [
            (number, one.__getstate__()) for number, one in tokenizer.added_tokens_decoder.items()
        ],
        "special_tokens": dict(tokenizer.special_tokens_map),
        "stop_tokens": checkpoint.stop_tokens,
        "chat_template": renderer.chat_template,
    }
    settings = {"tokenize": False, "add_generation_prompt": True}
    try:  # transformers gives templates some functions and tags of its own
        ours, theirs = (
            [one.apply_chat_template(chat, **settings) for chat in _SAMPLE_CHATS]
            for one in (_OutlinedProcessor(outline), renderer)
        )
    except jinja2.TemplateError:
        return None
    outline["model"] = _describe(checkpoint.model, outline)
    return outline if ours == theirs else None


def restore(outline: Fields) -> tuple[nn.Module, _OutlinedProcessor]:
    """Rebuilds the model and the processor."""
    model, config = _rebuild(outline["model"], outline), outline["config"]
    parts = {name: SimpleNamespace(**config[name]) for name in ("text_config", "vision_config")}
    model.config = SimpleNamespace(**config | parts)
    return model, _OutlinedProcessor(outline)


def _describe(value: Any, arrays: Fields) -> Any:
    """Converts a tree of modules to JSON, and adds its small arrays to `arrays`."""
    if isinstance(value, mx.array):
        name = f"array {len(arrays)}"
        arrays[name] = np.array(value.astype(mx.float32))
        return {"array": name}
    if isinstance(value, list | tuple):
        return [_describe(item, arrays) for item in value]
    if not isinstance(value, nn.Module):
        return value
    children = dict(value)
    if isinstance(value, _WITH_MATRIX):
        children = {"bias": value.get("bias"), "weight": {"shape": value.weight.shape}}
    return {
        "class": next(kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("mlx.nn")),
        "attributes": {name: one for name, one in vars(value).items() if isinstance(one, str | int | float)},
        "children": {name: _describe(child, arrays) for name, child in children.items() if child is not None},
    }


def _rebuild(value: Any, arrays: Fields) -> Any:
    match value:
        case {"array": name}:
            return mx.array(arrays[name])
        case {"shape": shape}:
            return _AbsentMatrix(shape)
        case {"class": name, "attributes": attributes, "children": children}:
            module = dict.__new__(getattr(nn, name))
            nn.Module.__init__(module)
            vars(module).update(attributes)
            dict.update(module, {key: _rebuild(child, arrays) for key, child in children.items()})
            return module
        case list():
            return [_rebuild(item, arrays) for item in value]
    return value


def _refuse_chat(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
