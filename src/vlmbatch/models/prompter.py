"""A model as the tasks see it: what turns media and text into prompts. Safe on any thread."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlmbatch.engine.requests import Prompt, Visual
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.vocabulary import Vocabulary
from vlmbatch.options import Detail
from vlmbatch.rows import MediaKind


@dataclass(frozen=True, eq=False, slots=True)
class PreparedMedia:
    """One image, video or sound, resized and cut up for the model."""

    kind: MediaKind
    visuals: tuple[Visual, ...]
    markup: str = ""  # what stands for it in the prompt, with a placeholder for each of the visuals' tokens
    seen_size: Size | None = None  # an image's width and height after resizing
    content: tuple[float, float, float, float] = (0, 0, 1, 1)  # the original's edges, as shares of that size
    whole: Any = None  # for a model whose processor must be given the media with the text


Shown = PreparedMedia  # the name by which plug-in families import it
Message = Sequence[str | PreparedMedia]  # the user's turn, in order


class Prompter(ABC):
    model_type: str
    vocabulary: Vocabulary
    context: int  # the most tokens of a prompt and its answer
    vision_width: int | None  # of the "pooled" features; None if the model gives none
    language_width: int | None  # of the hidden states; None if they cannot be had
    gives_attention: bool  # and patches

    @abstractmethod
    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        """The least size that an image may be decoded at. `detail` overrides the run's own."""

    @abstractmethod
    def preprocess(
        self, media: Picture | Clip | Sound, detail: Detail | None = None, patches: bool = False
    ) -> PreparedMedia:
        """Raises a RowError for a kind of media that the model cannot take."""

    @abstractmethod
    def prompt(
        self, message: Message, system: str | None = None, answer: str = "", markup: str = ""
    ) -> Prompt:
        """The model's turn is begun with `answer`. All text stays text, whatever tokens it spells.

        `markup`, such as `<ref>{}</ref>`, is trusted to hold special tokens, and takes in the last text.
        """

    def room_after(self, prompt: Prompt, least: int = 1) -> int:
        """How many tokens can follow a prompt. Too few is the row's error."""
        length = len(prompt.tokens)
        if length + least > self.context:
            raise RowError(
                "too_large", f"The prompt has {length} tokens, and the model reads {self.context}."
            )
        return self.context - length
