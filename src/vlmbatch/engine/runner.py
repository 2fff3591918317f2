"""The interface that the engine runs a model through."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from vlmbatch.engine.requests import Features, Prompt, Tensor, Visual

Footprint = Callable[[Iterable[int]], int]  # the cached tokens that rows of these capacities take together
CacheHandle = Any  # a runner's own record of one sequence's cache


@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence."""

    context: CacheHandle
    prompt: Prompt
    start: int  # the index of the first, counted from the start of the prompt
    length: int
    tokens: np.ndarray | None  # None for generated and drafted ones, which `forward` is given separately
    outputs: int  # how many of the last ones' hidden states are wanted
    row: object  # chunks of different rows are never mixed in an attention call
    capacity: int = 0  # the most tokens that all sequences of the row cache at once
    attention: list[np.ndarray] | None = None  # if a list: filled with the last token's, layer by layer


@dataclass(frozen=True, slots=True)
class Costs:
    """Bytes of memory, beyond the weights."""

    cached_token: int
    step_token: int
    tile: int
    logits_row: int
    sequence: int = 0  # the state of recurrent layers, whatever its length
    footprint: Footprint | None = None  # for a cache in which rows share no tokens


class Runner(Protocol):
    xp: ModuleType  # numpy or mlx.core: the module for its tensors
    is_lazy: bool  # tensors are computed in the background, so work can be queued ahead
    can_rewind: bool  # and so it can check drafted tokens
    costs: Costs
    stop_tokens: frozenset[int]

    def text(self, tokens: Sequence[int], keep_special: bool, /) -> str: ...

    def encode(self, visuals: Sequence[Visual]) -> list[Features]: ...

    def fork(self, parent: CacheHandle | None) -> CacheHandle:
        """Starts a sequence that continues `parent`, which stays as it is and outlives it."""

    def release(self, context: CacheHandle) -> None: ...

    def rewind(self, context: CacheHandle, count: int) -> None:
        """Forgets the last tokens of a draft. It is called after each draft, unless the answer has ended."""

    def copy(self, context: CacheHandle, start: int, stop: int) -> Any:
        """Copies the cache of some of a prompt's tokens. With recurrent layers, they must be the last."""

    def restore(self, chunk: Chunk, copied: Any) -> None:
        """Puts such a copy in the cache, as if the chunk had been computed."""

    def reset(self, cached_tokens: int) -> None:
        """Forgets all sequences, and prepares to cache so many tokens."""

    def forward(self, chunks: Sequence[Chunk], generated: Tensor | None) -> Tensor:
        """Gives the wanted hidden states, chunk after chunk. The chunks without tokens come first."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Gives float32 logits, which the caller may change."""

    def launch(self, *tensors: Tensor) -> None:
        """Starts computing, without waiting."""

    def to_host(self, tensor: Tensor) -> np.ndarray: ...

    def from_host(self, array: np.ndarray, /) -> Tensor: ...
