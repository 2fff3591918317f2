"""What the engine needs from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vlmbatch.engine.requests import Features, Prompt, Tensor, Visual

Context = Any  # a runner's own record of one sequence's cache


@dataclass(slots=True)
class Span:
    """The next tokens of one sequence."""

    context: Context
    prompt: Prompt
    start: int  # the index of the first, counted from the start of the prompt
    tokens: np.ndarray | None  # None for one generated token, which `forward` is given apart
    outputs: int  # how many of the last ones' hidden states are wanted
    row: object  # spans of different rows are never mixed in an attention call
    attention: list[np.ndarray] | None = None  # if a list: filled with the last token's, layer by layer

    def __len__(self) -> int:
        return 1 if self.tokens is None else len(self.tokens)


@dataclass(frozen=True, slots=True)
class Costs:
    """Bytes of memory, beyond the weights."""

    cached_token: int
    step_token: int
    tile: int
    logits_row: int
    sequence: int = 0  # the state of recurrent layers, whatever its length


class Runner(Protocol):
    xp: Any  # numpy or mlx.core: the module for its tensors
    is_lazy: bool  # tensors are computed in the background, so work can be queued ahead
    costs: Costs
    stop_tokens: frozenset[int]

    def text(self, tokens: Sequence[int], keep_special: bool) -> str: ...

    def encode(self, visuals: Sequence[Visual]) -> list[Features]: ...

    def fork(self, parent: Context | None) -> Context:
        """A sequence that goes on from `parent`, which stays as it is and outlives it."""

    def release(self, context: Context) -> None: ...

    def reset(self, cached_tokens: int) -> None:
        """Forgets all sequences, and prepares to cache so many tokens."""

    def forward(self, spans: Sequence[Span], generated: Tensor | None) -> Tensor:
        """The wanted hidden states, span after span. The spans without tokens come first."""

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, and the caller's to change."""

    def launch(self, *tensors: Tensor) -> None:
        """Starts computing, without waiting."""

    def to_host(self, tensor: Tensor) -> np.ndarray: ...

    def from_host(self, array: np.ndarray) -> Tensor: ...
