"""Boxes from an open-vocabulary detector: every instance of a thing, without those that overlap."""

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Request
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Size
from vlmbatch.models.encoders import Detector
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.localize.detections import Detection, Detections, areas, shared_areas
from vlmbatch.tasks.scoring import without_article
from vlmbatch.tasks.vectors import text_vectors

_PROMPT = "a photo of a {}"
# Without --min-score, a box needs this score, and this share of the score of its phrase's best box.
_MIN_SCORE, _MIN_SHARE_OF_BEST = 0.06, 1 / 3
_MAX_IOU = 0.5
_REMEMBERED_PHRASES = 4096
_MAP_SIDE, _FULL_HEAT = 128, 0.3  # a map is as hot as it gets at this score, or at its best if that is higher


class DetectorBoxes:
    """Scores each box that the model predicts against each phrase alone."""

    def __init__(self, model: Detector, min_score: float | None, makes_maps: bool) -> None:
        self._model, self._min_score, self._makes_maps = model, min_score, makes_maps
        self._known: dict[str, np.ndarray] = {}  # the vectors of recent phrases

    def vectors(self, phrases: list[str]) -> Work[list[np.ndarray]]:
        known = self._known  # other threads may add to it, but none takes from it
        if len(known) > _REMEMBERED_PHRASES + len(phrases):
            known = self._known = {phrase: known[phrase] for phrase in phrases if phrase in known}
        if new := [phrase for phrase in phrases if phrase not in known]:
            vectors = yield from text_vectors(self._model, map(self._prompt, new))
            known.update(zip(new, vectors, strict=True))
        return [known[phrase] for phrase in phrases]

    def find(self, image: PreparedMedia, size: Size, phrases: list[str]) -> Work[Detections]:
        vectors = yield from self.vectors(phrases)
        (features,) = (yield Request([], image.visuals, self._model.features)).features
        boxes, found = self._model.boxes(features, size).clip(0, 1), Detections()
        is_inside = areas(boxes) > 0  # a padded image has boxes that lie wholly in the padding
        for phrase, vector in zip(phrases, vectors, strict=True):
            scores = self._model.scores(features, vector)
            usual = max(_MIN_SCORE, _MIN_SHARE_OF_BEST * scores.max(initial=0, where=is_inside))
            passes = is_inside & (scores >= (usual if self._min_score is None else self._min_score))
            for index in without_overlaps(boxes, scores, np.flatnonzero(passes)):
                found.boxes.append(Detection(phrase, tuple(boxes[index].tolist()), float(scores[index])))
            if self._makes_maps:
                found.maps[phrase] = _heat(boxes[is_inside], scores[is_inside])
        return found

    def _prompt(self, phrase: str) -> str:
        """The model reads few tokens, so a long phrase gets all of them."""
        if self._model.reads_whole(prompt := _PROMPT.format(without_article(phrase))):
            return prompt
        if not self._model.reads_whole(phrase):
            advice = "shorten it to about ten words, or use a vision-language model"
            shown = phrase if len(phrase) <= 80 else f"{phrase[:80]}..."
            raise RowError("too_large", f"The detector cannot read all of the phrase {shown!r}; {advice}.")
        return phrase


def without_overlaps(boxes: np.ndarray, scores: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Non-maximum suppression: gives the candidates, best first, that overlap no better one too much."""
    rest, kept, sizes = candidates[np.argsort(-scores[candidates], kind="stable")], [], areas(boxes)
    while len(rest):
        best, rest = rest[0], rest[1:]
        shared = shared_areas(boxes[best], boxes[rest])
        rest = rest[shared <= _MAX_IOU * (sizes[best] + sizes[rest] - shared)]
        kept.append(int(best))
    return kept


def _heat(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each place gets the score of the best box that holds it."""
    heat, order = Image.new("F", (_MAP_SIDE, _MAP_SIDE)), np.argsort(scores)
    corners = np.hstack([np.floor(boxes[:, :2] * _MAP_SIDE), np.ceil(boxes[:, 2:] * _MAP_SIDE)]).astype(int)
    for box, score in zip(corners[order].tolist(), scores[order].tolist(), strict=True):
        heat.paste(score, box)
    return np.asarray(heat) / scores.max(initial=_FULL_HEAT)
