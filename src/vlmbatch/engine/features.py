"""Encodes each distinct visual once: recent features are kept in memory, and all on disk if asked."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from vlmbatch.engine.disk_cache import DiskCache
from vlmbatch.engine.plan import Plan
from vlmbatch.engine.requests import Features, Visual
from vlmbatch.engine.runner import Runner


class Encoder:
    def __init__(self, runner: Runner, disk: DiskCache | None) -> None:
        self._runner, self._disk = runner, disk
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._bytes = 0
        self.tiles = 0.0  # that have gone through the vision tower

    def encode(self, visuals: Sequence[Visual], plan: Plan) -> None:
        """Gives every visual its features, and lets go of its pixels."""
        missing: dict[str, list[Visual]] = {}
        for visual in visuals:
            if visual.features is None:
                missing.setdefault(visual.key, []).append(visual)
        for key in list(missing):
            if (known := self._look_up(key)) is not None:
                self._give(missing.pop(key), known, plan)
        for batch in _batches([twins[0] for twins in missing.values()], plan.step_tiles):
            for visual, features in zip(batch, self._runner.encode(batch), strict=True):
                self.tiles += visual.tiles
                if self._disk and features:
                    self._disk.put(
                        visual.key, {name: self._runner.to_host(one) for name, one in features.items()}
                    )
                self._give(missing[visual.key], features, plan)

    def forget(self) -> None:
        self._recent.clear()
        self._bytes = 0

    def _look_up(self, key: str) -> Features | None:
        if key in self._recent:
            return self._recent[key]
        stored = self._disk.get(key) if self._disk else None
        return stored and {name: self._runner.from_host(array) for name, array in stored.items()}

    def _give(self, twins: list[Visual], features: Features, plan: Plan) -> None:
        for visual in twins:
            visual.features, visual.pixels = features, None
        key = twins[0].key
        if features and key not in self._recent:
            self._recent[key] = features
            self._bytes += _size(features)
        if features:
            self._recent.move_to_end(key)
        while self._bytes > plan.feature_bytes:
            self._bytes -= _size(self._recent.popitem(last=False)[1])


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
