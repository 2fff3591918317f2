"""Encodes each distinct visual once: recent features are kept in memory, and all on disk if asked."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cachetools import LRUCache

from vlmbatch.cache import CacheTable
from vlmbatch.engine.plan import BatchPlan
from vlmbatch.engine.requests import Features, Visual
from vlmbatch.engine.runner import Runner

HostFeatures = dict[str, np.ndarray]


class Encoder:
    def __init__(self, runner: Runner, disk: CacheTable | None, memory: int, keeps_pixels: bool) -> None:
        """With `keeps_pixels`, a visual can be encoded again until its features are confirmed."""
        self._runner, self._disk, self._keeps_pixels = runner, disk, keeps_pixels
        self._unsaved: set[str] = set()
        self._recent: LRUCache[str, Features] = LRUCache(memory, _size)
        self.tiles = 0.0  # that have gone through the vision tower

    def encode(self, visuals: Sequence[Visual], plan: BatchPlan) -> None:
        """Gives every visual its features."""
        missing: dict[str, list[Visual]] = {}
        for visual in visuals:
            if visual.features is None:
                missing.setdefault(visual.key, []).append(visual)
        for key in list(missing):
            if (known := self._look_up(key)) is not None:
                self._give(missing.pop(key), known)
        for batch in _batches([duplicates[0] for duplicates in missing.values()], plan.step_tiles):
            for visual, features in zip(batch, self._runner.encode(batch), strict=True):
                self.tiles += visual.tiles
                if self._disk and features:
                    self._unsaved.add(visual.key)
                self._give(missing[visual.key], features)

    def take_unsaved(self, visuals: Iterable[Visual]) -> dict[str, HostFeatures]:
        """Brings the features that the disk lacks to the host, for `confirm` to save."""
        fresh = {one.key: one.features for one in visuals if one.features and one.key in self._unsaved}
        self._unsaved -= fresh.keys()
        to_host = self._runner.to_host
        return {key: {name: to_host(one) for name, one in own.items()} for key, own in fresh.items()}

    def confirm(self, visuals: Iterable[Visual], unsaved: dict[str, HostFeatures]) -> None:
        """Takes the visuals' features as sound: the device has reported no fault since it computed them."""
        for visual in visuals:
            visual.pixels = None
        for key, arrays in unsaved.items():
            assert self._disk
            if all(np.isfinite(array).all() for array in arrays.values()):
                self._disk.write(key, arrays)

    def forget(self, visuals: Iterable[Visual] = ()) -> None:
        """Drops the recent features, and those of the visuals that are not confirmed."""
        self._recent.clear()
        for visual in visuals:
            if visual.pixels is not None:
                visual.features = None

    def _look_up(self, key: str) -> Features | None:
        if key in self._recent:
            return self._recent[key]
        stored = self._disk.read(key) if self._disk else None
        return stored and {name: self._runner.from_host(array) for name, array in stored.items()}

    def _give(self, duplicates: list[Visual], features: Features) -> None:
        for visual in duplicates:
            visual.features, visual.pixels = features, visual.pixels if self._keeps_pixels else None
        if features and _size(features) <= self._recent.maxsize:
            self._recent[duplicates[0].key] = features


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())


def _batches(visuals: list[Visual], most_tiles: float) -> Iterator[list[Visual]]:
    batch: list[Visual] = []
    for visual in visuals:
        if batch and sum(one.tiles for one in batch) + visual.tiles > most_tiles:
            yield batch
            batch = []
        batch.append(visual)
    if batch:
        yield batch
