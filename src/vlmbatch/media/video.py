"""Sample upright RGB frames from a video file."""

import math
import struct
from collections.abc import Iterable
from typing import IO

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from vlmbatch.media import colour, limits, sampling
from vlmbatch.media.budget import MemoryBudget
from vlmbatch.media.decoded import Clip, Needed, Picture, Size, Span
from vlmbatch.media.images import least_size, turn_upright, turned_size
from vlmbatch.media.player import Player
from vlmbatch.options import MediaOptions

# The EXIF orientation for each display matrix, by the entries a, b, c and d of its upper left corner.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_UNSPECIFIED, _RESERVED = 2, 3  # colour matrices, as H.273 numbers them


class Video:
    def __init__(self, file: IO[bytes], budget: MemoryBudget) -> None:
        self._player = player = Player(file, budget)
        self._budget = budget
        self._reformatter = VideoReformatter()
        self._orientation = _orientation(player.first)
        aspect = player.stream.sample_aspect_ratio or 1
        self._size = max(1, round(player.first.width * aspect)), player.first.height  # in square pixels
        self.duration = player.duration

    def sample(self, span: Span, options: MediaOptions, needed: Needed | None) -> Clip:
        limits.check_pixels(*self._size)
        size = _shrunk(self._size, least_size(self._size, self._orientation, needed))
        moments = sampling.moments(span, options)
        with self._budget.reserve(self._player.cost + 4 * size[0] * size[1] * (len(moments) + 2)):
            pictures = self._pictures(moments, span, size, {})
            if len(pictures) < len(moments) and not options.fps and (times := self._player.frame_times(span)):
                # Some moments fell on one frame, so frames are few or uneven: choose among them all.
                chosen = [times[index] for index in sampling.choose(times, span, options)]
                pictures = self._pictures(chosen, span, size, pictures)
        times = sorted(pictures)
        return Clip([pictures[time] for time in times], times, *span, self.duration, self._player.fps)

    def close(self) -> None:
        self._player.close()

    def _pictures(
        self, moments: Iterable[float], span: Span, size: Size, known: dict[float, Picture]
    ) -> dict[float, Picture]:
        """The frames at these moments by their own times. Those `known` are not decoded again."""
        pictures = {}
        for moment in moments:
            if moment in known:
                pictures[moment] = known[moment]
                continue
            time, frame = self._player.frame_at(moment, span)
            if time not in pictures:
                pictures[time] = self._picture(frame, size)
        return pictures

    def _picture(self, frame: av.VideoFrame, size: Size) -> Picture:
        if frame.colorspace == _RESERVED:  # some encoders write it, and the scaler refuses it
            frame.colorspace = _UNSPECIFIED
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        converted = self._reformatter.reformat(
            frame,
            *size,
            format="rgba" if has_alpha else "rgb24",
            interpolation=None if size == (frame.width, frame.height) else "BICUBIC",
            threads=1,
        )
        image = colour.to_srgb(Image.fromarray(converted.to_ndarray()))
        return Picture.of(turn_upright(image, self._orientation), turned_size(self._size, self._orientation))


def _shrunk(size: Size, least: Size) -> Size:
    """Down to 1.5 times what is needed, where that saves much."""
    scale = 1.5 * max(least[0] / size[0], least[1] / size[1])
    return size if scale > 0.75 else (math.ceil(size[0] * scale), math.ceil(size[1] * scale))


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    nearest = max(_ORIENTATIONS, key=lambda turn: turn[0] * a + turn[1] * b + turn[2] * c + turn[3] * d)
    return _ORIENTATIONS[nearest]
