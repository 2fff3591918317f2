"""A model as the tasks see it: every model preprocesses media, and subclasses add capabilities.

All of it is safe on any thread, and none of it touches the weights.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from vlmbatch.engine.requests import Generate, Prompt, Text, Visual
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.documents import DOCTAGS, DocumentStyle, style_of
from vlmbatch.models.drafting import TextDrafter
from vlmbatch.models.grounding import Convention, convention_of
from vlmbatch.models.vocabulary import Vocabulary
from vlmbatch.options import Detail
from vlmbatch.rows import MediaKind

NEXT_IMAGE = "\0"  # in a markup: the chat template is to write what follows as another image
_CAPTION_PROMPTS = {
    "paligemma": {"brief": "caption en", "long": "describe en"},
    "florence2": {"brief": "<CAPTION>", "long": "<MORE_DETAILED_CAPTION>"},
}


@dataclass(frozen=True, eq=False, slots=True)
class PreparedMedia:
    """One image, video or sound, resized and cut up for the model."""

    kind: MediaKind
    visuals: tuple[Visual, ...]
    markup: str = ""  # what stands for it in the prompt, with a placeholder for each of the visuals' tokens
    seen_size: Size | None = None  # an image's width and height after resizing
    content: tuple[float, float, float, float] = (0, 0, 1, 1)  # the original's edges, as shares of that size
    whole: Any = None  # for a model whose processor must be given the media with the text


Message = Sequence[str | PreparedMedia]  # the user's turn, in order


def visuals_of(message: Iterable[str | PreparedMedia]) -> tuple[Visual, ...]:
    return tuple(visual for part in message if not isinstance(part, str) for visual in part.visuals)


class Preprocessor(ABC):
    """Turns media into the inputs of a model's vision tower."""

    kind: ClassVar[str] = "a model"  # what messages call a model that has this class's capabilities
    model_type: str
    name = ""  # its id or its folder's name, where it has one
    detail: Detail = "low"  # the run's own
    is_remote: bool = False  # it runs on a server
    vision_width: int | None  # of the "pooled" features; None if the model gives none

    @abstractmethod
    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        """The least size that an image may be decoded at. `detail` overrides the run's own."""

    def preprocess(
        self, media: Picture | Clip | Sound, detail: Detail | None = None, patches: bool = False
    ) -> PreparedMedia:
        """Raises a RowError for a kind of media that the model cannot take."""
        if isinstance(media, Sound):
            return self.preprocess_sound(media)
        if isinstance(media, Clip):
            return self.preprocess_clip(media)
        prepared = self.preprocess_picture(media, detail or self.detail)
        for visual in prepared.visuals if patches else ():
            visual.key, visual.keeps_patches = f"{visual.key} patches", True
        return prepared

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        raise self.unsupported("does not accept images")

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        """With no video template, a clip is its frames as small images."""
        frames = [self.preprocess_picture(frame, "low") for frame in clip.frames]
        return PreparedMedia("video", visuals_of(frames), NEXT_IMAGE.join(frame.markup for frame in frames))

    def preprocess_sound(self, sound: Sound) -> PreparedMedia:
        raise self.unsupported("does not accept audio")

    def unsupported(self, reason: str) -> RowError:
        return RowError("unsupported", f"This model ({self.model_type}) {reason}.")

    def with_detail(self, detail: Detail) -> Self:
        """Gives the same model with another default detail."""
        other = copy.copy(self)
        other.detail = detail
        return other


class Prompter(Preprocessor):
    """A model with a decoder: it generates text and scores given answers, from the prompts made here.

    Tasks know no tokens. What depends on them is a method here, and `vocabulary` is the model's own affair.
    """

    kind = "a vision-language model"
    vocabulary: Vocabulary
    context: int  # the most tokens of a prompt and its answer
    language_width: int | None  # of the hidden states; None if the model does not give them
    gives_attention: bool  # and patches
    can_score: bool = True  # it gives the probability of any given answer, and can be made to begin with one
    gives_logprobs: bool = True  # of what it writes
    follows_schemas: bool = True  # it can be held to one, and not only asked for it
    identity: str | None = None  # of its weights and arithmetic, as a key for what is measured of them

    @abstractmethod
    def prompt(
        self, message: Message, system: str | None = None, answer: str = "", markup: str = ""
    ) -> Prompt:
        """The model's turn is begun with `answer`. All text stays text, whatever tokens it spells.

        `markup`, such as `<ref>{}</ref>`, is trusted to hold special tokens, and takes in the last text.
        """

    @property
    def caption_prompts(self) -> dict[str, str]:
        """The prompts for a "brief" and a "long" caption, if the model knows only fixed tasks."""
        return _CAPTION_PROMPTS.get(self.model_type, {})

    @property
    def document_style(self) -> DocumentStyle:
        """How to ask the model to write a page out. A copy under any name is known by its tags."""
        if not self.is_remote and self.vocabulary.has_token("<doctag>"):
            return DOCTAGS
        return style_of(f"{self.name} {self.model_type}")

    @property
    def box_convention(self) -> Convention | None:
        """How to ask the model for boxes and read them, if it was trained to write any."""
        return convention_of(self.model_type)

    def preprocess_for_boxes(self, picture: Picture, convention: Convention) -> PreparedMedia:
        return self.preprocess(picture)

    @property
    def why_no_boxes(self) -> str:
        """Completes a sentence about a model that has no box convention."""
        if self.model_type.startswith("molmo"):
            return "gives points, not boxes"
        if self.model_type.startswith("moondream"):
            return "is loaded by mlx-vlm without the weights that give boxes"
        return "has no known way to write boxes"

    def fitted(self, prompt: Prompt, goal: Generate) -> Generate:
        """Gives a goal as the model can follow it after that prompt."""
        grammar = None if goal.schema is None else self.vocabulary.grammar(goal.schema)
        drafter = partial(TextDrafter, self.vocabulary, goal.known_text) if goal.known_text else None
        limit = min(goal.max_tokens, self.room_after(prompt))
        return replace(goal, max_tokens=limit, grammar=grammar, drafter=drafter)

    def check_schema(self, schema: dict[str, Any]) -> None:
        """Raises a UsageError if no answer can be held to it."""
        self.vocabulary.grammar(schema)

    def as_written(self, text: str, probability: float) -> Text:
        """Gives an answer that was scored, as if it had been written. Its first token has its probability."""
        pieces = [self.vocabulary.decode([token], True) for token in self.answer_after("\n", text)]
        logprobs = [math.log(max(probability, 1e-300))] + [0.0] * (len(pieces) - 1)
        return Text(text, "stop", len(pieces), pieces, logprobs)

    def answer_after(self, before: str, text: str) -> tuple[int, ...]:
        """Gives a text in the form that `Score` takes, for a prompt that ends as `before` does."""
        return self.vocabulary.continuation(before, text)

    def ends_in_a_word(self, prompt: Prompt) -> bool:
        """Some prompts end in "Assistant:" or a word, and others in a line break or a special token."""
        return bool(self.vocabulary.decode(prompt.tokens[-1:].tolist())[-1:].strip())

    def room_after(self, prompt: Prompt, least: int = 1) -> int:
        """How many tokens can follow a prompt. Too few is the row's error."""
        length = len(prompt.tokens)
        if length + least > self.context:
            raise RowError(
                "too_large", f"The prompt has {length} tokens, and the model reads {self.context}."
            )
        return self.context - length
