"""Forms groups in which every member has been compared with the keeper itself."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from vlmbatch.duplicates.comparison import DIFFERENT
from vlmbatch.duplicates.pairs import Pair, Pairs, ordered

_MOST_FAILURES, _MOST_SUFFERED = 2, 5  # after which an entry proposes no more pairs, and is in none
_MOST_KEEPERS = 4  # that are tried for a group
_CLEARLY = 1.15  # the factor by which a copy must fit one keeper better than another


class Group(NamedTuple):
    keeper: int
    copies: dict[int, float]  # with their differences from it


def find_groups(pairs: Pairs) -> list[Group]:
    """Gives every entry as a keeper, mostly with no copies, or as a copy."""
    near: dict[int, list[int]] = defaultdict(list)  # the likeliest last
    for fit in sorted(pairs.fits.values(), key=lambda fit: fit[:3], reverse=True):
        near[fit.whole].append(fit.part)
        near[fit.part].append(fit.whole)
    pending = _linked(pairs, near)
    found: dict[int, int] = {}  # each copy's keeper
    linked = {entry: own for own in map(frozenset, pending) for entry in own}
    while pending:
        for own, (keeper, copies) in zip(pending, _with_keepers(pairs, near, pending), strict=True):
            found |= dict.fromkeys(copies, keeper)
            own -= {keeper, *copies}
        pending = [own for own in pending if len(own) > 1]
    rivals = {
        copy: {keeper, *(one for one in near[copy] if one in linked[copy] and one not in found)}
        for copy, keeper in found.items()
    }
    owners = _best_keepers(pairs, rivals)
    groups = {number: Group(number, {}) for number in range(len(pairs.entries)) if number not in owners}
    for copy, (difference, keeper) in owners.items():
        groups[keeper].copies[copy] = difference
    return list(groups.values())


def _linked(pairs: Pairs, near: dict[int, list[int]]) -> list[set[int]]:
    """Joins copies, and copies of those. An entry tries its likeliest pairs first, outside its own set."""
    if not near:
        return []
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    waiting = {entry: list(others) for entry, others in near.items()}
    sets, failures = DisjointSet(waiting), Counter[int]()
    failed: set[Pair] = set()
    while waiting:
        tried: set[Pair] = set()
        at_risk = failures.copy()
        for entry in sorted(waiting, key=lambda one: pairs.fits[ordered(one, waiting[one][-1])][:3]):
            others = waiting[entry]
            while others and (sets.connected(entry, others[-1]) or failures[others[-1]] >= _MOST_SUFFERED):
                others.pop()
            # One that all others resemble, such as a blank form, is not compared with them all.
            if others and at_risk[others[-1]] < _MOST_SUFFERED * sets.subset_size(others[-1]):
                at_risk[others[-1]] += 1
                tried.add(ordered(entry, others.pop()))
        pairs.compare(tried)
        for pair in tried:
            if any((verdict := pairs.verdict(*pair)).may_keep):
                sets.merge(*pair)
            elif verdict == DIFFERENT and pair not in failed:
                failed.add(pair)
                failures.update(pair)
        waiting = {
            entry: others for entry, others in waiting.items() if others and failures[entry] < _MOST_FAILURES
        }
    return [own for own in sets.subsets() if len(own) > 1]


def _with_keepers(
    pairs: Pairs, near: dict[int, list[int]], sets: list[set[int]]
) -> Iterator[tuple[int, list[int]]]:
    """Finds in each set an entry that no other comes before, and its copies."""
    matches: list[dict[int, set[int]]] = [{} for _ in sets]  # of each keeper that was tried
    rivals = dict(enumerate(sets))
    while rivals:
        keepers = {at: _likeliest(pairs, own) for at, own in rivals.items()}
        spread, rivals = _spread(pairs, near, {keeper: sets[at] for at, keeper in keepers.items()}), {}
        for at, keeper in keepers.items():
            matches[at][keeper] = spread[keeper]
            before = {one for one in spread[keeper] if _comes_before(pairs, one, keeper)} - matches[at].keys()
            if before and len(matches[at]) < _MOST_KEEPERS:
                rivals[at] = before
    for own in matches:
        # The evidence may go round in a circle.
        losses = {one: sum(_comes_before(pairs, other, one) for other in own[one]) for one in reversed(own)}
        keeper = min(losses, key=losses.__getitem__)
        yield keeper, [other for other in own[keeper] if pairs.verdict(keeper, other).may_keep[0]]


def _spread(pairs: Pairs, near: dict[int, list[int]], sets: dict[int, set[int]]) -> dict[int, set[int]]:
    """Gives the matches of each set's keeper. It stops where they end, as a time lapse links thousands."""
    matches: dict[int, set[int]] = {keeper: set() for keeper in sets}
    seen, last = {keeper: {keeper} for keeper in sets}, {keeper: {keeper} for keeper in sets}
    while last:
        new = {
            keeper: {other for one in own for other in near[one] if other in sets[keeper]} - seen[keeper]
            for keeper, own in last.items()
        }
        pairs.compare((keeper, other) for keeper, own in new.items() for other in own)
        last = {}
        for keeper, own in new.items():
            seen[keeper] |= own
            if matching := {other for other in own if pairs.verdict(keeper, other) != DIFFERENT}:
                matches[keeper] |= matching
                last[keeper] = matching
    return matches


def _likeliest(pairs: Pairs, entries: set[int]) -> int:
    """Starting with the right one saves comparing all with another."""

    def rank(number: int) -> tuple[int, int, int]:
        entry = pairs.entries[number]
        return math.prod(entry.part.size), entry.files[0].size or 0, -number

    best = sorted(entries, key=rank, reverse=True)[:32]
    return min(best, key=lambda one: any(_comes_before(pairs, other, one) for other in best))


def _best_keepers(pairs: Pairs, rivals: dict[int, set[int]]) -> dict[int, tuple[float, int]]:
    """A small copy may fit two forms that differ in a word. One of them must fit clearly better."""
    pairs.compare((copy, keeper) for copy, keepers in rivals.items() for keeper in keepers)
    owners = {}
    for copy, keepers in rivals.items():
        verdicts = {keeper: pairs.verdict(keeper, copy) for keeper in keepers}
        best, *others = sorted(
            (one.difference, keeper) for keeper, one in verdicts.items() if one.may_keep[0]
        )
        if not others or others[0][0] > _CLEARLY * best[0]:
            owners[copy] = best
    return owners


def _comes_before(pairs: Pairs, one: int, other: int) -> bool:
    if not (verdict := pairs.verdict(one, other)).may_keep[0]:
        return False
    if verdict.original is not None:
        return verdict.original == 0
    return pairs.entries[one].files[0].precedence < pairs.entries[other].files[0].precedence
