"""Compares images with labels or queries through a dual encoder, so that broad words work like narrow ones.

Such a model learnt from captions, which say "dog" far more often than "animal", so a photo of a dog is much
nearer to the first. A phrase that means a broad category is therefore credited with what the image gains from
that category's word to its best kind. The model itself tells which phrases mean a category, in any language.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlmbatch.models.encoders import DualEncoder
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.scoring import without_article
from vlmbatch.tasks.vectors import dot, kept_text_vectors, text_vectors, unit

PROMPTS = ("{}", "a photo of a {}")  # a phrase's vector is the mean of these texts'
# Together the categories should describe any image. Their kinds need only be near all that belongs to them.
KINDS = {
    category: kinds.split(", ")
    for category, kinds in {
        "animal": "dog, cat, horse, cattle, bird, fish, insect, reptile, wildlife, rodent",
        "person": "man, woman, child, crowd, athlete, worker",
        "plant": "tree, flower, leaves, houseplant",
        "food": "meal, fruit, vegetables, dessert, bread, meat",
        "drink": "coffee, wine, juice, beer",
        "vehicle": "car, truck, bus, train, motorcycle, bicycle, boat, aircraft",
        "building": "house, skyscraper, church, castle, factory, shop",
        "room": "kitchen, bathroom, bedroom, living room, office",
        "furniture": "chair, table, sofa, bed, cupboard",
        "appliance": "refrigerator, oven, washing machine",
        "kitchenware": "pan, plate, cup, cutlery",
        "tool": "hammer, wrench, saw, drill, power tool, garden tool",
        "machine": "engine, pump, generator, vending machine",
        "electronics": "computer, phone, television, camera, audio equipment",
        "musical instrument": "guitar, piano, drum, wind instrument",
        "sport": "ball game, tennis, winter sports, water sports, athletics, extreme sports",
        "clothing": "shirt, dress, coat, shoes, hat",
        "accessory": "bag, jewellery, watch, glasses",
        "toy": "doll, stuffed animal, board game",
        "weapon": "gun, sword",
        "landscape": "mountain, forest, beach, field, lake",
        "street": "road, pavement, parking lot",
        "document": "letter, receipt, form, book page, chart",
        "artwork": "painting, drawing, sculpture",
        "screenshot": "website, text message",
        "pattern": "texture, abstract shapes",
    }.items()
}
_CATEGORIES = list(KINDS)
_NARROW = {kind for kinds in KINDS.values() for kind in kinds}
# A phrase's cosine to a category, once the mean of all is taken from both: from where it starts to mean that
# category, and from where it wholly does. It does not if a kind is nearer to it by more than the margin.
_SIMILAR, _SAME, _KIND_MARGIN = 0.44, 0.52, 0.02
_NEAR_CATEGORIES = 3  # whose kinds a phrase is compared with


class _BroadPhrase(NamedTuple):
    number: int
    weight: float
    words: np.ndarray  # the vectors of its category, then of the kinds


class Phrases:
    """`handicap` is the cosine that a kind must gain to count, as the best of several is high by chance."""

    def __init__(self, model: DualEncoder, handicap: float, prompts: Sequence[str] = PROMPTS) -> None:
        self._model, self._handicap, self._prompts = model, handicap, prompts
        self._broad: list[_BroadPhrase] = []
        self._known: dict[tuple[str, ...], np.ndarray] = {}

    def prepare(self, texts: Sequence[str], keep: bool) -> Work[None]:
        """With `keep`, a later run with the same texts finds their vectors."""
        self.vectors = yield from self._encoded(texts, keep)
        for number, text in enumerate(texts):
            if without_article(text).lower() not in _NARROW:
                yield from self._note_if_broad(number)

    def categories(self) -> Work[np.ndarray]:
        return (yield from self._words(_CATEGORIES))

    def cosines(self, images: np.ndarray) -> np.ndarray:
        """Gives [image, phrase] from the images' vectors."""
        cosines = dot(images, self.vectors)
        for number, weight, words in self._broad:
            own = dot(images, words)
            cosines[:, number] += weight * (own[:, 1:].max(axis=1) - own[:, 0] - self._handicap).clip(0)
        return cosines

    def _note_if_broad(self, number: int) -> Work[None]:
        categories = yield from self.categories()
        phrase, centre = self.vectors[number : number + 1], categories.mean(axis=0)

        def likeness(words: np.ndarray) -> np.ndarray:
            return dot(unit(phrase - centre), unit(words - centre))[0]

        likenesses = likeness(categories)
        nearest = np.argsort(-likenesses)[:_NEAR_CATEGORIES]
        if (best := float(likenesses[nearest[0]])) <= _SIMILAR:
            return
        kinds = []
        for category in nearest:
            kinds.append((yield from self._words(KINDS[_CATEGORIES[category]])))
        if likeness(np.vstack(kinds)).max() < best + _KIND_MARGIN:
            weight = min(1, (best - _SIMILAR) / (_SAME - _SIMILAR))
            self._broad.append(_BroadPhrase(number, weight, np.vstack([categories[nearest[0]], kinds[0]])))

    def _words(self, words: list[str]) -> Work[np.ndarray]:
        if (key := tuple(words)) not in self._known:
            self._known[key] = yield from self._encoded(words, keep=True)
        return self._known[key]

    def _encoded(self, texts: Sequence[str], keep: bool) -> Work[np.ndarray]:
        prompted = [prompt.format(without_article(text)) for text in texts for prompt in self._prompts]
        vectors = yield from (kept_text_vectors if keep else text_vectors)(self._model, prompted)
        return unit(vectors.reshape(len(texts), len(self._prompts), -1).mean(axis=1))
