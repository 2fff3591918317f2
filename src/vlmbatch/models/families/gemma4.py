"""Gemma 4: images keep their shape within a number of tokens, and the smaller models accept audio."""

import math
from collections.abc import Sequence
from dataclasses import replace

import mlx.nn as nn
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Features, Prompt, Visual
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Decoder
from vlmbatch.models.experts import has_plain_experts
from vlmbatch.models.families.gemma3 import with_two_way_images
from vlmbatch.models.families.gemma4_decoder import Gemma4Decoder
from vlmbatch.models.family import TILE, Family, Tower
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.towers.gemma4 import AudioTower, Gemma4Tower
from vlmbatch.models.towers.siglip import working_bytes
from vlmbatch.options import Detail, ModelOptions

_IMAGE, _VIDEO, _AUDIO = "<|image|>", "<|video|>", "<|audio|>"
_FRAMES_IN_A_TOKEN = 4  # of a sound's spectrogram
_SOUND_TOKENS_IN_A_TILE = 256
_LONGEST_SOUND = 30  # seconds; the model was trained on no more, and its processor drops the rest


class Gemma4(Family):
    title, model_types, video = "Gemma 4", ("gemma4",), "timed"
    placeholder, fillers = _IMAGE, (_IMAGE, _VIDEO, _AUDIO)

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        super().__init__(checkpoint, options)
        vision, self._folder = self.config.vision_config, checkpoint.folder
        self._unit = vision.patch_size * vision.pooling_kernel_size
        self.vision_width, self.tile_bytes = self.language_width, 2 * working_bytes(vision, TILE)
        self._accepts_audio = checkpoint.model.audio_tower is not None

    @classmethod
    def can_batch(cls, checkpoint: Checkpoint) -> bool:
        model, config = checkpoint.model, checkpoint.model.config
        return (
            super().can_batch(checkpoint)
            and model.get("vision_tower") is not None
            and config.vision_config.num_key_value_heads == config.vision_config.num_attention_heads
            and config.text_config.use_bidirectional_attention in (None, "vision")
            and has_plain_experts(model)
        )

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        return self._fitted(width, height, self.processor.image_processor.max_soft_tokens)

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        size = self.min_size(picture.width, picture.height, detail)
        visual = self._visual(picture, size)
        return PreparedMedia("image", (visual,), f"<|image>{_IMAGE * visual.tokens}<image|>", size)

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        first = clip.frames[0]
        size = self._fitted(first.width, first.height, self.processor.video_processor.max_soft_tokens)
        visuals = tuple(self._visual(frame, size) for frame in clip.frames)
        times = [divmod(int(max(0.0, time - clip.start)), 60) for time in clip.times]
        frame = f"<|image>{_VIDEO * visuals[0].tokens}<image|>"
        markup = " ".join(f"{minutes:02}:{seconds:02} {frame}" for minutes, seconds in times)
        return PreparedMedia("video", visuals, markup, size)

    def preprocess_sound(self, sound: Sound) -> PreparedMedia:
        from vlmbatch.media.audio import resample

        if not self._accepts_audio:
            return super().preprocess_sound(sound)
        if (seconds := len(sound.samples) / sound.rate) > _LONGEST_SOUND + 0.1:  # codecs pad a little
            limit = f"Gemma 4 hears at most {_LONGEST_SOUND} s"
            raise RowError("too_large", f"The sound lasts {seconds:.1f} s, and {limit}; split it.")
        extractor = self.processor.feature_extractor
        samples = resample(sound, extractor.sampling_rate)
        # A sound that is shorter than one frame would have no tokens.
        found = extractor([np.pad(samples, (0, max(0, extractor.frame_length - len(samples))))])
        frames, is_heard = found["input_features"][0], found["input_features_mask"][0].astype(bool)
        tokens = int(is_heard[::_FRAMES_IN_A_TOKEN].sum())
        inputs = {"frames": frames, "is_padding": ~is_heard}
        visual = Visual(f"{sound.digest} sound", tokens, tokens / _SOUND_TOKENS_IN_A_TILE, inputs)
        return PreparedMedia("audio", (visual,), f"<|audio>{_AUDIO * tokens}<audio|>")

    def arrange(self, prompt: Prompt, answer_tokens: int) -> Prompt:
        if self.config.text_config.use_bidirectional_attention is None:
            return prompt
        return replace(with_two_way_images(prompt), sees_only_in_windows=True)

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        see = Gemma4Tower(model, ops)
        hear = AudioTower(model, ops, self._folder) if self._accepts_audio else None

        def encode(visuals: Sequence[Visual]) -> list[Features]:
            images = [visual for visual in visuals if visual.grid]
            seen = iter(see(images) if images else ())
            return [hear(visual) if hear and not visual.grid else next(seen) for visual in visuals]

        return encode

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        return Gemma4Decoder(model.language_model, ops, self._filler_ids)

    def _fitted(self, width: int, height: int, tokens: int) -> Size:
        """Gives the largest size of the same shape that has at most so many whole tokens."""
        scale = math.sqrt(tokens * self._unit**2 / (width * height))
        # A sliver is squeezed: it cannot be less than one token across.
        columns, rows = (
            min(tokens, max(1, math.floor(scale * side / self._unit))) for side in (width, height)
        )
        return columns * self._unit, rows * self._unit

    def _visual(self, picture: Picture, size: Size) -> Visual:
        pixels = {"image": np.asarray(picture.image.resize(size, Image.Resampling.BICUBIC))}
        grid = size[1] // self._unit, size[0] // self._unit
        return Visual(f"{picture.digest} {size}", math.prod(grid), math.prod(size) / TILE**2, pixels, grid)
