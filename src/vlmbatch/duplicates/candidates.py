"""Proposes pairs from thumbnails alone, at a cost for each picture that hardly grows with their number.

A thumbnail's lowest frequencies describe it. The index holds them for each of the eight turns, and a picture
asks for its own and for those of some crops. Finer frequencies and crops then rank what the index gave.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from usearch.index import Index

from vlmbatch.duplicates.geometry import UNCROPPED, Placement, turned

SIDE = 64  # of a thumbnail
_COARSE, _FINE = 7, 14  # frequencies along each axis
_LEAST_COARSE, _LEAST_FINE, _SURE_FINE = 0.7, 0.8, 0.92  # cosines
_LEAST_CORRELATION = 0.97  # of aligned thumbnails
_SAME_PLACE = 2.0  # a residual that needs no aligning
_HITS_UNCROPPED, _HITS_OF_A_CROP = 16, 3
_KEPT_UNCROPPED, _KEPT_OF_A_CROP = 8, 2
_BLOCK = 128
_NO_MASK = np.empty((0, 0), np.uint8)

# What a copy may have lost at the two ends of an axis.
_SLIGHT = [(0, 0), (0.05, 0.05), (0.1, 0), (0, 0.1), (0.1, 0.1)]
_DEEP = [(0.2, 0), (0, 0.2), (0.14, 0.14), (0.2, 0.2)]
_ASKED = [
    *product(_SLIGHT, repeat=2),
    *product(_DEEP, [(0, 0)]),
    *product([(0, 0)], _DEEP),
    *product(_DEEP[:2], repeat=2),
    *zip(_DEEP[2:], _DEEP[2:], strict=True),
]
_CUTS = list(product((0, 0.035, 0.07, 0.1, 0.15, 0.2), repeat=2))


def neighbours(thumbnails: np.ndarray, threads: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a picture's number with those that may be its copies, each as 8 times its number plus a turn."""
    index = Index(ndim=_COARSE**2, metric="ip", dtype="f32", expansion_add=48)
    for start in range(0, len(thumbnails), 8 * _BLOCK):
        turns = _all_turns(_frequencies(thumbnails[start : start + 8 * _BLOCK], _COARSE))
        vectors = _described(turns).reshape(-1, _COARSE**2)
        has_detail = vectors.any(axis=1)
        if has_detail.any():
            index.add(8 * start + np.flatnonzero(has_detail), vectors[has_detail], threads=threads)
    for start in range(0, len(thumbnails) if len(index) else 0, _BLOCK):
        block = _centred(thumbnails[start : start + _BLOCK])
        queries = _described(_ASKED_DOWN @ block[:, None] @ _ASKED_ACROSS)
        hits = [
            _search(index, queries[:, :1], _HITS_UNCROPPED, threads),
            _search(index, queries[:, 1:], _HITS_OF_A_CROP, threads),
        ]
        for whole, keys in enumerate(np.concatenate(hits, axis=1), start):
            if len(keys := np.unique(keys[(keys >= 0) & (keys // 8 != whole)])):
                yield whole, keys


def _search(index: Index, queries: np.ndarray, count: int, threads: int) -> np.ndarray:
    """Gives for each picture the keys that its queries found, and -1 for those that are too far."""
    index.expansion_search = 4 * count  # type: ignore[misc]
    count = min(count, len(index))
    found = index.search(queries.reshape(-1, queries.shape[-1]), count, threads=threads)
    keys, distances = np.atleast_2d(found.keys).astype(np.int64), np.atleast_2d(found.distances)
    is_found = np.arange(keys.shape[1]) < np.reshape(getattr(found, "counts", count), (-1, 1))
    return np.where(is_found & (distances <= 1 - _LEAST_COARSE), keys, -1).reshape(len(queries), -1)


def best_crops(thumbnails: np.ndarray, whole: int, keys: np.ndarray) -> Iterator[tuple[int, Placement]]:
    """Yields the likeliest of a picture's `neighbours`, and about where each lies in it."""
    parts, turns = np.divmod(keys, 8)
    frequencies = _frequencies(thumbnails[parts], _FINE) * _signs(_FINE)[turns & 3]
    wanted = _described(np.where((turns & 4)[:, None, None] > 0, frequencies.swapaxes(1, 2), frequencies))
    # Cropping an axis is a matrix product, so all crops are tried in a few of them.
    narrowed = _centred(thumbnails[whole]) @ _CUT_BASES.reshape(-1, SIDE).T
    crops = (_CUT_BASES.reshape(-1, SIDE) @ narrowed).reshape(len(_CUTS), _FINE, len(_CUTS), _FINE)
    cosines = wanted @ _described(crops.swapaxes(1, 2)).reshape(-1, _FINE**2).T
    best, cuts, taken = cosines.max(axis=1), cosines.argmax(axis=1), Counter[int]()
    for at in np.argsort(-best, kind="stable"):
        # Many copies of one kind must not crowd out the others.
        if best[at] < _LEAST_FINE or taken[cuts[at]] == (_KEPT_OF_A_CROP if cuts[at] else _KEPT_UNCROPPED):
            continue
        if taken.total() >= _KEPT_UNCROPPED and best[at] < _SURE_FINE:
            return
        taken[cuts[at]] += 1
        (top, bottom), (left, right) = (_CUTS[one] for one in divmod(cuts[at], len(_CUTS)))
        yield int(parts[at]), Placement(int(turns[at]), (left, top, 1 - right, 1 - bottom))


class Alignment(NamedTuple):
    """Two thumbnails that lie on each other. Differences are in levels of 255."""

    placement: Placement
    worst: float
    typical: float  # the root mean square, without a change of brightness or contrast
    contrast: float


def align(whole: np.ndarray, part: np.ndarray, about: Placement, is_same_size: bool) -> Alignment | None:
    """Finds the placement that fits best, or None if there is none."""
    left, top, right, bottom = about.edges
    scales, rim = np.array([right - left, bottom - top]), 2
    wanted, shown = _smooth(turned(part, about.turn), 1, 1), _smooth(whole, *scales)
    unmoved = _alignment(about, wanted, shown) if about.edges == UNCROPPED else None
    if unmoved and (is_same_size or unmoved.worst <= _SAME_PLACE):
        return unmoved
    offsets = SIDE * np.array([left, top]) + (rim + 0.5) * scales - 0.5
    start, inner = np.column_stack([np.diag(scales), offsets]).astype(np.float32), wanted[rim:-rim, rim:-rim]
    try:
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-4)
        correlation, warp = cv2.findTransformECC(
            inner, shown, start, cv2.MOTION_AFFINE, criteria, _NO_MASK, 1
        )
    except cv2.error:  # it did not converge
        return None
    scales = np.diag(warp).astype(float)
    if correlation < _LEAST_CORRELATION or scales.min() <= 0.1:
        return None
    middle = warp @ [*[SIDE / 2 - rim - 0.5] * 2, 1] + 0.5
    left, top, right, bottom = map(float, (*(middle / SIDE - scales / 2), *(middle / SIDE + scales / 2)))
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    moved = cv2.warpAffine(shown, warp, inner.shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    found = _alignment(Placement(about.turn, (left, top, right, bottom)), inner, moved)
    return unmoved if unmoved and unmoved.worst <= found.worst else found


def _alignment(placement: Placement, one: np.ndarray, other: np.ndarray) -> Alignment:
    own, its = ((each - cv2.mean(each)[0]).ravel() for each in (one, other))
    energy, shared = float(own @ own), float(own @ its) ** 2 / (float(its @ its) + 1e-6)
    spreads = (max(0, each / one.size) ** 0.5 for each in (energy - shared, energy))
    return Alignment(placement, cv2.norm(one, other, cv2.NORM_INF), *spreads)


def _smooth(thumbnail: np.ndarray, across: float, down: float) -> np.ndarray:
    """Blurs by a pixel of a copy that shows these shares of it. Making a thumbnail blurred it a little."""
    sigmas = (max(0.1, share**2 * 7 / 6 - 1 / 6) ** 0.5 for share in (across, down))
    return cv2.GaussianBlur(thumbnail.astype(np.float32), (7, 7), next(sigmas), sigmaY=next(sigmas))


def _basis(count: int, start: float = 0, end: float = 0) -> np.ndarray:
    """Gives the first cosines over an axis that has lost these shares at its ends."""
    borders = np.clip((np.arange(SIDE + 1) / SIDE - start) / (1 - start - end), 0, 1)
    integrals = borders * np.sinc(np.arange(count)[:, None] * borders)
    return np.diff(integrals, axis=1).astype(np.float32)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails - thumbnails.mean(axis=(-2, -1), keepdims=True, dtype=np.float32)


def _frequencies(thumbnails: np.ndarray, count: int) -> np.ndarray:
    return _BASIS[:count] @ _centred(thumbnails) @ _BASIS[:count].T


def _signs(count: int) -> np.ndarray:
    """Mirroring changes the sign of the odd frequencies."""
    same, odd = np.ones(count, np.float32), (-1) ** np.arange(count, dtype=np.float32)
    return np.array([np.outer(down, across) for down in (same, odd) for across in (same, odd)])


def _all_turns(frequencies: np.ndarray) -> np.ndarray:
    flipped = frequencies[:, None] * _signs(frequencies.shape[-1])
    return np.concatenate([flipped, flipped.swapaxes(2, 3)], axis=1)


def _described(frequencies: np.ndarray) -> np.ndarray:
    """Gives vectors of length 1, or 0 for a blank. Photos share a broad layout, so that weighs less."""
    count = frequencies.shape[-1]
    vectors = (frequencies * _WEIGHTS[:count, :count]).reshape(*frequencies.shape[:-2], -1)
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]
    vectors *= np.where(lengths > 1e-3, 1 / np.maximum(lengths, 1e-3), 0)
    return vectors


_BASIS = _basis(_FINE)
_WEIGHTS = np.hypot(*np.indices((_FINE, _FINE), np.float32)) ** 0.75
_ASKED_ACROSS = np.array([_basis(_COARSE, *across).T for across, _ in _ASKED])
_ASKED_DOWN = np.array([_basis(_COARSE, *down) for _, down in _ASKED])
_CUT_BASES = np.array([_basis(_FINE, *cut) for cut in _CUTS])
