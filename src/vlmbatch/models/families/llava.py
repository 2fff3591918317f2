"""LLaVA: one tile through CLIP or SigLIP, with a token of Llama or Qwen2 for each patch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Tensor
from vlmbatch.media.decoded import Picture, Size
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Decoder, heads_of, llama
from vlmbatch.models.families.square import SquareFamily
from vlmbatch.models.family import Tower
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.towers.siglip import tile_features, tiles_of
from vlmbatch.options import Detail, ModelOptions

_ACTIVATIONS = {"quick_gelu": "gelu_quick", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}
_LARGEST_SQUARE = 2048


class Llava(SquareFamily):
    title, model_types = "LLaVA", ("llava",)
    placeholder, fillers = "<image>", ("<image>",)

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        super().__init__(checkpoint, options)
        self._activation = _ACTIVATIONS[_activation(checkpoint)]
        self._pads = bool(getattr(self.images, "do_pad", False))

    @classmethod
    def can_batch(cls, checkpoint: Checkpoint) -> bool:
        config = checkpoint.model.config
        is_clip = config.vision_config.model_type == "clip_vision_model"
        return (
            super().can_batch(checkpoint)
            and isinstance(config.vision_feature_layer, int)
            and config.vision_feature_select_strategy == ("default" if is_clip else "full")
            and _activation(checkpoint) in _ACTIVATIONS
        )

    def least_size(self, width: int, height: int, detail: Detail) -> Size:
        """The size of the whole image, where the tile is cut from its middle or padded around it."""
        if not (shortest := self.images.size.get("shortest_edge")):
            return self.edge, self.edge
        measure = max(width, height) if self._pads else min(width, height)
        return max(1, int(shortest * width / measure)), max(1, int(shortest * height / measure))

    def show_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        image, edge = picture.image, self.edge
        if self._pads:
            square, content = self._padded(image)
        else:
            width, height = self.least_size(picture.width, picture.height, detail)
            left, top = (width - edge) // 2, (height - edge) // 2
            across, down = image.width / width, image.height / height
            box = left * across, top * down, (left + edge) * across, (top + edge) * down
            square = image.resize((edge, edge), self.images.resample, box)
            content = -left / edge, -top / edge, (width - left) / edge, (height - top) / edge
        return PreparedMedia("image", (self.tile(picture, square),), self.markup(), (edge, edge), content)

    def tower(self, model: Any, ops: Ops) -> Tower:
        see = self.seeing(model, ops)
        return lambda visuals: tile_features(visuals, *see(tiles_of(visuals)), ops)

    def seeing(self, model: Any, ops: Ops) -> Callable[[Sequence[np.ndarray]], tuple[Tensor, Tensor]]:
        """From tiles to their patches and their tokens, each [tile, row, column, width]."""
        depth = self.config.vision_feature_layer % (self.config.vision_config.num_hidden_layers + 1)
        siglip = self.siglip(model, ops, activation=self._activation, depth=depth)
        projector = model.multi_modal_projector
        up, down = ops.linear(projector.linear_1, activation="gelu"), ops.linear(projector.linear_2)

        def see(tiles: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
            patches = siglip(tiles)
            return patches, down(up(patches.reshape(-1, patches.shape[3]))).reshape(*patches.shape[:3], -1)

        return see

    def decoder(self, model: Any, ops: Ops) -> Decoder:
        text = self.config.text_config
        window = self.settings.get("sliding_window") if text.model_type == "mistral" else None
        return llama(model.language_model, ops, text, Rotary.of(heads_of(text).dim, self.rope), window)

    def _padded(self, image: Image.Image) -> tuple[Image.Image, tuple[float, float, float, float]]:
        if max(image.size) > _LARGEST_SQUARE:  # so that the square around a sliver stays small
            scale = _LARGEST_SQUARE / max(image.size)
            size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
            image = image.resize(size, self.images.resample)
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in self.images.image_mean))
        left, top = (side - image.width) // 2, (side - image.height) // 2
        square.paste(image, (left, top))
        content = left / side, top / side, (left + image.width) / side, (top + image.height) / side
        return square.resize((self.edge, self.edge), self.images.resample), content


def _activation(checkpoint: Checkpoint) -> str:
    is_clip = checkpoint.model.config.vision_config.model_type == "clip_vision_model"
    usual = "quick_gelu" if is_clip else "gelu_pytorch_tanh"
    return str(checkpoint.saved("vision_config").get("hidden_act", usual))
