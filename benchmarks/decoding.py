"""Processor time to decode a photo and resize it for a model.

Exits 1 if a 24-megapixel RAW file with a preview costs over 1.5 times a JPEG of that size.
"""

import argparse
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import print_table
from tests.media.dng import dng
from vlmbatch import machine
from vlmbatch.media import MediaLoader, Picture
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

PHOTO = Path(__file__).resolve().parents[1] / "sample_data" / "coffee.jpg"
SIDES = (224, 512)
JPEG, RAW = "JPEG, 24 megapixels", "RAW with that JPEG as its preview"
MOST_RATIO = 1.5


def photo(width: int, height: int) -> Image.Image:
    """Enlarge the sample photo, and add grain so that its JPEG is as large as a camera's."""
    grain = np.random.default_rng(0).integers(-8, 9, (height, width, 1), np.int16)
    pixels = np.asarray(Image.open(PHOTO).resize((width, height))) + grain
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def jpeg(image: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, **options)
    return file.getvalue()


def write_files(folder: Path) -> dict[str, Path]:
    phone, camera = photo(4032, 3024), photo(6000, 4000)
    preview = jpeg(camera)
    contents = {
        "JPEG, 640x480": jpeg(photo(640, 480)),
        "JPEG, 12 megapixels": jpeg(phone),
        "The same, progressive": jpeg(phone, progressive=True),
        JPEG: preview,
        RAW: dng(camera, preview),
        "RAW with no preview": dng(camera),
    }
    files = {name: folder / str(number) for number, name in enumerate(contents)}
    for name, path in files.items():
        path.write_bytes(contents[name])
    return files


def milliseconds(loader: MediaLoader, path: Path, side: int) -> float:
    started = time.process_time()
    picture = loader.load(Media("image", str(path)), lambda width, height: (side, side))
    assert isinstance(picture, Picture)
    picture.image.resize((side, side), Image.Resampling.LANCZOS)
    return 1000 * (time.process_time() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    runs = parser.parse_args().runs
    machine.return_large_blocks_at_once()  # as the command line does
    loader = MediaLoader(MediaOptions())
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(Path(folder))
        cases = [(name, side) for name in files for side in SIDES]
        rounds = [[milliseconds(loader, files[name], side) for name, side in cases] for _ in range(runs)]
        taken = dict(zip(cases, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        print_table(
            ["File", "Size", *(f"To {side} pixels" for side in SIDES)],
            (
                [
                    name,
                    f"{path.stat().st_size / 1e6:.1f} MB",
                    *(f"{taken[name, side]:.0f} ms" for side in SIDES),
                ]
                for name, path in files.items()
            ),
        )
    ratio = max(taken[RAW, side] / taken[JPEG, side] for side in SIDES)
    print(f"A RAW file with a preview costs at most {ratio:.2f} times the JPEG.")
    return 0 if ratio <= MOST_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
