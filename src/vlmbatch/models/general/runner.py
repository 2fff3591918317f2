"""The runner for any model. It takes a step's chunks in turn."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.engine.runner import Chunk, Costs
from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.general.network import Network, NetworkOutput, SequenceState
from vlmbatch.models.general.processing import RawMedia
from vlmbatch.models.general.prompter import GeneralPrompter
from vlmbatch.options import ModelOptions

_TILE_BYTES = 256 << 20  # a guess: nothing tells what a tower needs


def open_general(
    checkpoint: Checkpoint, options: ModelOptions, arithmetic: str | None
) -> tuple[GeneralPrompter, "GeneralRunner"]:
    """`arithmetic` is that of the tuned CPU kernels; with None, MLX's own run."""
    from mlx_vlm.generate.diffusion import is_diffusion_model

    if is_diffusion_model(checkpoint.model):
        raise VlmbatchError(f"The model {options.model} writes by diffusion, which vlmbatch cannot run.")
    if arithmetic:
        from vlmbatch.models.general.routing import route

        network = Network(checkpoint.model, route(checkpoint, arithmetic))
    else:
        mx.eval(checkpoint.model.parameters())
        network = Network(checkpoint.model, nullcontext)
    prompter = GeneralPrompter(checkpoint, options.detail, network.width, network.hidden_width)
    is_wide = arithmetic is not None or options.dtype == "float32"
    return prompter, GeneralRunner(network, prompter, itemsize=4 if is_wide else 2)


@dataclass(eq=False)
class _Handle:
    parent: "_Handle | None"
    sequence: SequenceState | None = None


@dataclass(frozen=True)
class _LazyFeature:
    """Features that are computed only if they are fetched, as most rows do not want them."""

    compute: Callable[[], np.ndarray]
    nbytes: int


class GeneralRunner:
    xp: Any = np
    is_lazy = can_rewind = False

    def __init__(self, network: Network, prompter: GeneralPrompter, itemsize: int) -> None:
        self._network, self._prompter = network, prompter
        self.text, self.stop_tokens = prompter.vocabulary.answer, prompter.vocabulary.stop_tokens
        self.costs = _costs(network, itemsize)

    def encode(self, visuals: Sequence[Visual]) -> list[Features]:
        """The model looks at its media when it reads the prompt."""
        wholes = [(visual.pixels or {})["whole"] for visual in visuals]
        return [
            {"pooled": _LazyFeature(functools.cache(functools.partial(self._pooled, whole)), whole.nbytes)}
            if self._network.width
            else {}
            for whole in wholes
        ]

    def fork(self, parent: _Handle | None) -> _Handle:
        return _Handle(parent)

    def release(self, context: _Handle) -> None:
        context.sequence = None

    def _cannot_edit(self, *_: object, **__: object) -> NoReturn:
        """The engine never asks: it drafts nothing here, and cuts no prompt."""
        raise TypeError("its cache is mlx-vlm's own")

    rewind = copy = restore = _cannot_edit

    def reset(self, cached_tokens: int) -> None:
        for call in self._network.tower_calls:
            call.forget()

    def forward(self, chunks: Sequence[Chunk], generated: Tensor | None) -> Tensor:
        tokens, rows = iter([] if generated is None else generated.tolist()), []
        for chunk in chunks:
            if chunk.attention is not None:
                raise RowError("unsupported", "This model's attention cannot be read.")
            if chunk.tokens is None:
                rows += self._network.feed(chunk.context.sequence, [next(tokens)])
            elif chunk.start:
                # Nothing goes on from a scored answer, so one copy of the cache lives at a time.
                rows += self._network.feed(chunk.context.parent.sequence.fork(), chunk.tokens.tolist())
            else:
                rows += self._read_prompt(chunk)
        return _Rows(rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return np.stack([output.logits for output in hidden.outputs])

    def launch(self, *tensors: Tensor) -> None:
        """Everything is computed already."""

    def to_host(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, _Rows):
            return np.stack([output.hidden[-1] for output in tensor.outputs])
        return tensor.compute() if isinstance(tensor, _LazyFeature) else tensor

    def from_host(self, array: np.ndarray) -> Tensor:
        return array

    def _read_prompt(self, chunk: Chunk) -> list[NetworkOutput]:
        network, inputs, is_pooled = self._network, chunk.prompt.inputs or {}, chunk.outputs > 1
        sequence = chunk.context.sequence = network.new()
        outputs = [network.prefill(sequence, inputs, is_pooled)]
        if sequence.length >= (context := self._prompter.context):
            raise RowError(
                "too_large", f"The prompt has {sequence.length} tokens, and the model reads {context}."
            )
        outputs += network.feed(sequence, chunk.prompt.tokens[inputs["input_ids"].values.size :].tolist())
        if not is_pooled:
            return outputs[-1:] * chunk.outputs
        # The engine takes the mean over the prompt's ids, and there may be more states than ids.
        mean = np.concatenate([output.hidden for output in outputs]).mean(axis=0, keepdims=True)
        return [replace(outputs[-1], hidden=mean)] * chunk.outputs

    def _pooled(self, whole: RawMedia) -> np.ndarray:
        return self._network.pooled(self._prompter.process([whole, "."])[1])


@dataclass(frozen=True)
class _Rows:
    """Stands for a step's hidden states. The model has made their logits already."""

    outputs: list[NetworkOutput]

    def __getitem__(self, which: slice | np.ndarray) -> "_Rows":
        return _Rows(self.outputs[which] if isinstance(which, slice) else [self.outputs[at] for at in which])


def _costs(network: Network, itemsize: int) -> Costs:
    text = getattr(network.config, "text_config", None) or network.config

    def setting(name: str, default: int) -> int:
        value = getattr(text, name, None)
        return value if isinstance(value, int) and value > 0 else default

    width, heads = network.width or 4096, setting("num_attention_heads", 1)
    cached = setting("num_key_value_heads", heads) * setting("head_dim", width // heads)
    logits = 4 * setting("vocab_size", 1 << 18)
    return Costs(
        cached_token=2 * cached * len(network.new().cache) * itemsize,
        step_token=24 * width * itemsize + logits,
        tile=_TILE_BYTES,
        logits_row=4 * logits,
    )
