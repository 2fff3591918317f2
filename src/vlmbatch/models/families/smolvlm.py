"""SmolVLM, SmolVLM2 and Idefics3: square tiles through SigLIP, shuffled into few tokens for Llama."""

import math
from collections.abc import Sequence
from datetime import timedelta

import mlx.nn as nn
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Features, Visual
from vlmbatch.media.decoded import Clip, Picture, Size
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Decoder, heads_of, llama
from vlmbatch.models.family import Family, Tower
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.rotary import is_scaled, rope_of
from vlmbatch.models.sameness import with_blanks_alike
from vlmbatch.models.towers.siglip import Siglip, tile_features, tiles_of, working_bytes
from vlmbatch.options import Detail, ModelOptions

_BOUNDARY = "<fake_token_around_image>"
_MOST_COPIED = 250_000_000  # weights that get a second copy in int8: enough for the 256M and 500M models
# SmolVLM2 was trained with these words.
_VIDEO_INTRO = "You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
_UNITS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


class SmolVlm(Family):
    title, model_types = "SmolVLM, Idefics3", ("idefics3",)
    has_run_on_real_weights = True
    placeholder, fillers = "<image>", ("<image>",)

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        super().__init__(checkpoint, options)
        vision, images = self.config.vision_config, self.processor.image_processor
        self._tile, self._longest = images.max_image_size["longest_edge"], images.size["longest_edge"]
        self._filter, self._splits = images.resample, images.do_image_splitting
        self._side = self._tile // vision.patch_size // self.config.scale_factor
        self.vision_width = vision.hidden_size
        added = checkpoint.tokenizer.added_tokens_decoder.values()
        self._writes_pages = any(token.content == "<doctag>" for token in added)
        self.tile_bytes = working_bytes(vision, self._tile)
        # Where the config leaves the heads out, mlx-vlm and transformers guess differently.
        if checkpoint.folder:
            vision.num_attention_heads = checkpoint.saved("vision_config").get("num_attention_heads", 16)

    @classmethod
    def matches_mlx_vlm(cls, checkpoint: Checkpoint) -> bool:
        """mlx-vlm ignores rotary scaling here, and misplaces patches unless a side has a power of two."""
        vision, text = checkpoint.model.config.vision_config, checkpoint.saved("text_config")
        return (vision.image_size // vision.patch_size).bit_count() == 1 and not is_scaled(rope_of(text))

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        detail = detail or self.detail
        return (self._tile, self._tile) if detail == "low" else self._mosaic(width, height, detail)

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        if detail == "low" or not self._splits:
            return self._whole(picture, self._longest)
        tile, (width, height) = self._tile, self._mosaic(picture.width, picture.height, detail)
        if (width, height) == (tile, tile):
            return self._whole(picture, self._longest)
        image = self._resized(picture, (width, height), self._edge(detail))
        tiles, markup = [], ""
        for row in range(height // tile):
            for column in range(width // tile):
                tiles.append(image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)))
                markup += self._markup(f"<row_{row + 1}_col_{column + 1}>")
            markup += "\n"
        # A tile is known by its pixels, so equal ones are encoded once.
        tiles = tiles if self.is_exact else with_blanks_alike(tiles)
        visuals = [self._visual(f"{Picture.of(one, one.size).digest} tile", one) for one in tiles]
        visuals.append(self._visual(f"{picture.digest} {detail}", image.resize((tile, tile), self._filter)))
        return PreparedMedia(
            "image", tuple(visuals), f"{markup}\n{self._markup()}{_BOUNDARY}", (width, height)
        )

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        siglip = Siglip(model.vision_model, ops, self.config.vision_config, self.processor.image_processor)
        project = ops.linear(model.connector.modality_projection.proj)
        side, scale = self._side, self.config.scale_factor

        def encode(visuals: Sequence[Visual]) -> list[Features]:
            patches = siglip(tiles_of(visuals))
            blocks = patches.reshape(len(visuals) * side, scale, side, -1).swapaxes(1, 2)
            tokens = project(blocks.reshape(len(visuals) * side**2, -1))
            return tile_features(visuals, patches, tokens, ops)

        return encode

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        """Int8 harms the prompt's text, but hardly the image's tokens, whose errors average out.

        It moves an answer about as far as bfloat16 does, which is too far for one that copies a page.
        """
        text = self.config.text_config
        is_small = 3 * text.num_hidden_layers * text.hidden_size * text.intermediate_size <= _MOST_COPIED
        rotary = self.rotary(heads_of(text).dim)
        rounds_media = ops.is_int8 and is_small
        rounds_answers = rounds_media and ops.has_fine_bytes and not self._writes_pages
        return llama(model.language_model, ops, text, rotary, None, rounds_media, rounds_answers)

    def _whole(self, picture: Picture, longest: int) -> PreparedMedia:
        size = self._tile, self._tile
        key = f"{picture.digest} {'low' if longest == self._longest else longest}"
        visual = self._visual(key, self._resized(picture, size, longest))
        return PreparedMedia("image", (visual,), self._markup() + _BOUNDARY, size)

    def _resized(self, picture: Picture, size: Size, longest: int) -> Image.Image:
        """The processor resizes twice. Where its first size is large, only float32 does so too."""
        image = picture.image
        if longest <= self._tile or (self.is_exact and image.size == (picture.width, picture.height)):
            image = image.resize(_fitted(*image.size, longest), self._filter)
        return image.resize(size, self._filter)

    def _edge(self, detail: Detail) -> int:
        return int(self._longest if detail == "high" else min(self._longest, 2 * self._tile))

    def _mosaic(self, width: int, height: int, detail: Detail) -> Size:
        width, height = _fitted(width, height, self._edge(detail))
        long = math.ceil(max(width, height) / self._tile) * self._tile
        short = int(long / (width / height)) if width >= height else int(long * (width / height))
        short = max(1, math.ceil(short / self._tile)) * self._tile
        return (long, short) if width >= height else (short, long)

    def _visual(self, key: str, tile: Image.Image) -> Visual:
        return Visual(key, self._side**2, 1.0, {"tiles": np.asarray(tile)[None]}, (self._side, self._side))

    def _markup(self, name: str = "<global-img>") -> str:
        return f"{_BOUNDARY}{name}{self.placeholder * self._side**2}"


class SmolVlm2(SmolVlm):
    title, model_types, video = "SmolVLM2", ("smolvlm",), "timed"
    has_run_on_real_weights = True

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        sampling = getattr(self.processor.image_processor, "video_sampling", {})
        longest = sampling.get("video_size", {}).get("longest_edge", self._longest)
        frames = [self._whole(frame, longest) for frame in clip.frames]
        length = timedelta(seconds=int(clip.end - clip.start))
        markup = _VIDEO_INTRO.format(count=in_words(len(frames)), length=length)
        for frame, time in zip(frames, clip.times, strict=True):
            minutes, seconds = divmod(int(max(0, time - clip.start)), 60)
            markup += f"\nFrame from {minutes:02}:{seconds:02}:{frame.markup}"
        # The template leaves out the space after "User:" before an image, but not before a video.
        return PreparedMedia("video", tuple(frame.visuals[0] for frame in frames), f" {markup}\n\n")


def in_words(number: int) -> str:
    """Spells a count as the processor's num2words does. That package needs one that has no wheel."""
    if number < 20:
        return _UNITS.split()[number]
    if number < 100:
        return _TENS.split()[number // 10 - 2] + (f"-{in_words(number % 10)}" if number % 10 else "")
    size, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    many, rest = divmod(number, size)
    return f"{in_words(many)} {name}" + (f"{' and' if rest < 100 else ','} {in_words(rest)}" if rest else "")


def _fitted(width: int, height: int, longest: int) -> Size:
    """Gives the size with that longest edge, and the other rounded up to an even number."""
    short = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    short = max(1, short + short % 2)
    return (longest, short) if width >= height else (short, longest)
