"""The language model's forward pass over tokens that are packed end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vlmbatch.engine.requests import Tensor
from vlmbatch.engine.runner import Span
from vlmbatch.models.ops import Cache, Heads, NormSpec, Ops


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: np.ndarray  # float32, one for each pair
    axes: np.ndarray | None = None  # for each pair, the axis of the positions that it follows

    @classmethod
    def plain(cls, dim: int, base: float, axes: np.ndarray | None = None, factor: float = 1.0) -> "Rotary":
        return cls((1 / factor / base ** (np.arange(0, dim, 2) / dim)).astype(np.float32), axes)

    def angles(self, positions: np.ndarray) -> np.ndarray:
        """From [axis, token] to [token, pair]."""
        along = positions[:1] if self.axes is None or len(positions) == 1 else positions[self.axes]
        return np.ascontiguousarray(along.T.astype(np.float32) * self.frequencies)


class Step:
    """What the layers of one forward pass share."""

    def __init__(self, ops: Ops, cache: Cache, spans: Sequence[Span], positions: np.ndarray) -> None:
        self.ops, self.cache, self.spans, self._positions = ops, cache, spans, positions
        self._turns: dict[Rotary, tuple[Tensor, Tensor]] = {}
        ends = np.cumsum([len(span) for span in spans])
        self._probed = [
            (span, int(end) - 1) for span, end in zip(spans, ends, strict=True) if span.attention == []
        ]

    def attend(self, layer: int, heads: Heads, rotary: Rotary, qkv: Tensor) -> Tensor:
        """`layer` counts the layers that have keys and values."""
        if rotary not in self._turns:
            angles = rotary.angles(self._positions)
            self._turns[rotary] = self.ops.tensor(np.cos(angles)), self.ops.tensor(np.sin(angles))
        attended = self.cache.attend(layer, heads, qkv, *self._turns[rotary])
        for span, token in self._probed:
            assert span.attention is not None
            span.attention.append(_weights(*self.cache.probe(layer, token, span.context.slots), heads))
        return attended


class Layer(Protocol):
    heads: Heads | None  # None if it caches no keys and values

    def __call__(self, x: Tensor, step: Step, index: int) -> Tensor: ...


class LlamaLayer:
    def __init__(self, module: Any, ops: Ops, heads: Heads, rotary: Rotary, activation: str = "silu") -> None:
        attention, mlp = module.self_attn, module.mlp
        self.heads: Heads | None = heads
        self._heads, self._rotary = heads, rotary
        before, between = NormSpec.of(module.input_layernorm), NormSpec.of(module.post_attention_layernorm)
        self._qkv = ops.linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=before)
        self._out = ops.linear(attention.o_proj)
        self._up = ops.linear(mlp.gate_proj, mlp.up_proj, norm=between, activation=activation, gated=True)
        self._down = ops.linear(mlp.down_proj)

    def __call__(self, x: Tensor, step: Step, index: int) -> Tensor:
        qkv = self._qkv(x).reshape(x.shape[0], -1, self._heads.dim)
        x = self._out(step.attend(index, self._heads, self._rotary, qkv), x)
        return self._down(self._up(x), x)


@dataclass(frozen=True)
class Decoder:
    embed: Callable[[Tensor], Tensor]
    layers: list[Layer]
    norm: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    width: int
    widest: int  # of a layer's inner activations
    vocabulary: int
    state_bytes: int = 0  # that each sequence holds in recurrent layers


def consumed(modules: list[Any]) -> Any:
    """Gives up each module once it has been used, so that weights are never held twice."""
    while modules:
        yield modules.pop(0)


def _weights(query: np.ndarray, keys: np.ndarray, heads: Heads) -> np.ndarray:
    """One token's attention: [head, key]."""
    scores = np.einsum("kgd,ksd->kgs", query.reshape(heads.keys, -1, heads.dim), keys) * heads.scale
    scores = np.tanh(scores / heads.softcap) * heads.softcap if heads.softcap else scores
    if heads.window:
        scores[..., : -heads.window] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True)).reshape(heads.queries, -1)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
