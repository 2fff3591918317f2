"""The base class of the families that take each image as one square tile."""

from typing import Any

import mlx.nn as nn
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Visual
from vlmbatch.media.decoded import Picture, Size
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.family import TILE, Family
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.towers.siglip import Siglip, working_bytes
from vlmbatch.options import Detail, ModelOptions


class SquareFamily(Family):
    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        super().__init__(checkpoint, options)
        vision, self.images = self.config.vision_config, self.processor.image_processor
        self.edge, self.vision_width = vision.image_size, vision.hidden_size
        self.side = self.edge // vision.patch_size  # in tokens
        self.tile_bytes = working_bytes(vision, max(TILE, self.edge))

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        return self.edge, self.edge

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        visual = self.tile(picture, picture.image.resize((self.edge, self.edge), self.images.resample))
        return PreparedMedia("image", (visual,), self.markup(), (self.edge, self.edge))

    def markup(self) -> str:
        return self.fillers[0] * self.side**2

    def tile(self, picture: Picture, square: Image.Image) -> Visual:
        pixels = {"tiles": np.asarray(square)[None]}
        return Visual(picture.digest, self.side**2, (self.edge / TILE) ** 2, pixels, (self.side, self.side))

    def siglip(self, model: nn.Module, ops: Ops, **more: Any) -> Siglip:
        return Siglip(model.vision_tower.vision_model, ops, self.config.vision_config, self.images, **more)
