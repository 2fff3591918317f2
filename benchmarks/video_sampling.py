"""Time and memory to sample 8 frames from a one-minute and a one-hour video.

    python benchmarks/video_sampling.py

Exits 1 if the hour takes over 3 times the time, or 1.5 times the memory, of the minute.
Needs about 1 GB of temporary disk space.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import av
from PIL import Image

from vlmbatch.media import Clip, MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

PHOTO = Path(__file__).resolve().parents[1] / "sample_data" / "coffee.jpg"
WIDTH, HEIGHT, RATE, KEYFRAME_SECONDS = 1280, 720, 30, 2
MOST_TIME, MOST_MEMORY = 3.0, 1.5
CODECS = {
    "mp4": ("libx264", {"preset": "veryfast"}),
    "mkv": ("libx264", {"preset": "veryfast"}),
    "webm": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8"}),
}


def encode_pan(path: Path) -> None:
    """One keyframe interval of a camera that pans across a photo."""
    count = KEYFRAME_SECONDS * RATE
    photo = Image.open(PHOTO).resize((WIDTH + 4 * count, HEIGHT))
    codec, options = CODECS[path.suffix[1:]]
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(codec, RATE, options, width=WIDTH, height=HEIGHT)
        for left in range(0, 4 * count, 4):
            frame = av.VideoFrame.from_image(photo.crop((left, 0, left + WIDTH, HEIGHT)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def repeat(pan: Path, path: Path, seconds: int) -> None:
    """Copy the packets end to end, which is far quicker than encoding an hour."""
    with av.open(path, "w") as container:
        with av.open(pan) as source:
            stream = container.add_stream_from_template(source.streams.video[0])
            packets: Any = [packet for packet in source.demux(video=0) if packet.size]
        times = [round(packet.pts * packet.time_base * RATE) for packet in packets]
        delay = max(place - frame for place, frame in enumerate(times))
        for start in range(0, seconds * RATE, len(packets)):
            for place, (original, frame) in enumerate(zip(packets, times, strict=True)):
                packet = av.Packet(bytes(original))
                packet.stream, packet.time_base = stream, Fraction(1, RATE)
                packet.pts, packet.dts, packet.duration = start + frame, start + place - delay, 1
                packet.is_keyframe = original.is_keyframe
                container.mux(packet)


def sample(path: Path, seconds: int, runs: int) -> tuple[float, float]:
    """The median seconds from opening the file to 8 RGB frames, and the process's peak megabytes."""
    taken = []
    for _ in range(runs):
        started = time.perf_counter()
        clip = MediaLoader(MediaOptions(frames=8)).load(Media("video", str(path)))
        taken.append(time.perf_counter() - started)
        assert isinstance(clip, Clip) and len(clip.frames) == 8
        assert all(abs(at - seconds * (part + 0.5) / 8) < 0.1 for part, at in enumerate(clip.times))
        del clip
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(taken), peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def compare(container: str, runs: int) -> bool:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        pan, video = Path(folder, f"pan.{container}"), Path(folder, f"video.{container}")
        in_fresh_process(encode_pan, pan)
        for seconds in (60, 3600):
            in_fresh_process(repeat, pan, video, seconds)
            results.append(in_fresh_process(sample, video, seconds, runs))
    (short_time, short_memory), (long_time, long_memory) = results
    time_ratio, memory_ratio = long_time / short_time, long_memory / short_memory
    costs = " | ".join(f"{taken:.2f} s, {memory:.0f} MB" for taken, memory in results)
    print(f"| {container} | {costs} | {time_ratio:.2f} | {memory_ratio:.2f} |", flush=True)
    return time_ratio <= MOST_TIME and memory_ratio <= MOST_MEMORY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    print("| Container | One minute | One hour | Time ratio | Memory ratio |\n|---|---|---|---|---|")
    results = [compare(container, runs) for container in CODECS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
