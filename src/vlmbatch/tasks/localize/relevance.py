"""Boxes from a model without grounding training: is the thing there, and where does the model look?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from vlmbatch.engine.requests import Attend, Branch, Request, Score
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.localize.found import Box, Found
from vlmbatch.tasks.localize.regions import outline

if TYPE_CHECKING:
    from vlmbatch.media.decoded import Picture, Size
    from vlmbatch.models.prompter import Prompter, Shown

View = Any


def prepare(model: Prompter) -> Steps[Any]:
    yield from ()


def needed(model: Prompter, width: int, height: int) -> Size:
    return model.needed(width, height, "low")


def view(model: Prompter, picture: Picture) -> Shown:
    return model.show(picture, "low", patches=True)


def find(model: Prompter, prepared: Any, shown: Shown, phrases: list[str], pooled: bool) -> Steps[Found]:
    answers = Score(tuple(model.vocabulary.continuation("Answer:", word) for word in (" Yes", " No")))
    branches = []
    for phrase in phrases:
        branches.append(Branch(model.prompt([shown, f"Is there a {phrase} in the image?"]), answers))
        branches.append(Branch(model.prompt([shown, f"Where is the {phrase}?"], answer=phrase), Attend()))
    completion = yield Request(branches, shown.visuals, ("patches", "pooled"))
    found = Found(pooled=[completion.features[0]["pooled"]] if pooled else [])
    for index, phrase in enumerate(phrases):
        (yes, no), attention = completion.results[2 * index : 2 * index + 2]
        chance = float(1 / (1 + np.exp(no.sum() - yes.sum())))
        seed = attention[..., branches[2 * index + 1].prompt.places[0]].mean(axis=(0, 1))
        heat, boxes = outline(seed.reshape(round(len(seed) ** 0.5), -1), completion.features[0]["patches"])
        found.maps[phrase] = heat * chance
        found.boxes += [Box(phrase, edges, chance * strength) for edges, strength in boxes if chance > 0.5]
    return found
