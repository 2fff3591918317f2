"""Read an animated GIF, PNG, WebP or AVIF as a video."""

import itertools
import os
from typing import IO

from PIL import Image, ImageFile

from vlmbatch.errors import RowError
from vlmbatch.media import limits, sampling
from vlmbatch.media.decoded import Clip, MinSize, Span
from vlmbatch.media.images import conversion_cost, load_pixels, open_image, to_picture
from vlmbatch.media.limits import MemoryBudget
from vlmbatch.media.readers import FINISHED
from vlmbatch.options import MediaOptions

_CANVAS_BYTES = 20  # a pixel: the frame, the one before, and what blending them takes


def is_animated(image: Image.Image) -> bool:
    return image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "n_frames", 1) > 1


class Animation:
    position = 0.0

    def __init__(self, file: IO[bytes], image: ImageFile.ImageFile, budget: MemoryBudget) -> None:
        self._budget = budget
        self.cost = _CANVAS_BYTES * image.width * image.height
        count = getattr(image, "n_frames", 1)
        if count * image.width * image.height > limits.ANIMATION_PIXELS:
            raise RowError(
                "too_large", f"its {count:,} frames have over {limits.ANIMATION_PIXELS:,} pixels in all"
            )
        # An APNG may begin with a picture for viewers that cannot play it.
        self._frames = range(int(bool(image.info.get("default_image"))), count)
        delays = []
        with budget.reserve(self.cost):
            for index in self._frames:
                image.seek(index)
                load_pixels(image)
                delay = image.info.get("duration") or 0
                delays.append(delay if delay > 10 else 100)  # as browsers play it
        *self._times, self.duration = (ms / 1000 for ms in itertools.accumulate(delays, initial=0))
        if image.format != "GIF":  # the others hold the whole file
            self.cost += file.seek(0, os.SEEK_END)
        self._image = open_image(file)  # afresh: Pillow's decoders rewind unreliably

    def sample(self, span: Span, options: MediaOptions, min_size: MinSize | None) -> Clip:
        chosen = sampling.choose(self._times, span, options)
        image, pictures = self._image, []
        assert image is not None
        self.position = FINISHED  # unless it succeeds
        with self._budget.reserve(self.cost + conversion_cost(image.size, image.size, min_size)):
            for index in chosen:
                image.seek(self._frames[index])
                load_pixels(image)
                pictures.append(to_picture(image, image.size, min_size))
        if span[1] < self.duration:
            self.position = span[1]
        times = [self._times[index] for index in chosen]
        return Clip(pictures, times, *span, self.duration, len(self._frames) / self.duration)

    def close(self) -> None:
        self._image = None
