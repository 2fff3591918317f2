"""What `--detail` means to a processor that we know nothing else about."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlmbatch.media.decoded import Size
from vlmbatch.options import Detail

PIXELS: dict[Detail, int] = {"low": 512 * 512, "medium": 1024 * 1024}
_TILES: dict[Detail, int] = {"low": 1, "medium": 4}
# The names that processors give to cutting an image into tiles, and to the most tiles.
_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches", "slice_mode")
_LIMITS = ("max_crops", "max_dynamic_patch", "max_num_tiles", "max_patches", "max_slice_nums", "max_tiles")
_MOST_TILES = 64  # a larger limit counts something else


def within(size: Size, pixels: int | None) -> Size:
    """The size, scaled down to so many pixels if it has more."""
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
