"""Boxes from a model without grounding training: is the thing there, and which parts of the image show it?"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vlmbatch.media.decoded import Picture, Size
from vlmbatch.models.grounding import Edges
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.tasks.base import Work, features_of
from vlmbatch.tasks.localize.detections import Detection, Detections
from vlmbatch.tasks.localize.heatmaps import PatchGraph, as_heat, boxes_in
from vlmbatch.tasks.localize.pointing import PointingHeads, find_heads, seeds
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.scoring import PRESENCE_QUESTION, YesOrNo, fill_phrase
from vlmbatch.tasks.yes_no import probability

_Map = tuple[str, float, np.ndarray]  # a phrase, the probability that its thing is there, and its map
_MIN_PRESENCE = 0.5
_THUMBNAIL = 128
_LONGEST_SIDE = 1024  # of an image that is cropped
_CELLS = 4  # along a side; each crop is two cells by two
_MAP_SIDE = 32
# Other phrases make another task, but the heads depend on the model alone.
_known_heads: weakref.WeakKeyDictionary[Prompter, PointingHeads] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class RelevanceInput:
    media: PreparedMedia
    image: Image.Image  # as much of the pixels as is needed once the model has answered


def min_size(model: Prompter, width: int, height: int) -> Size:
    if model.gives_attention:
        return model.min_size(width, height, "low")
    scale = min(1, _LONGEST_SIDE / max(width, height))
    return max(_CELLS, round(width * scale)), max(_CELLS, round(height * scale))


def preprocess(model: Prompter, picture: Picture) -> RelevanceInput:
    media = model.preprocess(picture, "low", patches=model.gives_attention)
    if not model.gives_attention:
        return RelevanceInput(media, picture.image.resize(min_size(model, *picture.image.size)))
    small = picture.image.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
    seen = [edge * _THUMBNAIL for edge in _inverse(media.content)]
    return RelevanceInput(media, small.transform(small.size, Image.Transform.EXTENT, seen, fillcolor="grey"))


class Relevance:
    """Its maps cover the original, and are NaN where the model did not see it."""

    def __init__(self, model: Prompter, maps_absent: bool) -> None:
        """`maps_absent` asks for maps also of the things that are not there."""
        self._model, self._maps_absent = model, maps_absent
        # Models differ in whether their template leaves room for a space before the answer.
        self._answers = YesOrNo(model, [("\n", ""), (":", " ")])

    def prepare(self) -> Work[None]:
        if self._model.gives_attention and self._model not in _known_heads:
            _known_heads[self._model] = yield from find_heads(self._model)

    def find(self, view: RelevanceInput, phrases: list[str]) -> Work[Detections]:
        method, found = self._by_attention if self._model.gives_attention else self._by_crops, Detections()
        for phrase, score, values in (yield from method(view, phrases)):
            heat = as_heat(values)
            found.maps[phrase] = heat * score
            if score > _MIN_PRESENCE:
                found.boxes += [Detection(phrase, edges, score * share) for edges, share in boxes_in(heat)]
        return found

    def _by_attention(self, view: RelevanceInput, phrases: list[str]) -> Work[list[_Map]]:
        """Encodes the image once, and spreads the model's attention over the patches that look alike."""
        media, heads = view.media, _known_heads[self._model]
        works: list[Work] = [self._presence(media, phrases), seeds(heads, self._model, media, phrases)]
        works.append(features_of([media], "patches"))
        presence, spots, patches = yield from together(works)
        if not presence:
            return []
        graph = PatchGraph(patches[0], view.image)
        return [
            (phrase, score, _part(graph.spread(spots[phrases.index(phrase)]), media.content))
            for phrase, score in presence.items()
        ]

    def _by_crops(self, view: RelevanceInput, phrases: list[str]) -> Work[list[_Map]]:
        """Asks again about nine overlapping crops. Each cell gets the mean answer of those that hold it."""
        if not (presence := (yield from self._presence(view.media, phrases))):
            return []
        totals = np.zeros((len(presence), _CELLS, _CELLS), np.float32)
        counts = np.zeros((_CELLS, _CELLS), np.float32)
        for row, column in itertools.product(range(_CELLS - 1), repeat=2):
            cells = zip((column, row, column + 2, row + 2), view.image.size * 2, strict=True)
            left, top, right, bottom = (cell * side // _CELLS for cell, side in cells)
            crop = view.image.crop((left, top, right, bottom))
            media = self._model.preprocess(Picture.of(crop, crop.size), "low")
            odds = yield from self._log_odds(media, presence)
            totals[:, row : row + 2, column : column + 2] += np.reshape(odds, (-1, 1, 1))
            counts[row : row + 2, column : column + 2] += 1
        coarse = map(Image.fromarray, totals / counts)
        maps = (np.asarray(one.resize((_MAP_SIDE, _MAP_SIDE), Image.Resampling.BILINEAR)) for one in coarse)
        return list(zip(presence, presence.values(), maps, strict=True))

    def _presence(self, media: PreparedMedia, phrases: list[str]) -> Work[dict[str, float]]:
        """Gives the phrases that need a map, each with the probability that its thing is there."""
        presence = zip(phrases, map(probability, (yield from self._log_odds(media, phrases))), strict=True)
        return {phrase: score for phrase, score in presence if self._maps_absent or score > _MIN_PRESENCE}

    def _log_odds(self, media: PreparedMedia, phrases: Iterable[str]) -> Work[list[float]]:
        # Adding "Answer yes or no" makes small models say no to a quarter of what is there.
        questions = (fill_phrase(PRESENCE_QUESTION, phrase) for phrase in phrases)
        return together(self._answers.log_odds(self._model.prompt([media, one])) for one in questions)


def _inverse(content: Edges) -> Edges:
    """The edges of what the model saw, as shares of the original."""
    left, top, right, bottom = content
    width, height = right - left, bottom - top
    return -left / width, -top / height, (1 - left) / width, (1 - top) / height


def _part(values: np.ndarray, edges: Edges) -> np.ndarray:
    """The cells of a map that lie between `edges`, with NaN for those beyond the map."""

    def cells(count: int, start: float, end: float) -> np.ndarray:
        steps = min(max(1, round((end - start) * count)), 16 * count)
        middles = np.floor((start + (np.arange(steps) + 0.5) / steps * (end - start)) * count).astype(int)
        # However thin the part that was seen, one cell of it is kept.
        middles[steps // 2] = np.clip(middles[steps // 2], 0, count - 1)
        return middles.clip(-1, count) + 1

    bordered = np.pad(values, 1, constant_values=np.nan)
    return bordered[np.ix_(cells(len(values), *edges[1::2]), cells(values.shape[1], *edges[::2]))]
