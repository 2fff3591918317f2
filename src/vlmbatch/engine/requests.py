"""The requests that the engine takes, and the completions that it returns."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np

Tensor = Any  # a numpy array on the tuned CPU path, else an MLX array
Features = dict[str, Tensor]  # "tokens" for the language model, "pooled" for embeddings, and a family's own
FinishReason = Literal["stop", "length", "repetition"]
ResultT = TypeVar("ResultT")


@dataclass(eq=False, slots=True, weakref_slot=True)
class Visual:
    """One input of the vision tower. The engine swaps its pixels for its features."""

    key: str  # equal keys promise equal features
    tokens: int
    tiles: float  # the tower's work, where one 512-pixel square is 1
    pixels: dict[str, Any] | None
    grid: tuple[int, ...] = ()  # how the tokens lie, in the family's own terms
    keeps_patches: bool = False  # its features include "patches": the tower's own, [row, column, width]
    features: Features | None = None
    is_asked_again: bool = False  # in a later request of its row, which then need not prefill it


@dataclass(frozen=True, eq=False, slots=True)
class Prompt:
    """Tasks hand it from a `Prompter` to its service, and read only `visuals`, `key` and `media_start`."""

    tokens: np.ndarray
    visuals: tuple[Visual, ...] = ()
    places: tuple[np.ndarray, ...] = ()  # for each visual, the indices of the tokens that it fills
    positions: np.ndarray | None = None  # [axis, token], where they are not 0, 1, 2...
    sees: np.ndarray | None = None  # for each token, the end of what it attends to, where not causal
    shared_prefix: int = 0  # leading tokens that other rows are likely to have too
    inputs: dict[str, Any] | None = None  # for a model that must be given its processor's output whole
    sees_only_in_windows: bool = False  # `sees` holds only in layers with a window, and within it

    @property
    def key(self) -> bytes:
        """Equal texts have equal keys."""
        return self.tokens.tobytes()

    @property
    def media_start(self) -> Hashable:
        """Prompts that are the same up to the end of their media have the same one. None without media."""
        return (self.visuals, self.tokens[: self.places[-1][-1]].tobytes()) if self.places else None

    def cut_before(self, index: int) -> int:
        """Gives the last place at or before `index` that splits no block of two-way attention."""
        if self.inputs is not None:
            return 0
        while self.sees is not None and index > 0 and self.sees[index - 1] > index:
            index -= 1
        return index

    def cut_after(self, index: int) -> int:
        """Gives the first such place at or after `index`."""
        if self.inputs is not None:
            return len(self.tokens)
        return index if self.sees is None else int(self.sees[index - 1])

    def visible_keys(self, start: int, length: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Gives the first key and the end of the keys that each token from `start` on attends to."""
        stop = np.arange(start + 1, start + length + 1)
        first = np.zeros_like(stop) if window is None else np.maximum(stop - window, 0)
        if self.sees is None or start >= len(self.sees):
            return first, stop
        if self.sees_only_in_windows:
            return first, stop if window is None else self.sees[stop - 1]
        # No window hides a token's own block of two-way attention.
        return np.minimum(first, np.searchsorted(self.sees, self.sees[stop - 1])), self.sees[stop - 1]


class Grammar(Protocol):
    def allowed(self, vocabulary: int, after: Sequence[int] = ()) -> np.ndarray:
        """Gives a mask of the tokens that may come next, or `after` some of those that are forced."""

    def forced(self) -> list[int]:
        """Gives the tokens that must come next, but for one that completes the text."""

    def accept(self, token: int) -> bool:
        """Takes the next token, and says whether the text is now complete."""


class Drafter(Protocol):
    """Guesses an answer's next tokens, for one forward pass to check. A wrong guess costs only time."""

    def add(self, token: int) -> None:
        """Takes the token that the model has chosen."""

    def guess(self, most: int, least_chance: float) -> list[int]:
        """Gives as many tokens as are all right with that chance."""


class Goal(Generic[ResultT]):
    """What a branch asks of the model. Its type parameter is the type of its result."""


@dataclass(frozen=True, slots=True)
class Generate(Goal["Text"]):
    """Generates an answer. The result is a `Text`."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    logprobs: bool = False
    alternatives: bool = False  # of each token; only a model that cannot score answers gives them
    keep_special: bool = False  # in the text, for answers that are made of special tokens
    schema: dict[str, Any] | None = None  # of the JSON that the answer must be
    grammar: Callable[[], Grammar] | None = None  # which `Prompter.fitted` makes of the schema
    known_text: str = ""  # that the answer is likely to repeat; it changes only the speed
    drafter: Callable[[], Drafter] | None = None  # which `Prompter.fitted` makes of that
    is_complete: Callable[[str], bool] | None = None  # is given the text so far, and may end the answer
    on_text: Callable[[str], None] | None = None  # is given the text so far, as it grows


@dataclass(frozen=True, slots=True)
class Score(Goal[list[np.ndarray]]):
    """Scores given answers. The result has an array for each, of its tokens' log-probabilities."""

    answers: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class Pool(Goal[np.ndarray]):
    """The result is the language model's last hidden state, or the mean of all the prompt's."""

    how: Literal["mean", "last"]


@dataclass(frozen=True, slots=True)
class Attend(Goal[np.ndarray]):
    """The result is the attention of the prompt's last token: [layer, head, token]."""


@dataclass(frozen=True, slots=True)
class Branch(Generic[ResultT]):
    prompt: Prompt
    goal: Goal[ResultT]


@dataclass(frozen=True, slots=True)
class Request:
    """One row's work. The tokens that all its branches start with are computed once."""

    branches: list[Branch]
    visuals: tuple[Visual, ...] = ()  # all that the branches use, or that are only to be encoded
    features: tuple[str, ...] = ()  # the names of those to hand back


@dataclass(frozen=True, slots=True)
class Text:
    """The lists have an item for each token where `logprobs` or a schema was asked for.

    They are empty if the model gives no log-probabilities.
    """

    text: str
    finish_reason: FinishReason
    output_tokens: int
    pieces: list[str] = field(default_factory=list)  # they join up to the text before it was stripped
    logprobs: list[float] = field(default_factory=list)
    allowed_logprobs: list[float] = field(default_factory=list)  # each among the tokens a grammar allowed
    alternatives: list[dict[str, float]] = field(default_factory=list)  # other tokens' log-probabilities
    tokens: list[int] = field(default_factory=list, kw_only=True)  # our own engine's ids; not for tasks


@dataclass(frozen=True, slots=True)
class Completion:
    results: list[Any]  # one for each branch, as its goal says
    features: list[dict[str, np.ndarray]] = field(default_factory=list)  # one for each visual
    prompt_tokens: list[int] = field(default_factory=list)  # one count for each branch
