"""Relevance from one look at the picture: the model's attention, spread over the patches that look alike."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Request
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.localize.found import Edges, Found, pooled_in
from vlmbatch.tasks.localize.pointing import Pointers
from vlmbatch.tasks.localize.relevance import Relevance, View
from vlmbatch.tasks.localize.spreading import Likeness

if TYPE_CHECKING:
    from vlmbatch.media.decoded import Picture, Size
    from vlmbatch.models.prompter import Prompter

_THUMBNAIL = 128
# Other phrases make another task, but the heads depend on the model alone.
_known: weakref.WeakKeyDictionary[Prompter, Pointers] = weakref.WeakKeyDictionary()


class ByAttention(Relevance):
    def prepare(self) -> Steps[None]:
        if self._model not in _known:
            _known[self._model] = yield from Pointers.find(self._model)

    @staticmethod
    def min_size(model: Prompter, width: int, height: int) -> Size:
        return model.min_size(width, height, "low")

    @staticmethod
    def view(model: Prompter, picture: Picture) -> View:
        shown = model.preprocess(picture, "low", patches=True)
        small = picture.image.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
        seen = [edge * _THUMBNAIL for edge in _inverse(shown.content)]
        return View(shown, small.transform(small.size, Image.Transform.EXTENT, seen, fillcolor="grey"))

    def find(self, view: View, phrases: list[str], features: tuple[str, ...]) -> Steps[Found]:
        shown, pointers = view.shown, _known[self._model]
        asking, looking = (
            self._presence.branches(shown, phrases),
            pointers.branches(self._model, shown, phrases),
        )
        completion = yield Request([*asking, *looking], shown.visuals, ("patches", *features))
        chances, maps = self._presence.chances(phrases, completion.results[: len(asking)]), {}
        if wanted := self._to_map(chances):
            seeds = pointers.seeds(shown, looking, completion.results[len(asking) :])
            likeness = Likeness(completion.features[0]["patches"], view.image)
            for phrase in wanted:
                maps[phrase] = _part(likeness.spread(seeds[phrases.index(phrase)]), shown.content)
        return self._found(chances, maps, pooled_in(completion))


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
        middles[steps // 2] = np.clip(
            middles[steps // 2], 0, count - 1
        )  # however thin the part that was seen
        return middles.clip(-1, count) + 1

    bordered = np.pad(values, 1, constant_values=np.nan)
    return bordered[np.ix_(cells(len(values), *edges[1::2]), cells(values.shape[1], *edges[::2]))]
