"""Tells a change of content from the noise of resizing and compression.

Noise is spread over all the detail of a picture, and a changed word is in one place. So the worst block is
held against the others, and against what the files' compression can explain.
"""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from vlmbatch.duplicates.geometry import UNCROPPED, Placement
from vlmbatch.duplicates.headers import FileHeader
from vlmbatch.duplicates.overlay import Overlay
from vlmbatch.media import Picture, images

# Differences and contrasts are in levels of 255.
_BLOCK, _BLUR, _RIM = 8, 1.2, 4
_COLOUR_SCALE = 4  # JPEG keeps colour at half the size, and coarsely
_ROUNDING = 3.2  # the difference that any copy may have
_HOPELESS = 5  # times the limit, which no other way of resizing would explain
_MOST_BRIGHTER = 5.0  # on average; more is another exposure, or an edit
_AROUND = np.ones((3, 3), np.uint8)
_EDGE, _PLAIN = 20.0, 6.0  # the contrast of a block that shows noise, and of a picture with no detail


def least_difference(
    base: Picture, other: Picture, headers: tuple[FileHeader, FileHeader], about: Placement, limit: float
) -> tuple[float, Overlay]:
    """Tries the likely ways from one picture to the other, until one leaves well less than `limit`."""
    is_uncropped = np.abs(np.subtract(about.edges, UNCROPPED)).max() < 0.004
    first = Overlay(base, other, Placement(about.turn, UNCROPPED) if is_uncropped else about)
    is_unmoved = is_uncropped and not about.turn and (base.width, base.height) == (other.width, other.height)
    # Saving again in the same way changes next to nothing, but two shots from a tripod differ in their grain.
    if is_unmoved and headers[0].is_stored_like(headers[1]):
        return _difference(first, None, limit), first
    coarseness = max(one.coarseness for one in headers)
    tried: dict[Overlay, float] = {}

    def attempts() -> Iterator[Overlay]:
        if is_uncropped:
            yield first
        aligned = first.refined()
        aligned = aligned.refined() if aligned.moved_from(first) > 1 else aligned
        yield aligned
        if min(tried.values()) > _HOPELESS * limit:
            return
        # Many programs drop a colour profile, and leave the numbers as they are.
        if bool(headers[0].profile) != bool(headers[1].profile):
            profile = headers[0].profile or headers[1].profile
            yield (
                replace(aligned, other=_seen_through(other, profile))
                if headers[0].profile
                else replace(aligned, base=_seen_through(base, profile))
            )
        for overlay in [one for one in tried if is_uncropped or one is not first]:
            yield overlay.best_method()

    for overlay in attempts():
        if overlay not in tried:
            # A profile stretches the noise of the picture that is seen through it.
            is_converted = overlay.base is not base or overlay.other is not other
            tried[overlay] = _difference(overlay, coarseness, 1.25 * limit) / (1.25 if is_converted else 1)
        if tried[overlay] < 0.8 * limit or not tried[overlay]:
            break
    best = min(tried, key=tried.__getitem__)
    return tried[best], best


def _seen_through(picture: Picture, profile: bytes) -> Picture:
    image = picture.image.convert("L") if profile[16:20] == b"GRAY" else picture.image
    return replace(picture, image=images.to_srgb(image, profile))


def _difference(overlay: Overlay, coarseness: float | None, limit: float) -> float:
    """Gives the worst difference as a share of what a copy may have, or the first beyond `limit`.

    `coarseness` is the greater of the files' steps of quantisation, or None if nothing explains any noise.
    """
    if overlay.is_identical:
        return 0.0
    width, height = overlay.size
    if min(width, height) < 4 * _RIM:
        return np.inf
    changes, contrasts = _blocks(*overlay.greys, _RIM, 0 if coarseness is None else _ROUNDING)
    # Noise cannot be told from content in a picture that has so little, such as a mask of class numbers.
    if contrasts.max() < (_EDGE if coarseness is None else _PLAIN):
        return np.inf
    most_noise = 0 if coarseness is None else 3 + coarseness / 6
    brighter = abs(cv2.mean(overlay.greys[0])[0] - cv2.mean(overlay.greys[1])[0])
    if (worst := max(_share(changes, contrasts, most_noise), brighter / _MOST_BRIGHTER)) > limit:
        return worst
    size = width // _COLOUR_SCALE, height // _COLOUR_SCALE
    whole = np.s_[: size[1] * _COLOUR_SCALE, : size[0] * _COLOUR_SCALE]
    one, other = (cv2.resize(each[whole], size, interpolation=cv2.INTER_AREA) for each in overlay.colours)
    for channel in (1, 2):
        changes, contrasts = _blocks(
            one[..., channel], other[..., channel], 1, _ROUNDING if most_noise else 0
        )
        worst = max(worst, _share(changes, contrasts, most_noise, coarseness or 0))
    return worst


def _share(changes: np.ndarray, contrasts: np.ndarray, most_noise: float, coarseness: float = 0) -> float:
    at_edges = np.sort(changes[contrasts >= min(_EDGE, contrasts.max() / 2)])
    noise = min(most_noise, at_edges[len(at_edges) * 3 // 4])
    return float(changes.max() / (_ROUNDING + 2.2 * noise + min(coarseness, 12) / 6))


def _blocks(
    one: np.ndarray, other: np.ndarray, rim: int, most_offset: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each block's greatest difference, with less weight at strong edges, and its contrast."""
    inner = np.s_[rim:-rim, rim:-rim]
    one, other = (cv2.GaussianBlur(each.astype(np.float32), (7, 7), _BLUR) for each in (one, other))
    change, mean = cv2.subtract(one, other)[inner], cv2.addWeighted(one, 0.5, other, 0.5, 0)
    # One of them may be a little softer or brighter throughout.
    curvature, mean = cv2.Laplacian(mean, cv2.CV_32F)[inner], mean[inner]
    softness = cv2.mean(cv2.multiply(change, curvature))[0] / (
        cv2.norm(curvature, cv2.NORM_L2SQR) / change.size + 1e-3
    )
    offset = np.clip(cv2.mean(change)[0], -most_offset, most_offset)
    change = np.abs(cv2.addWeighted(change, 1, curvature, -np.clip(softness, -0.5, 0.5), -offset))
    highest, lowest = _block_max(mean), -_block_max(-mean)
    around = cv2.dilate(highest, _AROUND) - cv2.erode(lowest, _AROUND)
    # Sharpening is clipped at black and white, so it leaves more at edges.
    return _block_max(change) / (1 + around / (90 if softness < -0.15 else 200)), highest - lowest


def _block_max(values: np.ndarray) -> np.ndarray:
    rows = cv2.dilate(values, np.ones((_BLOCK, 1), np.uint8), anchor=(0, 0))[::_BLOCK]
    return np.ascontiguousarray(cv2.dilate(rows, np.ones((1, _BLOCK), np.uint8), anchor=(0, 0))[:, ::_BLOCK])
