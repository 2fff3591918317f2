"""Relevance from a model that shows no attention: it is asked again about each of nine overlapping crops."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Request
from vlmbatch.media.decoded import Picture, Size
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.localize.found import Found, pooled_in
from vlmbatch.tasks.localize.relevance import Relevance, View

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter

_LONGEST_SIDE = 1024
_CELLS = 4  # a side; each crop is two cells by two
_MAP_SIDE = 32


class ByCrops(Relevance):
    @staticmethod
    def min_size(model: Prompter, width: int, height: int) -> Size:
        scale = min(1, _LONGEST_SIDE / max(width, height))
        return max(_CELLS, round(width * scale)), max(_CELLS, round(height * scale))

    @staticmethod
    def view(model: Prompter, picture: Picture) -> View:
        return View(
            model.preprocess(picture, "low"),
            picture.image.resize(ByCrops.min_size(model, *picture.image.size)),
        )

    def find(self, view: View, phrases: list[str], features: tuple[str, ...]) -> Steps[Found]:
        completion = yield Request(self._presence.branches(view.shown, phrases), view.shown.visuals, features)
        chances = self._presence.chances(phrases, completion.results)
        wanted = self._to_map(chances)
        maps = (yield from self._maps(view.image, wanted)) if wanted else []
        return self._found(chances, dict(zip(wanted, maps, strict=True)), pooled_in(completion))

    def _maps(self, image: Image.Image, phrases: list[str]) -> Steps[list[np.ndarray]]:
        """Each cell gets the mean answer of the crops that hold it."""
        totals, counts = (
            np.zeros((len(phrases), _CELLS, _CELLS), np.float32),
            np.zeros((_CELLS, _CELLS), np.float32),
        )
        for row, column in itertools.product(range(_CELLS - 1), repeat=2):
            cells = zip((column, row, column + 2, row + 2), image.size * 2, strict=True)
            left, top, right, bottom = (cell * side // _CELLS for cell, side in cells)
            crop = image.crop((left, top, right, bottom))
            shown = self._model.preprocess(Picture.of(crop, crop.size), "low")
            completion = yield Request(self._presence.branches(shown, phrases), shown.visuals)
            odds = [self._presence.odds(scores) for scores in completion.results]
            totals[:, row : row + 2, column : column + 2] += np.reshape(odds, (-1, 1, 1))
            counts[row : row + 2, column : column + 2] += 1
        coarse = map(Image.fromarray, totals / counts)
        return [np.asarray(one.resize((_MAP_SIDE, _MAP_SIDE), Image.Resampling.BILINEAR)) for one in coarse]
