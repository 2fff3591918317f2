"""Boxes from a model without grounding training: is the thing there, and which parts of the image show it?"""

import itertools
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Branch, Request
from vlmbatch.media.decoded import Picture, Size
from vlmbatch.models.grounding import Edges
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.tasks.base import RunRequest, Work
from vlmbatch.tasks.localize.detections import Detection, Detections
from vlmbatch.tasks.localize.heatmaps import PatchGraph, as_heat, boxes_in
from vlmbatch.tasks.localize.pointing import PointingHeads
from vlmbatch.tasks.scoring import PRESENCE_QUESTION, TokenLogprobs, YesOrNo, fill_phrase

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


class Relevance(ABC):
    """One way to get relevance maps from one model."""

    def __init__(self, model: Prompter, maps_absent: bool) -> None:
        """`maps_absent` asks for maps also of the things that are not there."""
        self._model, self._maps_absent = model, maps_absent
        # Models differ in whether their template leaves room for a space before the answer.
        self._answers = YesOrNo(model, [("\n", ""), (":", " ")])

    def prepare(self) -> Work[None]:
        yield from ()

    @staticmethod
    @abstractmethod
    def min_size(model: Prompter, width: int, height: int) -> Size: ...

    @staticmethod
    @abstractmethod
    def preprocess(model: Prompter, picture: Picture) -> RelevanceInput: ...

    @abstractmethod
    def find(self, view: RelevanceInput, phrases: list[str], run: RunRequest) -> Work[Detections]: ...

    def _questions(self, media: PreparedMedia, phrases: list[str]) -> list[Branch[TokenLogprobs]]:
        # Adding "Answer yes or no" makes small models say no to a quarter of what is there.
        questions = (fill_phrase(PRESENCE_QUESTION, phrase) for phrase in phrases)
        return [self._answers.branch(self._model.prompt([media, question])) for question in questions]

    def _to_map(self, phrases: list[str], results: list[TokenLogprobs]) -> dict[str, float]:
        """Gives the phrases that need a map, each with the probability that its thing is there."""
        presence = zip(phrases, self._answers.probabilities(results).tolist(), strict=True)
        return {phrase: p for phrase, p in presence if self._maps_absent or p > _MIN_PRESENCE}


class ByAttention(Relevance):
    """Encodes the image once, and spreads the model's attention over the patches that look alike."""

    def prepare(self) -> Work[None]:
        if self._model not in _known_heads:
            _known_heads[self._model] = yield from PointingHeads.find(self._model)

    @staticmethod
    def min_size(model: Prompter, width: int, height: int) -> Size:
        return model.min_size(width, height, "low")

    @staticmethod
    def preprocess(model: Prompter, picture: Picture) -> RelevanceInput:
        media = model.preprocess(picture, "low", patches=True)
        small = picture.image.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
        seen = [edge * _THUMBNAIL for edge in _inverse(media.content)]
        return RelevanceInput(
            media, small.transform(small.size, Image.Transform.EXTENT, seen, fillcolor="grey")
        )

    def find(self, view: RelevanceInput, phrases: list[str], run: RunRequest) -> Work[Detections]:
        media, heads, maps = view.media, _known_heads[self._model], {}
        questions, probes = self._questions(media, phrases), heads.branches(self._model, media, phrases)
        completion = yield from run(Request([*questions, *probes], media.visuals, ("patches",)))
        if presence := self._to_map(phrases, completion.results[: len(questions)]):
            seeds = heads.seeds(media, probes, completion.results[len(questions) :])
            graph = PatchGraph(completion.features[0]["patches"], view.image)
            for phrase in presence:
                maps[phrase] = _part(graph.spread(seeds[phrases.index(phrase)]), media.content)
        return _detections(presence, maps)


class ByCrops(Relevance):
    """Asks again about each of nine overlapping crops, for a model that does not give its attention."""

    @staticmethod
    def min_size(model: Prompter, width: int, height: int) -> Size:
        scale = min(1, _LONGEST_SIDE / max(width, height))
        return max(_CELLS, round(width * scale)), max(_CELLS, round(height * scale))

    @staticmethod
    def preprocess(model: Prompter, picture: Picture) -> RelevanceInput:
        size = ByCrops.min_size(model, *picture.image.size)
        return RelevanceInput(model.preprocess(picture, "low"), picture.image.resize(size))

    def find(self, view: RelevanceInput, phrases: list[str], run: RunRequest) -> Work[Detections]:
        completion = yield from run(Request(self._questions(view.media, phrases), view.media.visuals))
        presence = self._to_map(phrases, completion.results)
        maps = (yield from self._maps(view.image, list(presence))) if presence else []
        return _detections(presence, dict(zip(presence, maps, strict=True)))

    def _maps(self, image: Image.Image, phrases: list[str]) -> Work[list[np.ndarray]]:
        """Each cell gets the mean answer of the crops that hold it."""
        totals = np.zeros((len(phrases), _CELLS, _CELLS), np.float32)
        counts = np.zeros((_CELLS, _CELLS), np.float32)
        for row, column in itertools.product(range(_CELLS - 1), repeat=2):
            cells = zip((column, row, column + 2, row + 2), image.size * 2, strict=True)
            left, top, right, bottom = (cell * side // _CELLS for cell, side in cells)
            crop = image.crop((left, top, right, bottom))
            media = self._model.preprocess(Picture.of(crop, crop.size), "low")
            completion = yield Request(self._questions(media, phrases), media.visuals)
            odds = self._answers.log_odds(completion.results)
            totals[:, row : row + 2, column : column + 2] += np.reshape(odds, (-1, 1, 1))
            counts[row : row + 2, column : column + 2] += 1
        coarse = map(Image.fromarray, totals / counts)
        return [np.asarray(one.resize((_MAP_SIDE, _MAP_SIDE), Image.Resampling.BILINEAR)) for one in coarse]


def _detections(presence: dict[str, float], maps: dict[str, np.ndarray]) -> Detections:
    """The maps cover the original, and are NaN where the model did not see it."""
    found = Detections()
    for phrase, values in maps.items():
        heat, score = as_heat(values), presence[phrase]
        found.maps[phrase] = heat * score
        if score > _MIN_PRESENCE:
            found.boxes += [Detection(phrase, edges, score * strength) for edges, strength in boxes_in(heat)]
    return found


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
