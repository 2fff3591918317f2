"""The Qwen families: images keep their shape, and each token has a position in time, rows and columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace

import mlx.nn as nn
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Prompt, Visual
from vlmbatch.media.decoded import Clip, Picture, Size
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Attention, Decoder, Layer, Mixer, heads_of
from vlmbatch.models.experts import ExpertLayer, has_plain_experts
from vlmbatch.models.family import TILE, Family, Tower
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.recurrent import DeltaNet
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.towers.qwen import QwenTower
from vlmbatch.options import Detail, ModelOptions

_MOST_PIXELS = {"low": TILE**2, "medium": 4 * TILE**2}
_MARKUP = "<|vision_start|>{}<|vision_end|>"


class Qwen2Vl(Family):
    """A visual is an image, or the frames that share patches. Its grid is rows, columns and then time."""

    title, model_types, video = "Qwen2-VL", ("qwen2_vl",), "in order"
    fillers = ("<|image_pad|>", "<|video_pad|>")
    placeholder = _MARKUP.format(fillers[0])
    has_windows = False
    pools_tokens = False  # its embeddings are of the tokens, rather than of the tower's patches

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        super().__init__(checkpoint, options)
        vision = self.config.vision_config
        self._unit, self._depth = vision.patch_size * vision.spatial_merge_size, vision.temporal_patch_size
        width = getattr(vision, "embed_dim", vision.hidden_size)
        self.vision_width = self.language_width if self.pools_tokens else width
        self.tile_bytes = 4 * (TILE // vision.patch_size) ** 2 * (20 * width + 12 * vision.patch_size**2)

    @classmethod
    def can_batch(cls, checkpoint: Checkpoint) -> bool:
        has_limits = hasattr(getattr(checkpoint.processor, "video_processor", None), "max_pixels")
        return super().can_batch(checkpoint) and has_limits and "vision_tower" in checkpoint.model

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        images = self.processor.image_processor
        return self._fitted(width, height, images.min_pixels, images.max_pixels, detail or self.detail)

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        size = self.min_size(picture.width, picture.height, detail)
        visual = self._visual([picture], size)
        return PreparedMedia("image", (visual,), _MARKUP.format(self.fillers[0] * visual.tokens), size)

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        count, videos = len(clip.frames), self.processor.video_processor
        order = np.arange(count + -count % self._depth).clip(max=count - 1)
        share = len(order) if videos.budget_scope == "video" else 1
        limits, detail = (videos.min_pixels / share, videos.max_pixels / share), self.detail
        first = clip.frames[0]
        size = self._fitted(first.width, first.height, *limits, detail if detail == "high" else "low")
        moments = order.reshape(-1, self._depth)
        visuals = [self._visual([clip.frames[index] for index in moment], size) for moment in moments]
        times = [
            max(0.0, np.mean([clip.times[index] for index in moment]) - clip.start) for moment in moments
        ]
        return PreparedMedia("video", tuple(visuals), self.in_time(visuals, times, clip), size)

    def in_time(self, visuals: Sequence[Visual], times: Sequence[float], clip: Clip) -> str:
        """Places a video's visuals in time, and gives its markup. `times` count from the clip's start."""
        steps = np.arange(len(visuals), dtype=np.float32) * np.float32(self.interval(clip))
        for visual, step in zip(visuals, steps, strict=True):
            visual.grid = (*visual.grid, int(step))
        return self.video_markup(sum(visual.tokens for visual in visuals))

    def interval(self, clip: Clip) -> float:
        """Gives the distance between the positions of a video's visuals."""
        return 1.0

    def video_markup(self, tokens: int) -> str:
        return _MARKUP.format(self.fillers[1] * tokens)

    def arrange(self, prompt: Prompt, answer_tokens: int) -> Prompt:
        if not prompt.visuals:
            return prompt
        positions = np.empty((3, len(prompt.tokens)), np.int64)
        done = following = origin = 0
        for visual, places in zip(prompt.visuals, prompt.places, strict=True):
            start, stop = int(places[0]), int(places[-1]) + 1
            if start > done:  # else it goes on with the same video
                positions[:, done:start] = np.arange(start - done) + following
                following = origin = following + start - done
            rows, columns, time = (*visual.grid, 0)[:3]
            positions[:, start:stop] = np.indices((1, rows, columns)).reshape(3, -1) + origin
            positions[0, start:stop] += time
            done, following = stop, max(following, origin + max(rows, columns, time + 1))
        positions[:, done:] = np.arange(len(prompt.tokens) - done) + following
        return replace(prompt, positions=positions)

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        return QwenTower(
            model.vision_tower, ops, self.processor.image_processor, self.has_windows, self.pools_tokens
        )

    def rotary(self, dim: int) -> Rotary:
        return Rotary.of(
            dim, self.rope, np.repeat(np.arange(3), self.rope.get("mrope_section", (16, 24, 24)))
        )

    def _fitted(self, width: int, height: int, least: float, most: float, detail: Detail) -> Size:
        """Gives the nearest size of whole tokens whose pixels number between `least` and `most`."""
        unit, most = self._unit, min(most, _MOST_PIXELS.get(detail, most))
        least, sides = min(least, most), [round(side / unit) for side in (width, height)]
        if math.prod(sides) * unit**2 > most:
            sides = [math.floor(side / math.sqrt(width * height / most) / unit) for side in (width, height)]
        elif math.prod(sides) * unit**2 < least:
            sides = [math.ceil(side * math.sqrt(least / (width * height)) / unit) for side in (width, height)]
        # A sliver is squeezed: it cannot be less than one token across.
        columns, rows = (max(1, min(side, int(most) // unit**2)) for side in sides)
        return columns * unit, rows * unit

    def _visual(self, frames: list[Picture], size: Size) -> Visual:
        if len({frame.digest for frame in frames}) == 1:
            frames = frames[:1]
        pixels = np.stack([np.asarray(one.image.resize(size, Image.Resampling.BICUBIC)) for one in frames])
        key, grid = " ".join(frame.digest for frame in frames), (size[1] // self._unit, size[0] // self._unit)
        return Visual(f"{key} {size}", math.prod(grid), math.prod(size) / TILE**2, {"frames": pixels}, grid)


class Qwen25Vl(Qwen2Vl):
    """Its tower attends within windows, and a video's positions follow the clock."""

    title, model_types, video = "Qwen2.5-VL", ("qwen2_5_vl",), "timed"
    has_windows = True

    def interval(self, clip: Clip) -> float:
        vision, seconds = self.config.vision_config, (clip.end - clip.start) / len(clip.frames)
        return float(vision.tokens_per_second * vision.temporal_patch_size * seconds)


class Qwen3Vl(Qwen2Vl):
    """A video's times are written out, and the axes of the positions are interleaved along a head."""

    title, model_types, video = "Qwen3-VL", ("qwen3_vl",), "timed"

    def in_time(self, visuals: Sequence[Visual], times: Sequence[float], clip: Clip) -> str:
        return "".join(f"<{time:.1f} seconds>{self.video_markup(visuals[0].tokens)}" for time in times)

    def rotary(self, dim: int) -> Rotary:
        axes, sections = np.zeros(dim // 2, int), self.rope.get("mrope_section", (24, 20, 20))
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return Rotary.of(dim, self.rope, axes)

    @classmethod
    def can_batch(cls, checkpoint: Checkpoint) -> bool:
        return super().can_batch(checkpoint) and has_plain_experts(checkpoint.model)

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        text, mixer = self.config.text_config, self.mixers(ops)
        widest = getattr(text, "intermediate_size", 0)
        if chosen := getattr(text, "num_experts_per_tok", 0):
            widest = max(widest, chosen * (text.moe_intermediate_size + text.hidden_size))

        def layer(_: int, module: nn.Module) -> Layer:
            return (ExpertLayer if "switch_mlp" in module.mlp else Layer)(module, ops, mixer(module))

        sizes = SimpleNamespace(hidden_size=text.hidden_size, intermediate_size=widest)
        return Decoder(model.language_model, ops, sizes, layer)

    def mixers(self, ops: Ops) -> Callable[[nn.Module], Mixer]:
        """Gives a function from each of mlx-vlm's layers to its mixer."""
        heads = heads_of(self.config.text_config)
        rotary = self.rotary(heads.dim)
        return lambda module: Attention(module, ops, heads, rotary)


class Qwen3VlMoe(Qwen3Vl):
    title, model_types, pools_tokens = "Qwen3-VL MoE", ("qwen3_vl_moe",), True


class Qwen35(Qwen3Vl):
    """It has the tower of Qwen3-VL, and most of its layers are recurrent."""

    title, model_types = "Qwen3.5", ("qwen3_5",)

    def mixers(self, ops: Ops) -> Callable[[nn.Module], Mixer]:
        heads = heads_of(self.config.text_config)
        rotary = self.rotary(int(heads.dim * self.rope.get("partial_rotary_factor", 0.25)))
        return lambda own: (
            DeltaNet(own, ops) if own.is_linear else Attention(own, ops, heads, rotary, gated=True)
        )


class Qwen35Moe(Qwen35):
    title, model_types, pools_tokens = "Qwen3.5 MoE", ("qwen3_5_moe",), True
