"""Runs the model's own processor for any thread, within the limits that `--detail` sets."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_vlm import utils
from PIL import Image

from vlmbatch.errors import RowError, describe
from vlmbatch.media.decoded import Size
from vlmbatch.options import Detail

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
PIXELS: dict[Detail, int] = {"low": 512 * 512, "medium": 1024 * 1024}
_TILES: dict[Detail, int] = {"low": 1, "medium": 4}
# The names that processors give to cutting an image into tiles, and to the most tiles.
_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches", "slice_mode")
_LIMITS = ("max_crops", "max_dynamic_patch", "max_num_tiles", "max_patches", "max_slice_nums", "max_tiles")
_MOST_TILES = 64  # a larger limit counts something else


@dataclass(frozen=True)
class RawMedia:
    """One image, video or sound, as the processor is given it."""

    detail: Detail
    images: Sequence[Image.Image] = ()
    video: Any = None  # mlx-vlm's VideoMetadata, if the images are to be its frames
    samples: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        pixels = sum(4 * image.width * image.height for image in self.images)
        return pixels + (0 if self.samples is None else self.samples.nbytes)


@dataclass(frozen=True)
class HostArray:
    """An MLX array on its way to another thread, which could not compute one of ours."""

    values: np.ndarray
    dtype: Any

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def unpacked(inputs: dict[str, Any]) -> dict[str, Any]:
    """Gives the processor's output as new arrays of this thread, which the model may change."""
    return dict(
        tree_map(lambda one: mx.array(one.values, one.dtype) if isinstance(one, HostArray) else one, inputs)
    )


class Processing:
    def __init__(self, processor: Any, config: Any) -> None:
        self._processor, self._config = processor, config
        # Processors are not thread-safe, and MLX keeps a stream for each thread that has used it.
        self._thread = ThreadPoolExecutor(1, "processor")
        extractor = getattr(processor, "feature_extractor", None)
        self.sampling_rate = int(getattr(extractor, "sampling_rate", 16000))
        self.takes_many_sounds = bool(getattr(processor, "supports_multiple_audio", False))

    def inputs(self, text: str, media: Sequence[RawMedia]) -> dict[str, Any]:
        """Gives the processor's output, with HostArrays for arrays."""
        try:
            inputs = self._thread.submit(self._process, text, media).result()
        except MemoryError:
            raise
        except Exception as error:
            raise RowError("unsupported", f"The model's processor refuses it: {describe(error)}.") from error
        others = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}
        if media and all(value is None for _, value in tree_flatten(others)):
            raise RowError("unsupported", f"This model ({self._config.model_type}) takes only text.")
        return inputs

    def _process(self, text: str, media: Sequence[RawMedia]) -> dict[str, Any]:
        images = [image for one in media if not one.video for image in one.images]
        videos = [one for one in media if one.video]
        # Frames are small already, so it is the stills that decide.
        detail: Detail = next((one.detail for one in media if one.detail != "low"), "low")
        with tiling(getattr(self._processor, "image_processor", None), detail):
            inputs = utils.prepare_inputs(
                self._processor,
                prompts=text,
                images=images or None,
                audio=[one.samples for one in media if one.samples is not None] or None,
                videos=[_channels_first(one.images) for one in videos] or None,
                image_token_index=getattr(self._config, "image_token_index", None),
                add_special_tokens=utils.should_add_special_tokens(self._config.model_type, self._processor),
                **({"video_metadata": [one.video for one in videos]} if videos else {}),
            )
            return dict(tree_map(_packed, inputs))


def _packed(value: Any) -> Any:
    if not isinstance(value, mx.array):
        return value
    return HostArray(np.array(value.astype(mx.float32) if value.dtype == mx.bfloat16 else value), value.dtype)


def _channels_first(frames: Sequence[Image.Image]) -> np.ndarray:
    return np.stack([np.asarray(frame) for frame in frames]).transpose(0, 3, 1, 2)


def within(size: Size, pixels: int | None) -> Size:
    """Gives the size, scaled down to so many pixels if it has more."""
    scale = min(1.0, math.sqrt(pixels / (size[0] * size[1]))) if pixels else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@contextmanager
def tiling(images: Any, detail: Detail) -> Iterator[None]:
    """Holds an image processor to the detail's number of tiles."""
    settings = _settings(images, _TILES[detail]) if detail in _TILES else {}
    before = {name: getattr(images, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(images, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(images, name, value)


def _settings(images: Any, tiles: int) -> dict[str, Any]:
    switches = [name for name in _SWITCHES if getattr(images, name, None) is True]
    if switches and tiles == 1:
        return dict.fromkeys(switches, False)
    limits = {name: getattr(images, name, None) for name in _LIMITS}
    settings: dict[str, Any] = {
        name: tiles for name, most in limits.items() if isinstance(most, int) and tiles < most <= _MOST_TILES
    }
    if switches and (tile := getattr(images, "max_image_size", None)):  # Idefics3 scales up, then cuts
        edge = math.isqrt(tiles) * tile["longest_edge"]
        settings["size"] = {"longest_edge": min(edge, images.size["longest_edge"])}
    return settings
