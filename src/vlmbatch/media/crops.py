"""Cuts boxes out of a picture, a page or a video's frames, at no more pixels than each needs."""

import math
from collections.abc import Callable

from vlmbatch.errors import RowError
from vlmbatch.media.decoded import MinSize, Picture, Size
from vlmbatch.rows import Record

_SMALL_SIDE = 64  # pixels


class Cutter:
    """`decode` gives the upright picture at a time. It keeps the last, so take boxes by `cutting_order`."""

    def __init__(self, decode: Callable[[float | None, MinSize], Picture]) -> None:
        self._decode = decode
        self._picture: Picture | None = None
        self._time: float | None = None
        self._scale = 0.0  # that was asked for
        self.whole: Size | None = None  # of the last picture's original

    def clear(self) -> None:
        self._picture = None

    def cut(self, box: Record, min_size: MinSize | None = None) -> Picture:
        """The box counts as the result's original. Without `min_size`, it has all of its pixels."""

        def scale_for(whole: Size) -> float:
            if (edges := pixel_edges(box, whole)) is None:
                return 0
            size = edges[2] - edges[0], edges[3] - edges[1]
            least = min_size(*size) if min_size else size
            return min(1, max(least[0] / size[0], least[1] / size[1]))

        def whole_size(width: int, height: int) -> Size:
            scale = scale_for((width, height))
            return math.ceil(width * scale), math.ceil(height * scale)

        picture, time = self._picture, box.get("time")
        if picture is None or time != self._time or scale_for((picture.width, picture.height)) > self._scale:
            self._picture = picture = None  # so that two are never held
            self._picture = picture = self._decode(time, whole_size)
            self._time, self._scale = time, scale_for((picture.width, picture.height))
        self.whole = whole = picture.width, picture.height
        if (edges := pixel_edges(box, whole)) is None:
            raise RowError("unsupported", "It has no area within the picture.")
        ratios = [has / full for has, full in zip(picture.image.size, whole, strict=True)] * 2
        left, top, right, bottom = (round(edge * ratio, 6) for edge, ratio in zip(edges, ratios, strict=True))
        image = picture.image.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
        return Picture.of(image, (edges[2] - edges[0], edges[3] - edges[1]))


def with_surroundings(box: Record) -> Record:
    """Widens a box of very few pixels to a square, as such a thing is known by what is around it."""
    longer = max(abs(box["x2"] - box["x1"]), abs(box["y2"] - box["y1"]))
    if longer >= _SMALL_SIDE:
        return box
    x, y, half = (box["x1"] + box["x2"]) / 2, (box["y1"] + box["y2"]) / 2, min(longer, _SMALL_SIDE / 2)
    return box | {"x1": x - half, "y1": y - half, "x2": x + half, "y2": y + half}


def cutting_order(box: Record) -> tuple[float, float]:
    """A video is read forward, and the smallest box needs the most pixels."""
    return box.get("time") or 0, abs((box["x2"] - box["x1"]) * (box["y2"] - box["y1"]))


def pixel_edges(box: Record, size: Size) -> tuple[int, int, int, int] | None:
    """Gives the whole pixels that a box covers, or None if it covers none."""
    left, right = sorted(round(min(max(box[name], 0), size[0])) for name in ("x1", "x2"))
    top, bottom = sorted(round(min(max(box[name], 0), size[1])) for name in ("y1", "y2"))
    return (left, top, right, bottom) if left < right and top < bottom else None
