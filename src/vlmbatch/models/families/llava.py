"""LLaVA and LLaVA-NeXT: tiles through CLIP or SigLIP, with a token of the language model for each patch."""

import math
from collections.abc import Callable, Sequence

import mlx.nn as nn
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.media.decoded import Picture, Size
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Decoder, heads_of, llama
from vlmbatch.models.families.square import SquareFamily
from vlmbatch.models.family import TILE, Tower
from vlmbatch.models.groups import as_index
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.repairs import tower_activation
from vlmbatch.models.towers.siglip import ACTIVATIONS, features_of, tile_features, tiles_of
from vlmbatch.options import Detail, ModelOptions

_LARGEST_SQUARE = 2048


class Llava(SquareFamily):
    title, model_types = "LLaVA, JoyCaption", ("llava",)
    placeholder, fillers = "<image>", ("<image>",)

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        token = checkpoint.tokenizer.convert_ids_to_tokens(checkpoint.model.config.image_token_index)
        self.placeholder, self.fillers = token, (token,)
        super().__init__(checkpoint, options)
        self._activation = ACTIVATIONS[_activation(checkpoint)]
        self._pads = bool(getattr(self.images, "do_pad", False))

    @classmethod
    def can_batch(cls, checkpoint: Checkpoint) -> bool:
        config = checkpoint.model.config
        is_clip = config.vision_config.model_type == "clip_vision_model"
        return (
            super().can_batch(checkpoint)
            and isinstance(config.vision_feature_layer, int)
            and config.vision_feature_select_strategy == ("default" if is_clip else "full")
            and _activation(checkpoint) in ACTIVATIONS
        )

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        """Gives the size of the whole image, where the tile is cut from its middle or padded around it."""
        if not (shortest := self.images.size.get("shortest_edge")):
            return self.edge, self.edge
        measure = max(width, height) if self._pads else min(width, height)
        return max(1, int(shortest * width / measure)), max(1, int(shortest * height / measure))

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        image, edge = picture.image, self.edge
        if self._pads:
            square, content = self._padded(image)
        else:
            width, height = self.min_size(picture.width, picture.height, detail)
            left, top = (width - edge) // 2, (height - edge) // 2
            across, down = image.width / width, image.height / height
            box = left * across, top * down, (left + edge) * across, (top + edge) * down
            square = image.resize((edge, edge), self.images.resample, box)
            content = -left / edge, -top / edge, (width - left) / edge, (height - top) / edge
        return PreparedMedia("image", (self.tile(picture, square),), self.markup(), (edge, edge), content)

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        see = self.seeing(model, ops)
        return lambda visuals: tile_features(visuals, *see(tiles_of(visuals)), ops)

    def seeing(self, model: nn.Module, ops: Ops) -> Callable[[Sequence[np.ndarray]], tuple[Tensor, Tensor]]:
        """Maps tiles to their patches and their tokens, each [tile, row, column, width]."""
        depth = self.config.vision_feature_layer % (self.config.vision_config.num_hidden_layers + 1)
        siglip = self.siglip(model, ops, activation=self._activation, depth=depth)
        projector = model.multi_modal_projector
        up, down = ops.linear(projector.linear_1, activation="gelu"), ops.linear(projector.linear_2)

        def see(tiles: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
            patches = siglip(tiles)
            return patches, down(up(patches.reshape(-1, patches.shape[3]))).reshape(*patches.shape[:3], -1)

        return see

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        text = self.config.text_config
        window = self.settings.get("sliding_window") if text.model_type == "mistral" else None
        return llama(model.language_model, ops, text, self.rotary(heads_of(text).dim), window)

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
    return tower_activation(vars(checkpoint.model.config.vision_config) | checkpoint.saved("vision_config"))


class LlavaNext(Llava):
    """It shows the whole image as one tile, and then a mosaic of tiles that is read line by line.

    A mosaic's grid is its rows and columns of tokens, and then those of tiles.
    """

    title, model_types = "LLaVA-NeXT", ("llava_next",)

    @classmethod
    def matches_mlx_vlm(cls, checkpoint: Checkpoint) -> bool:
        return False  # it lays out the mosaic differently from transformers

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        if (detail or self.detail) == "low":
            return self.edge, self.edge
        inner = _within(width, height, self._canvas(width, height))
        return max(inner[0], self.edge), max(inner[1], self.edge)

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        size = self.edge, self.edge
        whole = self.tile(picture, picture.image.resize(size, self.images.resample))
        rest = Visual("end of line", 1, 0.0, None) if detail == "low" else self._mosaic(picture)
        return PreparedMedia("image", (whole, rest), self.fillers[0] * (whole.tokens + rest.tokens), size)

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        see, xp, newline = self.seeing(model, ops), ops.xp, ops.copy(ops.tensor(model.image_newline))

        def in_lines(tokens: Tensor, rows: int, columns: int, down: int, across: int) -> Tensor:
            tokens = tokens.reshape(down, across, self.side, self.side, -1).swapaxes(1, 2)
            tokens = tokens.reshape(down * self.side, across * self.side, -1)
            top, left = (tokens.shape[0] - rows) // 2, (tokens.shape[1] - columns) // 2
            lines = [tokens[top : top + rows, left : left + columns], xp.tile(newline, (rows, 1, 1))]
            return xp.concatenate(lines, axis=1)

        def see_once(tiles: list[np.ndarray]) -> tuple[Tensor, Tensor]:
            """Equal tiles, such as blank ones, go through the tower as one."""
            keys = [tile.tobytes() for tile in tiles]
            distinct = dict(zip(keys, tiles, strict=True))
            places = as_index(xp, np.array([list(distinct).index(key) for key in keys]))
            patches, tokens = see(list(distinct.values()))
            return patches[places], tokens[places]

        def encode(visuals: Sequence[Visual]) -> list[Features]:
            tiles, start, results = tiles_of(visuals), 0, []
            patches, tokens = see_once(tiles) if tiles else ((), ())
            for visual in visuals:
                if not visual.pixels:
                    results.append({"tokens": newline[None]})
                    continue
                own = slice(start, start := start + len(visual.pixels["tiles"]))
                lines = in_lines(tokens[own], *visual.grid) if len(visual.grid) > 2 else tokens[own]
                seen = patches[own].reshape(-1, self.side, self.vision_width)
                results.append(features_of(visual, seen, {"tokens": lines.reshape(visual.tokens, -1)}, ops))
            return results

        return encode

    def _canvas(self, width: int, height: int) -> Size:
        """Of the sizes that the model knows, the smallest that loses the fewest pixels."""
        from transformers.image_processing_utils import select_best_resolution

        down, across = select_best_resolution((height, width), self.images.image_grid_pinpoints)
        return across, down

    def _mosaic(self, picture: Picture) -> Visual:
        edge, (width, height) = self.edge, (picture.width, picture.height)
        canvas = Image.new("RGB", self._canvas(width, height))
        inner = picture.image.resize(_within(width, height, canvas.size), self.images.resample)
        canvas.paste(inner, ((canvas.width - inner.width) // 2, (canvas.height - inner.height) // 2))
        down, across = canvas.height // edge, canvas.width // edge
        tiles = np.asarray(canvas).reshape(down, edge, across, edge, 3).swapaxes(1, 2)
        rows, columns = down * self.side, across * self.side
        if width / height > columns / rows:
            rows = _unpadded(rows, height * (columns / width))
        else:
            columns = _unpadded(columns, width * (rows / height))
        pixels, work = {"tiles": tiles.reshape(-1, edge, edge, 3)}, math.prod(canvas.size) / TILE**2
        grid = rows, columns, down, across
        return Visual(f"{picture.digest} mosaic", rows * (columns + 1), work, pixels, grid)


def _within(width: int, height: int, canvas: Size) -> Size:
    scale = min(canvas[0] / width, canvas[1] / height)
    return min(canvas[0], math.ceil(width * scale)), min(canvas[1], math.ceil(height * scale))


def _unpadded(tokens: int, filled: float) -> int:
    """As many tokens are cut from each end. Of a sliver, at least one is left."""
    return tokens - 2 * ((tokens - max(1, int(round(filled, 7)))) // 2)
