"""Builds prompts for any model, with mlx-vlm's chat template and the model's processor."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm import prompt_utils
from mlx_vlm.generate.video import processor_handles_video
from mlx_vlm.utils import VideoMetadata
from PIL import Image

from vlmbatch.engine.requests import Prompt, Visual
from vlmbatch.errors import RowError, describe
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.general.processing import PIXELS, HostArray, Processing, RawMedia, within
from vlmbatch.models.grounding import convention_of
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter, visuals_of
from vlmbatch.models.vocabulary import Chat, Vocabulary, without_thinking
from vlmbatch.options import Detail
from vlmbatch.rows import MediaKind

# Processors look for these in the text, though their tokenizers may not count them as special.
_PLACEHOLDERS = ("<image>", "<video>", "<audio>", "<|image|>", "<|image_", "<|audio_", "<im_patch>")
_FIXED_SIZE_PIXELS = 2 * PIXELS["medium"]  # more than any model of one fixed size looks at
_SAFE_SECONDS = 10  # of sound, which any processor keeps


@dataclass(frozen=True)
class Turn:
    """The user's turn. Videos and sounds stand where the model's template puts them."""

    parts: list[str | None]  # escaped text, or None for an image
    videos: int = 0
    sounds: int = 0


class Template:
    def __init__(self, processor: Any, config: Any) -> None:
        self._processor, self._config = processor, config
        model_type = str(config.model_type).lower()
        self.takes_one_image = model_type in {*prompt_utils.SINGLE_IMAGE_ONLY_MODELS, "florence2"}
        # mlx-vlm leaves out the media of a model that it does not list, though its template may have places.
        self._is_unlisted = model_type not in prompt_utils.MODEL_CONFIG
        holders = (processor, getattr(processor, "tokenizer", None))
        has_turns = any(getattr(holder, "chat_template", None) for holder in holders)
        self._chat = Chat(processor, getattr(processor, "image_token", "<image>")) if has_turns else None
        self.takes_video = processor_handles_video(processor) and self._has_place(Turn(["."], videos=1))

    def text(self, turn: Turn, system: str | None) -> str:
        """The model's turn is left open. With no system turn to go in, `system` leads the user's text."""
        if system:
            if self._chat and system.strip() in (text := self._try(turn, system)):
                return without_thinking(text)
            first = next((at for at, part in enumerate(turn.parts) if part is not None), len(turn.parts))
            parts = [*turn.parts[:first], f"{system}\n\n", *turn.parts[first:]]
            turn = Turn(parts, turn.videos, turn.sounds)
        try:
            return without_thinking(self._render(turn, None))
        except Exception as error:
            cause = describe(error)
            raise RowError("unsupported", f"The model's chat template refuses it: {cause}.") from error

    def _has_place(self, turn: Turn) -> bool:
        return self._try(turn, None) not in ("", self._try(Turn(["."]), None))

    def _try(self, turn: Turn, system: str | None) -> str:
        try:
            return self._render(turn, system)
        except Exception:
            return ""

    def _render(self, turn: Turn, system: str | None) -> str:
        content: list[dict[str, str]] = []
        for part in turn.parts:
            if part is None:
                content.append({"type": "image"})
            elif content and "text" in content[-1]:
                content[-1]["text"] += part
            else:
                content.append({"type": "text", "text": part})
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": content})
        apply = functools.partial(
            prompt_utils.apply_chat_template,
            self._processor,
            self._config,
            messages,
            num_images=turn.parts.count(None),
            num_audios=turn.sounds,
            enable_thinking=False,
            **({"video": ["video"] * turn.videos} if turn.videos else {}),
        )
        if self._chat and self._is_unlisted and None in turn.parts:
            return self._chat.render(messages)
        # mlx-vlm gives the turns the form that is usual for the model's type, whatever its template takes.
        turns = apply(return_messages=True)
        if self._chat and any(isinstance(one, dict) and self._chat.is_misread(one) for one in turns):
            return self._chat.render(turns)
        return str(apply())


class GeneralPrompter(Prompter):
    gives_attention = False

    def __init__(
        self, checkpoint: Checkpoint, detail: Detail, vision_width: int | None, language_width: int | None
    ) -> None:
        processor, config = checkpoint.processor, checkpoint.model.config
        self.model_type, self.context, self.detail = checkpoint.model_type, checkpoint.context, detail
        self.vision_width, self.language_width = vision_width, language_width
        own = [getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio")]
        reserved = [*_PLACEHOLDERS, *(token for token in own if isinstance(token, str))]
        self.vocabulary = Vocabulary(checkpoint.tokenizer, checkpoint.stop_tokens, reserved)
        self._template, self._processing = Template(processor, config), Processing(processor, config)
        self._accepts_audio, self._config = _accepts_audio(checkpoint), config
        convention = convention_of(self.model_type)
        self._counts_pixels = convention is not None and convention.scale is None
        # Florence-2 answers in a decoder of its own, and every answer opens with the start of a text.
        self._answer_start = [checkpoint.tokenizer.bos_token_id] if self.model_type == "florence2" else []
        self._most_pixels = functools.cache(self._find_most_pixels)

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        return within((width, height), self._most_pixels(detail or self.detail))

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        size = self.min_size(*picture.image.size, detail)
        whole = RawMedia(detail, [picture.image.resize(size, Image.Resampling.LANCZOS)])
        return _prepared("image", f"{picture.digest} {detail}", whole, self._seen_size(whole))

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        size = self.min_size(*clip.frames[0].image.size, "low")
        frames, metadata = [one.image.resize(size, Image.Resampling.LANCZOS) for one in clip.frames], None
        if self._template.takes_video and len(frames) > 1:
            length = clip.end - clip.start
            indices = [round(max(0, time - clip.start) * clip.fps) for time in clip.times]
            total = max(round(length * clip.fps), indices[-1] + 1)
            metadata = VideoMetadata(total, clip.fps, indices, *size, length)
        key = f"{' '.join(frame.digest for frame in clip.frames)} {metadata}"
        return _prepared("video", key, RawMedia("low", frames, metadata))

    def preprocess_sound(self, sound: Sound) -> PreparedMedia:
        from vlmbatch.media.audio import resample

        if not self._accepts_audio:
            return super().preprocess_sound(sound)
        samples = resample(sound, self._processing.sampling_rate)
        if (seconds := len(sound.samples) / sound.rate) > _SAFE_SECONDS and self._drops_end(samples):
            limit = f"this model ({self.model_type}) hears only its start"
            raise RowError("too_large", f"The sound lasts {seconds:.1f} s, and {limit}; split it.")
        return _prepared("audio", sound.digest, RawMedia("low", samples=samples))

    def prompt(
        self, message: Message, system: str | None = None, answer: str = "", markup: str = ""
    ) -> Prompt:
        escape = functools.partial(self.vocabulary.escape_special_tokens, for_processor=True)
        parts = [part.whole if isinstance(part, PreparedMedia) else escape(part) for part in message]
        if markup:
            parts[-1] = markup.replace("{}", parts[-1])
        text, inputs = self.process(parts, system and escape(system))
        # Processors add to the end of the text, so a begun answer is fed after what they give.
        begun = list(self._answer_start)
        if answer:
            before = "" if begun else text[-1:] if not text[-1:].isspace() else "\n"
            begun += self.vocabulary.continuation(before, " " * bool(before.strip()) + answer)
        tokens = np.array([*inputs["input_ids"].values.ravel(), *begun], np.int64)
        prompt = Prompt(tokens, visuals_of(message), inputs=inputs)
        self.room_after(prompt)
        return prompt

    def process(self, parts: list[str | RawMedia], system: str | None = None) -> tuple[str, dict[str, Any]]:
        """Media and escaped text, as the template writes them and as the processor gives them."""
        media = [part for part in parts if isinstance(part, RawMedia)]
        stills: list[str | None] = []
        for part in parts:
            stills += [part] if isinstance(part, str) else [] if part.video else [None] * len(part.images)
        sounds = sum(one.samples is not None for one in media)
        if (images := stills.count(None)) > 1 and self._template.takes_one_image:
            raise self.unsupported(f"takes one image at a time, and the row has {images} images or frames")
        if sounds > 1 and not self._processing.takes_many_sounds:
            raise self.unsupported(f"takes one sound at a time, and the row has {sounds}")
        text = self._template.text(Turn(stills, sum(bool(one.video) for one in media), sounds), system)
        return text, self._processing.inputs(text, media)

    def _drops_end(self, samples: np.ndarray) -> bool:
        """Processors cut a long sound with no word, so see whether its last tenth of a second counts."""
        changed = samples.copy()
        changed[-self._processing.sampling_rate // 10 :] += 0.5
        one, other = (self._arrays(RawMedia("low", samples=each)) for each in (samples, changed))
        return all(map(np.array_equal, one, other))

    def _seen_size(self, whole: RawMedia) -> Size | None:
        """It takes a run of the processor, so it is found only for a model that writes boxes in pixels."""
        if not self._counts_pixels:
            return None
        _, rows, columns = self.process([whole, "."])[1]["image_grid_thw"].values[0].tolist()
        return columns * self._config.vision_config.patch_size, rows * self._config.vision_config.patch_size

    def _find_most_pixels(self, detail: Detail) -> int | None:
        """Where a smaller image costs the model as much as a large one, nothing is gained by shrinking it."""
        if detail not in PIXELS:
            return None
        try:
            sizes = [within((4096, 4096), pixels) for pixels in (PIXELS[detail], _FIXED_SIZE_PIXELS)]
            probes = [RawMedia(detail, [Image.new("RGB", size, "grey")]) for size in sizes]
            small, large = ([array.shape for array in self._arrays(probe)] for probe in probes)
        except RowError:  # the row itself is told
            return PIXELS[detail]
        return _FIXED_SIZE_PIXELS if small == large else PIXELS[detail]

    def _arrays(self, whole: RawMedia) -> list[np.ndarray]:
        inputs = tree_flatten(self.process([whole, "."])[1])
        return [value.values for _, value in inputs if isinstance(value, HostArray)]


def _accepts_audio(checkpoint: Checkpoint) -> bool:
    """A processor may take sound although its model has no part that does."""
    process = getattr(checkpoint.processor, "process", checkpoint.processor)
    names = (name for name, _ in checkpoint.model.named_modules())
    return not {"audio", "audios"}.isdisjoint(inspect.signature(process).parameters) and any(
        word in name for name in names for word in ("audio", "sound", "speech")
    )


def _prepared(kind: MediaKind, key: str, whole: RawMedia, size: Size | None = None) -> PreparedMedia:
    visual = Visual(f"{key} whole", 0, max(1, len(whole.images)), {"whole": whole})
    return PreparedMedia(kind, (visual,), seen_size=size, whole=whole)
