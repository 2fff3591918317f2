"""Pairs of entries: which are worth comparing, how they lie on each other, and what comparing them gave."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from vlmbatch.cache import CacheTable
from vlmbatch.duplicates import candidates
from vlmbatch.duplicates.comparison import DIFFERENT, Comparer, PairVerdict, has_same_length
from vlmbatch.duplicates.geometry import UNCROPPED, Placement
from vlmbatch.duplicates.reading import Entry
from vlmbatch.duplicates.threads import Threads
from vlmbatch.errors import RowError

Pair = tuple[int, int]  # of entries' numbers
_TYPICAL, _TYPICAL_OF_CONTRAST = 1.0, 0.035  # the most by which a copy's thumbnail differs
_MOST_OVERHANG = 0.016  # a pixel of a thumbnail


class Fit(NamedTuple):
    residual: float  # the typical difference of the aligned thumbnails
    whole: int
    part: int
    placement: Placement


class Pairs:
    """`on_compared` is told of each comparison, or its failure."""

    def __init__(
        self,
        entries: list[Entry],
        thumbnails: np.ndarray,
        comparer: Comparer,
        threads: Threads,
        kept: CacheTable,
        on_compared: Callable[[RowError | None], None],
    ) -> None:
        self.entries, self._thumbnails, self._comparer = entries, thumbnails, comparer
        self._threads, self._kept, self._on_compared = threads, kept, on_compared
        self.fits: dict[Pair, Fit] = {}  # with the lower number first
        self._verdicts: dict[Pair, PairVerdict] = {}

    def propose(self) -> None:
        key = "fits", [entry.key for entry in self.entries], self._comparer.settings
        if known := self._kept.read(key):
            for residual, whole, part, turn, edges in known["fits"]:
                self.add([Fit(residual, whole, part, Placement(turn, tuple(edges)))])
            return
        found = candidates.neighbours(self._thumbnails, max(1, self._threads.count))
        for _, fits in self._threads.map(lambda one: list(self._fitting(*one)), found, lambda _: False):
            assert not isinstance(fits, RowError)
            self.add(fits)
        plain = [(*fit[:3], fit.placement.turn, fit.placement.edges) for fit in self.fits.values()]
        self._kept.write(key, {"fits": plain})

    def add(self, fits: Iterable[Fit]) -> None:
        for fit in fits:
            pair = ordered(fit.whole, fit.part)
            if pair not in self.fits or fit.residual < self.fits[pair].residual:
                self.fits[pair] = fit

    def may_pair(self, one: int, other: int) -> bool:
        """The segments or pages of one file are not each other's copies."""
        entries = self.entries[one], self.entries[other]
        return entries[0].files[0].contents != entries[1].files[0].contents and has_same_length(*entries)

    def verdict(self, one: int, other: int) -> PairVerdict:
        """Two that have not been compared count as different."""
        found = self._verdicts.get(ordered(one, other), DIFFERENT)
        return found.swapped() if other < one else found

    def compare(self, pairs: Iterable[Pair]) -> None:
        new = sorted({ordered(*pair) for pair in pairs} - self._verdicts.keys())

        def downloads(pair: Pair) -> bool:
            return any(self.entries[number].is_remote for number in pair)

        for pair, verdict in self._threads.map(self._compared, new, downloads):
            self._verdicts[pair] = DIFFERENT if isinstance(verdict, RowError) else verdict
            self._on_compared(verdict if isinstance(verdict, RowError) else None)

    def _compared(self, pair: Pair) -> PairVerdict:
        key = "verdict", [self.entries[number].key for number in pair], self._comparer.settings
        if known := self._kept.read(key):
            return PairVerdict(known["difference"], tuple(known["may_keep"]), known["original"])
        turns = np.arange(8)
        tried = chain(
            self._fitting(pair[0], 8 * pair[1] + turns), self._fitting(pair[1], 8 * pair[0] + turns)
        )
        fit = self.fits.get(pair) or min(tried, key=lambda one: one.residual, default=None)
        if fit is None:
            return DIFFERENT
        verdict = self._comparer.compare(self.entries[fit.whole], self.entries[fit.part], fit.placement)
        verdict = verdict if fit.whole == pair[0] else verdict.swapped()
        self._kept.write(key, verdict._asdict())
        return verdict

    def _fitting(self, whole: int, keys: np.ndarray) -> Iterator[Fit]:
        keys = keys[[self.may_pair(whole, part) for part in (keys // 8).tolist()]]
        for part, about in candidates.best_crops(self._thumbnails, whole, keys) if len(keys) else ():
            own, other = self.entries[whole].part, self.entries[part].part
            is_same_size = own.size == other.size[:: -1 if about.turn & 4 else 1]
            if not (
                found := candidates.align(
                    self._thumbnails[whole], self._thumbnails[part], about, is_same_size
                )
            ):
                continue
            placement, leeway = found.placement, max(1, self._comparer.limit)
            most_worst, most_typical = math.inf, _TYPICAL + _TYPICAL_OF_CONTRAST * found.contrast
            if own.profile_bytes != other.profile_bytes:
                most_typical *= 2
            elif placement.shortfall(1, 1) > _MOST_OVERHANG:  # a crop's thumbnail has other pixels
                most_typical *= 1.2
            # Pages of one layout mostly have one size, at which a copy's thumbnail is all but the same.
            elif is_same_size and placement == Placement(0, UNCROPPED) and own.decoding == other.decoding:
                coarser = max(own.coarseness, other.coarseness)
                most_worst = (
                    0.6 + (0 if not coarser else 1 if own.coarseness == other.coarseness else 3) + coarser / 6
                )
            is_within = min(placement.overhang(), placement.inverse().overhang()) < _MOST_OVERHANG
            if is_within and found.worst <= most_worst * leeway and found.typical <= most_typical * leeway:
                yield Fit(found.typical, whole, part, placement)


def ordered(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)
