"""Finds where a model looks when it speaks of a thing. Few of its attention heads point at the thing."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from vlmbatch.engine.requests import Attend, Branch
from vlmbatch.media.decoded import Picture
from vlmbatch.models.grounding import Edges
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.tasks.base import Work, result_of
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.scoring import PRESENCE_QUESTION, fill_phrase

_SIDE = 512
_COLOURS = ("red", "blue", "green", "yellow", "black", "white")


@dataclass(frozen=True, slots=True)
class _Probe:
    """A question and the start of its answer. The attention is that of the answer's last token."""

    question: str
    answer: str

    def shares(self, model: Prompter, image: PreparedMedia, phrase: str) -> Work[np.ndarray]:
        """How each head shares out what it gives to the image: [head, token]."""
        question, answer = fill_phrase(self.question, phrase), fill_phrase(self.answer, phrase)
        prompt = model.prompt([image, question], answer=answer)
        attention = yield from result_of(Branch(prompt, Attend()))
        given = attention.reshape(-1, attention.shape[-1])[:, prompt.places[0]].astype(np.float32)
        return given / np.maximum(given.sum(axis=1, keepdims=True), 1e-30)


_PROBES = (
    _Probe("What color is the {thing}?", "The {thing} is"),
    _Probe(PRESENCE_QUESTION, "Yes, there is {a_thing}"),
)
# Some spots draw attention whatever is asked. What they get for no thing in particular is taken off.
_BASELINE_PROBE = _Probe("Describe the {thing}.", "The {thing}")
_BASELINE_PHRASE, _BASELINE_WEIGHT = "thing", 0.3
_SCENES, _HEADS = 3, 8
_FLATTENING = 0.4  # the power of attention: its peaks say little about how far a thing reaches
PointingHeads = dict[_Probe, np.ndarray]  # for each probe, the heads of one model that point best


def find_heads(model: Prompter) -> Work[PointingHeads]:
    """They are those that put most attention on the named shape in generated scenes."""
    hits: dict[_Probe, list[np.ndarray]] = {probe: [] for probe in (*_PROBES, _BASELINE_PROBE)}
    for picture, places in map(scene, range(_SCENES)):
        image = model.preprocess(picture, "low")
        asked = [(probe, name) for probe in hits for name in places]
        shares = yield from together(probe.shares(model, image, name) for probe, name in asked)
        for (probe, name), own in zip(asked, shares, strict=True):
            hits[probe].append(own @ _covered(image, places[name]).ravel())
    return {probe: np.argsort(-np.mean(own, axis=0))[:_HEADS] for probe, own in hits.items()}


def seeds(
    heads: PointingHeads, model: Prompter, image: PreparedMedia, phrases: list[str]
) -> Work[np.ndarray]:
    """Gives each phrase's map of the image's tokens: [phrase, row, column]."""

    def seed(probe: _Probe, phrase: str) -> Work[np.ndarray]:
        return ((yield from probe.shares(model, image, phrase))[heads[probe]] ** _FLATTENING).mean(axis=0)

    works = [seed(probe, phrase) for phrase in phrases for probe in _PROBES]
    baseline, *own = yield from together([seed(_BASELINE_PROBE, _BASELINE_PHRASE), *works])
    maps = np.reshape(own, (-1, len(_PROBES), len(baseline))).mean(axis=1) - _BASELINE_WEIGHT * baseline
    return maps.reshape(-1, *image.visuals[0].grid)


def _covered(image: PreparedMedia, box: Edges) -> np.ndarray:
    """The share of each token's square that lies in a box."""

    def along(count: int, axis: int) -> np.ndarray:
        start, end = image.content[axis::2]
        low, high = ((start + edge * (end - start)) * count for edge in box[axis::2])
        cells = np.arange(count)
        return (np.minimum(cells + 1, high) - np.maximum(cells, low)).clip(0)

    rows, columns = image.visuals[0].grid
    return np.outer(along(rows, 1), along(columns, 0))


def _around(radii: list[float]) -> list[tuple[float, float]]:
    angles = [2 * math.pi * index / len(radii) for index in range(len(radii))]
    return [(0.5 + r * math.sin(a), 0.5 - r * math.cos(a)) for r, a in zip(radii, angles, strict=True)]


_OUTLINES = {  # each within the unit square
    "circle": _around([0.5] * 90),
    "square": [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0)],
    "triangle": [(0.0, 1.0), (1.0, 1.0), (0.5, 0.0)],
    "star": _around([0.5, 0.225] * 5),
}


def scene(number: int) -> tuple[Picture, dict[str, Edges]]:
    """Draws four coloured shapes, one in each quarter. The same number always gives the same picture."""
    rng = np.random.RandomState(number)  # unlike numpy's newer generators, its stream never changes
    ground = rng.randint(45, 95, (6, 6, 3)) + rng.randint(40, 90, (6, 6, 1))
    image = Image.fromarray(ground.astype(np.uint8)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pen, colours, places = ImageDraw.Draw(image), rng.permutation(len(_COLOURS)), {}
    for index, (name, outline) in enumerate(_OUTLINES.items()):
        # Each shape moves on from scene to scene, so that a head that stares at one spot scores badly.
        row, column = divmod(index ^ (3 * number) % 4, 2)
        size = rng.uniform(0.3, 0.41)
        x, y = (half / 2 + rng.uniform(0.015, 0.485 - size) for half in (column, row))
        corners = [((x + across * size) * _SIDE, (y + down * size) * _SIDE) for across, down in outline]
        pen.polygon(corners, _COLOURS[colours[index]])
        places[name] = x, y, x + size, y + size
    return Picture.of(image, image.size), places
