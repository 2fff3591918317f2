"""Which of two copies was made from the other, by the traces that enlarging and compressing leave."""

from typing import Any, NamedTuple

import numpy as np

from vlmbatch.duplicates.geometry import reduction, turned
from vlmbatch.duplicates.headers import FileHeader
from vlmbatch.duplicates.overlay import Overlay

_PATCH = 160
# In cycles for each pixel of the smaller picture: middling detail, its finest, and what lies just beyond.
_BANDS = np.linspace(0.12, 0.2, 6), np.linspace(0.3, 0.46, 14), np.linspace(0.53, 0.61, 8)
_BROAD = np.linspace(-0.3, 0.3, 41)  # along the other axis
_CYCLES = np.concatenate([_BROAD, *_BANDS])


class Rounding(NamedTuple):
    """How a JPEG's coefficients compare with another picture's. If made from it: 0, and about a quarter."""

    misses: float  # the share that the other's do not round to
    distance: float  # their mean distance, in steps of quantisation


def earlier(overlay: Overlay, base: FileHeader, other: FileHeader) -> int | None:
    """Of two pictures of one size, gives the one that came first: 0 for the base, 1, or None."""
    if base.is_raw != other.is_raw:
        return int(other.is_raw)
    if base.has_camera != other.has_camera:
        return int(other.has_camera)
    if overlay.is_identical:  # no lossy format gives back the pixels that went into it
        return None if base.is_lossless == other.is_lossless else int(base.is_lossless)
    if bool(base.profile) != bool(other.profile):
        return int(bool(other.profile))
    if not base.steps and not other.steps:
        return None if base.is_lossless == other.is_lossless else int(other.is_lossless)
    if not (base.steps and other.steps):
        jpeg, rival = (0, other) if base.steps else (1, base)
        own = _rounding(overlay.swapped(), other) if jpeg else _rounding(overlay, base)
        if rival.is_lossless:
            return (
                jpeg
                if own and own.distance < min(0.05, 0.3 / (base.coarseness + other.coarseness))
                else 1 - jpeg
            )
        return (
            1 - jpeg if (own and own.misses < 0.03) or (rival.has_camera and rival.format == "HEIF") else jpeg
        )
    first, second = _rounding(overlay, base), _rounding(overlay.swapped(), other)
    if first and second:
        nearer, farther = sorted((first, second), key=lambda one: one.distance)
        # At the finest steps, what was once compressed more coarsely lies near the steps of any copy.
        is_finest = (
            base if farther is first else other
        ).coarseness < 1.5 and 4 * nearer.distance > farther.distance
        if abs(first.misses - second.misses) > (0.01 if is_finest else 0.03):
            return int(second.misses > first.misses)  # that one cannot have been rounded from the other
        if farther.distance > 0.32:
            return int(farther is second)
        if nearer.distance < min(0.2, 0.85 * farther.distance - 0.01) and not is_finest:
            return int(nearer is second)  # the other has kept its rounding
    if base.colour_scale != other.colour_scale:
        return int(other.colour_scale < base.colour_scale)
    finer, coarser = sorted((base.coarseness, other.coarseness))
    if coarser <= 1.3 * finer:
        return None
    if not (first and second):
        return int(other.coarseness < base.coarseness)
    # Had the coarser been made from the finer, the finer could not also have been rounded from it.
    return int(other.coarseness > base.coarseness) if coarser >= 3 else None


def is_enlargement(overlay: Overlay, base: FileHeader) -> bool:
    """Tells whether the other picture was enlarged from the base, rather than the base reduced from it.

    Resizing weakens the finest detail most. Beyond that, an enlargement has mere echoes of it.
    """
    rows, columns = overlay.detailed_patch(_PATCH)
    box, turn = overlay.box_in_other(rows, columns), overlay.placement.turn
    small = turned(
        np.asarray(
            overlay.base.image.crop((columns.start, rows.start, columns.stop, rows.stop)).convert("L")
        ),
        turn,
    )
    crop = np.concatenate([np.floor(box[:2] + 1e-6), np.ceil(box[2:] - 1e-6)])
    large = np.asarray(overlay.other.image.crop(tuple(crop)).convert("L"))
    sides, factor = np.array(small.shape[::-1]), reduction(overlay.other) or 1
    starts, scales = box[:2] - crop[:2], (box[2:] - box[:2]) / sides

    middle, held, echoes = _spectrum(small, sides, (0, 0), (1, 1), 1)
    its_middle, finest, beyond = _spectrum(large, sides, starts, scales, factor)
    lost, lost_midway = _ratio(held, finest).real - 1, _ratio(middle, its_middle).real - 1
    if -0.07 < lost <= 0.005 and base.coarseness >= 2 and (own := _rounding(overlay, base)):
        return (
            own.distance < 0.17 and own.misses < 0.02
        )  # too soft to tell, but it has kept the base's rounding
    new = beyond - _ratio(beyond, echoes) * echoes
    # A reduced copy may have been sharpened, which lifts the middle nearly as much.
    return bool(lost > max(0.005, 2 * lost_midway) and np.var(new) < 0.5 * np.var(finest))


def _ratio(one: np.ndarray, other: np.ndarray) -> complex:
    """Gives the factor that brings `other` nearest to `one`."""
    return complex(np.vdot(other, one) / (np.vdot(other, other) + 1e-6))


def _spectrum(pixels: np.ndarray, sides: Any, starts: Any, scales: Any, averaged: int) -> list[np.ndarray]:
    """Gives a patch's Fourier transform in each band, where `scales` pixels lie along one of the base's.

    It undoes the softening of a decoder that has averaged pixels.
    """
    waves = []
    for count, side, start, scale in zip(pixels.shape[::-1], sides, starts, scales, strict=True):
        places = (np.arange(count) + 0.5 - start) / scale
        window = np.sin(np.pi * (places / side).clip(0, 1)) ** 0.5
        response = np.sinc(_CYCLES / scale) / np.sinc(_CYCLES / scale / averaged)
        angles = (2 * np.pi * _CYCLES[:, None] * places).astype(np.float32)
        weights = (window / (scale * response[:, None])).astype(np.float32)
        waves.append(weights * (np.cos(angles) - 1j * np.sin(angles)))
    both = waves[1] @ (pixels - pixels.mean(dtype=np.float32)) @ waves[0].T
    ends = np.cumsum([len(band) for band in (_BROAD, *_BANDS)])
    broad, bands = slice(ends[0]), map(slice, ends, ends[1:])
    return [np.concatenate([both[broad, band].ravel(), both[band, broad].ravel()]) for band in bands]


def _rounding(overlay: Overlay, header: FileHeader) -> Rounding | None:
    """Compares the base with the other picture in the base's own blocks, if it is a JPEG."""
    factor = reduction(overlay.base)
    if not header.steps or factor not in (1, 2):
        return None
    side = 8 // factor
    (rows, columns), size, turn = overlay.region, overlay.base.image.size, header.stored_turn
    left = size[0] - columns.stop if turn & 1 else columns.start
    top = size[1] - rows.stop if turn & 2 else rows.start
    left, top = (top, left) if turn & 4 else (left, top)
    own, other = (_blocks(turned(grey, turn)[-top % side :, -left % side :], side) for grey in overlay.greys)
    # Clipping at black or white moves coefficients too.
    is_clipped = (own.max(axis=(1, 2)) == 255) | (own.min(axis=(1, 2)) == 0)
    is_clipped &= np.sum(~is_clipped & (np.ptp(own, axis=(1, 2)) > 8)) >= 30  # but a page has no others
    basis = np.cos(np.pi * np.arange(side)[:, None] * (np.arange(side) + 0.5) / side) * 4 / side
    basis[0] /= 2**0.5
    count = 8 if side == 8 else 2  # half the size shows only the lowest frequencies faithfully
    steps, basis = np.reshape(header.steps, (8, 8))[:count, :count], basis[:count].astype(np.float32)
    own, other = (basis @ (each[~is_clipped] - np.float32(128)) @ basis.T for each in (own, other))
    is_kept = np.abs(own) > np.maximum(steps / 2, 1.5)
    if is_kept.sum() < 50:
        return None
    steps, distances = np.broadcast_to(steps, own.shape)[is_kept], np.abs(own - other)[is_kept]
    return Rounding(float(np.mean(distances > steps / 2 + 6 / side)), float(np.mean(distances / steps)))


def _blocks(grey: np.ndarray, side: int) -> np.ndarray:
    """Gives a thousand or so of its blocks, from all over it."""
    rows, columns = len(grey) // side, grey.shape[1] // side
    step = max(1, round((rows * columns / 2000) ** 0.5))
    blocks = grey[: rows * side, : columns * side].reshape(rows, side, columns, side)[::step, :, ::step]
    return blocks.swapaxes(1, 2).reshape(-1, side, side)
