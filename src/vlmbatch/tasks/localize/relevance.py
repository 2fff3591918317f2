"""Boxes from a model without grounding training: is the thing there, and which parts show it?"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.localize.found import Box, Found
from vlmbatch.tasks.localize.presence import Presence
from vlmbatch.tasks.localize.regions import as_heat, boxes_in

if TYPE_CHECKING:
    from PIL import Image

    from vlmbatch.media.decoded import Picture, Size
    from vlmbatch.models.prompter import PreparedMedia, Prompter

_LEAST_CHANCE = 0.5


@dataclass(frozen=True, slots=True)
class View:
    shown: PreparedMedia
    image: Image.Image  # as much of the pixels as is needed once the model has answered


class Relevance(ABC):
    """One way to get maps from one model."""

    def __init__(self, model: Prompter, maps_absent: bool) -> None:
        """`maps_absent` asks for maps also of the things that are not there."""
        self._model, self._presence, self._maps_absent = model, Presence(model), maps_absent

    def prepare(self) -> Steps[None]:
        yield from ()

    @staticmethod
    @abstractmethod
    def min_size(model: Prompter, width: int, height: int) -> Size: ...

    @staticmethod
    @abstractmethod
    def view(model: Prompter, picture: Picture) -> View: ...

    @abstractmethod
    def find(self, view: View, phrases: list[str], features: tuple[str, ...]) -> Steps[Found]: ...

    def _to_map(self, chances: dict[str, float]) -> list[str]:
        return [phrase for phrase, sure in chances.items() if self._maps_absent or sure > _LEAST_CHANCE]

    def _found(
        self, chances: dict[str, float], maps: dict[str, np.ndarray], pooled: list[np.ndarray]
    ) -> Found:
        """The maps cover the original, and are NaN where the model did not see it."""
        found = Found(pooled=pooled)
        for phrase, values in maps.items():
            heat, sure = as_heat(values), chances[phrase]
            found.maps[phrase] = heat * sure
            if sure > _LEAST_CHANCE:
                found.boxes += [Box(phrase, edges, sure * strength) for edges, strength in boxes_in(heat)]
        return found
