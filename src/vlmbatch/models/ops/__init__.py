"""The few operations that the batched forward passes are written in, on the tuned kernels or on MLX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Tensor
from vlmbatch.engine.runner import Chunk, Footprint


@dataclass(frozen=True)
class NormSpec:
    weight: Any
    bias: Any | None
    eps: float
    centred: bool  # layer norm, rather than RMS norm

    @classmethod
    def of(cls, module: nn.Module, *, plus_one: bool = False, eps: float | None = None) -> "NormSpec":
        """Reads an MLX norm. Some families store an RMS norm's weight less one."""
        weight = module.weight.astype(mx.float32) + float(plus_one)
        return cls(weight, module.get("bias"), eps or module.eps, isinstance(module, nn.LayerNorm))


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int
    keys: int
    dim: int
    scale: float
    window: int | None = None  # tokens seen, the query's own included
    softcap: float = 0.0


HeadNorms = Any  # the norms of the query and key heads, as `Ops.head_norms` prepares them


class Dense(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class DeltaRule(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, forget: Tensor, write: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The results, and the memory [sequence, head, cell] after them.

        Queries, keys and values are [sequence, token, head, dim]. The gates come as they were projected.
        """


class Cache(Protocol):
    """Keys and values of every sequence, in slots. A chunk's context is a `Slots`."""

    def begin(self, chunks: Sequence[Chunk]) -> None:
        """Allots slots to the chunks' tokens, for one forward pass."""

    def attend(
        self, layer: int, heads: Heads, qkv: Tensor, cos: Tensor, sin: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        """Normalises and rotates `qkv` [token, head, dim], caches it, and attends: [token, head * dim].

        If `qkv` has only the queries, they attend to what the layer has cached in this pass.
        """

    def narrow(self, chunks: Sequence[Chunk]) -> None:
        """From here on, the pass has only these ends of its chunks, and brings only queries."""

    def probe(self, layer: int, token: int, slots: np.ndarray) -> tuple[Tensor, Tensor]:
        """After `attend`: in float32, a token's rotated query [head, dim] and the keys [head, slot, dim]."""

    def read(self, context: Any, slots: np.ndarray) -> list[Tensor]:
        """Copies what all layers have cached in some of a sequence's slots."""

    def write(self, entries: list[Tensor]) -> None:
        """After `begin`: caches such a copy, in the place of a forward pass."""

    def release(self, context: Any) -> None: ...

    def rewind(self, context: Any, count: int) -> None:
        """Frees the slots of a sequence's last tokens."""

    def state(self) -> list[Tensor]:
        """Gives what must be computed with each step, so that no lazy graph grows."""


class Ops(Protocol):
    xp: Any
    is_lazy: bool
    is_int8: bool
    has_fine_bytes: bool  # its int8 keeps all eight bits, which generated tokens need
    itemsize: int  # of activations
    cache_itemsize: int
    footprint: Footprint | None

    def linear(
        self,
        *modules: nn.Module,
        norm: NormSpec | None = None,
        activation: str | None = None,
        gated: bool = False,
        precise: bool = True,
    ) -> Dense:
        """Joins linear layers for rows [token, input]. With `gated`, the first gates the second.

        `precise` layers keep at least 16 bits when the model runs in int8.
        """

    def chain(self, first: Dense, second: Dense) -> Dense:
        """Gives `second(first(x), residual)`, which may be quicker than the two calls."""

    def norm(self, spec: NormSpec) -> Callable[[Tensor], Tensor]: ...

    def head_norms(self, queries: NormSpec, keys: NormSpec, heads: Heads) -> HeadNorms: ...

    def normalise_pixels(self, patches: np.ndarray, mean: Tensor, deviation: Tensor) -> Tensor:
        """Gives `(patches / 255 - mean) / deviation`, worked out in float32. On a GPU, only bytes travel."""

    def fuse(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Makes one kernel of a function of tensors that works element by element, where that pays."""

    def embedding(self, module: nn.Module) -> Callable[[Tensor], Tensor]: ...

    def activate(self, name: str, x: Tensor) -> Tensor: ...

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turns the queries and keys of `qkv` [token, 3 * head, dim] by halves, perhaps in place."""

    def delta_rule(self, log_rates: Any, bias: Any) -> DeltaRule:
        """Gives the recurrence of a gated delta network, whose heads forget at these rates."""

    def attend_within(self, qkv: Tensor, sequences: int, heads: Heads) -> Tensor:
        """Attends both ways inside each of some equally long sequences, on `qkv` [token, head, dim]."""

    def cache(self, layers: Sequence[Heads], slots: int) -> Cache: ...

    def tensor(self, array: Any) -> Tensor:
        """Converts from numpy or MLX. Floats take the type of the activations."""

    def copy(self, tensor: Tensor) -> Tensor:
        """Copies a slice, so that keeping it does not keep what it was cut from."""

    def to_host(self, tensor: Tensor) -> np.ndarray:
        """Floats come as float32."""

    def launch(self, *tensors: Tensor) -> None: ...


def softmax(xp: Any, scores: Tensor) -> Tensor:
    """Along the last axis."""
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
