"""The base class of model families, which describe a model so that the engine can batch it."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Prompt, Visual
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Picture
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Decoder, heads_of, llama
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import NEXT_IMAGE, Message, PreparedMedia, Prompter, visuals_of
from vlmbatch.models.rotary import Rotary, is_known, rope_of
from vlmbatch.models.vocabulary import Chat, Vocabulary
from vlmbatch.options import Detail, ModelOptions

Tower = Callable[[Sequence[Visual]], list[Features]]
TILE = 512  # the edge of the square that the work of a tower is counted in


class Family(Prompter):
    """A family keeps no weights: `tower` and `decoder` take them from the model, once."""

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # as in config.json
    video: ClassVar[str] = "as images"  # how it is shown frames; else "in order", or "timed"
    has_run_on_real_weights: ClassVar[bool] = False
    has_template: ClassVar[bool] = True  # if not, it has a `tokenize` of its own
    placeholder: str  # what the chat template writes for an image
    fillers: tuple[str, ...]  # the tokens that visuals fill
    default_context: ClassVar[int | None] = None  # where the config leaves it out and mlx-vlm guesses wrong
    tile_bytes: int  # the tower's working memory for one tile's worth of pixels
    gives_attention = True

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.config, self.processor = checkpoint.model.config, checkpoint.processor
        self.model_type, self.detail = checkpoint.model_type, options.detail
        self.settings = _settings(checkpoint)
        self.rope, self.bos = rope_of(self.settings), checkpoint.tokenizer.bos_token
        self.is_exact = options.dtype == "float32"  # then no short cut is taken in resizing
        self.vocabulary = Vocabulary(checkpoint.tokenizer, checkpoint.stop_tokens, self.fillers)
        self.context, self.language_width = checkpoint.context, self.config.text_config.hidden_size
        if self.default_context:
            self.context = checkpoint.saved("text_config").get(
                "max_position_embeddings", self.default_context
            )
        self.is_like_mlx_vlm = self.matches_mlx_vlm(checkpoint)
        self._filler_ids = [self.vocabulary.token(filler) for filler in self.fillers]
        self._chat = Chat(self.processor, self.placeholder)
        self._blank = functools.lru_cache(maxsize=4)(lambda system: self.tokenize([(False, ".")], system, ""))

    @classmethod
    def can_batch(cls, checkpoint: Checkpoint) -> bool:
        """False sends a checkpoint with parts that the family does not know down the general path."""
        template = any(
            getattr(one, "chat_template", None) for one in (checkpoint.processor, checkpoint.tokenizer)
        )
        return (template or not cls.has_template) and is_known(rope_of(_settings(checkpoint)))

    @classmethod
    def matches_mlx_vlm(cls, checkpoint: Checkpoint) -> bool:
        """False has a GPU checked against the CPU, as mlx-vlm's own pass gives other results."""
        return True

    @abstractmethod
    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia: ...

    @abstractmethod
    def tower(self, model: nn.Module, ops: Ops) -> Tower: ...

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        text = self.config.text_config
        return llama(model.language_model, ops, text, self.rotary(heads_of(text).dim))

    def rotary(self, dim: int) -> Rotary:
        return Rotary.of(dim, self.rope)

    def tokenize(self, parts: list[tuple[bool, str]], system: str | None, answer: str) -> np.ndarray:
        """Each part is media's markup (True) or escaped text."""
        text = self._chat.text(parts, system)
        text += (" " if answer and not text[-1].isspace() else "") + answer
        # Some templates leave the start of the text to the tokenizer.
        return self.vocabulary.encode(text, bool(self.bos) and not text.startswith(self.bos))

    def arrange(self, prompt: Prompt, answer_tokens: int) -> Prompt:
        """Adds positions, or blocks of two-way attention, where the family has them."""
        return prompt

    def prompt(
        self, message: Message, system: str | None = None, answer: str = "", markup: str = ""
    ) -> Prompt:
        escape = self.vocabulary.escape_special_tokens
        parts: list[tuple[bool, str]] = []
        for part in message:
            if isinstance(part, PreparedMedia):
                parts += [(True, image) for image in part.markup.split(NEXT_IMAGE)]
            else:
                parts.append((False, escape(part)))
        if markup:
            parts[-1] = False, markup.replace("{}", parts[-1][1])
        system = escape(system) if system else None
        tokens = self.tokenize(parts, system, escape(answer))
        visuals = visuals_of(message)
        filled = np.flatnonzero(np.isin(tokens, self._filler_ids))
        ends = np.cumsum([0, *(visual.tokens for visual in visuals)])
        if len(filled) != ends[-1]:
            raise RowError("model", f"The prompt has {len(filled)} places for {ends[-1]} tokens of media.")
        prompt = Prompt(tokens, visuals, tuple(np.split(filled, ends[1:-1])) if visuals else ())
        self.room_after(prompt)
        answer_tokens = len(tokens) - len(self.tokenize(parts, system, "")) if answer else 0
        return self.arrange(replace(prompt, shared_prefix=self._shared_prefix(tokens, system)), answer_tokens)

    def _shared_prefix(self, tokens: np.ndarray, system: str | None) -> int:
        blank = self._blank(system)[: len(tokens)]
        differ = np.flatnonzero(tokens[: len(blank)] != blank)
        return int(differ[0]) if len(differ) else len(blank)


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Gives the language model's settings as written, as mlx-vlm skips some and guesses others wrong."""
    return checkpoint.saved("text_config") or vars(checkpoint.model.config.text_config)
