"""Time to load one page or segment, in files of 500 and of 5,000 of them.

    python benchmarks/pages.py

The pages are tiny, so that what is timed is finding them. Exits 1 if a page of the long file takes over
twice the time of one of the short file.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import pypdfium2
import tifffile
from PIL import Image

from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

COUNTS = (500, 5_000)
SIDE, RATE = 32, 10
MOST_RATIO = 2.0


def pictures(count: int) -> Iterator[np.ndarray]:
    return (np.full((SIDE, SIDE, 3), 40 * number % 256, np.uint8) for number in range(count))


def write_pdf(path: Path, count: int) -> None:
    with closing(pypdfium2.PdfDocument.new()) as document:
        for _ in range(count):
            document.new_page(SIDE, SIDE).close()
        document.save(path)


def write_tiff(path: Path, count: int) -> None:
    with tifffile.TiffWriter(path) as tiff:
        for pixels in pictures(count):
            tiff.write(pixels, compression="lzw", metadata=None)


def write_animation(path: Path, count: int) -> None:
    first, *rest = map(Image.fromarray, pictures(count))
    first.save(path, save_all=True, append_images=rest, duration=1000)


def write_video(path: Path, count: int, **muxer: str) -> None:
    with av.open(path, "w", options=muxer) as container:
        stream: Any = container.add_stream("mpeg4", RATE, width=SIDE, height=SIDE, gop_size=RATE)
        for pixels in pictures(count * RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "a.pdf": write_pdf,
    "a.tiff": write_tiff,
    "a.gif": write_animation,
    "a.png": write_animation,
    "a.webp": write_animation,
    "a.mp4": write_video,
    "a.mkv": write_video,
    "no-index.mkv": partial(write_video, live="1"),
}


def milliseconds(path: Path, every: int) -> float:
    """The mean processor time of a part, when they are loaded in order."""
    with closing(MediaLoader(MediaOptions(segment=1, frames=1))) as loader:
        if path.suffix in (".pdf", ".tiff"):
            media = Media("image", str(path))
            parts: list[Any] = [(None, page + 1) for page in range(loader.page_count(media) or 0)]
        else:
            media = Media("video", str(path))
            parts = [(span, None) for span in loader.segments(media)]
        loader.load(media, None, *parts[0])  # imports are not to be counted
        parts = parts[every // 2 :: every]
        started = time.process_time()
        for span, page in parts:
            loader.load(media, None, span, page)
        return 1000 * (time.process_time() - started) / len(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sample", type=int, metavar="N", help="load only N parts of each file")
    sample = parser.parse_args().sample
    print("| File | Of 500 | Of 5,000 | Ratio |\n|---|---|---|---|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            times = []
            for count in COUNTS:
                write(path := Path(folder, name), count)
                times.append(milliseconds(path, max(1, count // (sample or count))))
            ratios.append(times[1] / times[0])
            print(f"| {name} | {times[0]:.2f} ms | {times[1]:.2f} ms | {ratios[-1]:.1f} |", flush=True)
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
