"""LLaVA-NeXT: the whole image as one tile, and then a mosaic of tiles that is read line by line."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.media.decoded import Picture, Size
from vlmbatch.models.families.llava import Llava
from vlmbatch.models.family import TILE, Tower
from vlmbatch.models.ops import Ops
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.models.towers.parts import features_of
from vlmbatch.models.towers.siglip import tiles_of
from vlmbatch.options import Detail


class LlavaNext(Llava):
    """A mosaic's grid is its rows and columns of tokens, and then those of tiles."""

    title, model_types = "LLaVA-NeXT", ("llava_next",)

    def least_size(self, width: int, height: int, detail: Detail) -> Size:
        if detail == "low":
            return self.edge, self.edge
        inner = _within(width, height, self._canvas(width, height))
        return max(inner[0], self.edge), max(inner[1], self.edge)

    def show_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        size = self.edge, self.edge
        whole = self.tile(picture, picture.image.resize(size, self.images.resample))
        rest = Visual("end of line", 1, 0.0, None) if detail == "low" else self._mosaic(picture)
        return PreparedMedia("image", (whole, rest), self.fillers[0] * (whole.tokens + rest.tokens), size)

    def tower(self, model: Any, ops: Ops) -> Tower:
        see, xp, newline = self.seeing(model, ops), ops.xp, ops.copy(ops.tensor(model.image_newline))

        def in_lines(tokens: Tensor, rows: int, columns: int, down: int, across: int) -> Tensor:
            tokens = tokens.reshape(down, across, self.side, self.side, -1).swapaxes(1, 2)
            tokens = tokens.reshape(down * self.side, across * self.side, -1)
            top, left = (tokens.shape[0] - rows) // 2, (tokens.shape[1] - columns) // 2
            lines = [tokens[top : top + rows, left : left + columns], xp.tile(newline, (rows, 1, 1))]
            return xp.concatenate(lines, axis=1)

        def encode(visuals: Sequence[Visual]) -> list[Features]:
            tiles, start, results = tiles_of(visuals), 0, []
            patches, tokens = see(tiles) if tiles else ((), ())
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

        def merit(canvas: Size) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

        return max(((across, down) for down, across in self.images.image_grid_pinpoints), key=merit)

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
