"""Choose the segments and frames of a video."""

import bisect
import functools
import logging
import math
from collections.abc import Sequence

from vlmbatch.errors import RowError, option_name
from vlmbatch.media import limits
from vlmbatch.media.decoded import Span
from vlmbatch.options import MediaOptions
from vlmbatch.options.run import DEFAULT_FRAMES

TICK = 0.00051  # Matroska rounds timestamps to milliseconds


def segments(duration: float, length: float | None) -> list[Span]:
    """Cut a video into consecutive spans. A very short last one joins the span before it."""
    if not length:
        return [(0.0, duration)]
    count = max(1, math.ceil((duration - min(0.1, length / 10)) / length))
    if count > limits.SEGMENTS:
        raise RowError("too_large", f"its {count:,} segments are over the limit of {limits.SEGMENTS:,}")
    starts = [round(index * float(length), 6) for index in range(count)]
    return list(zip(starts, [*starts[1:], duration], strict=True))


def clamp(span: Span | None, duration: float) -> Span:
    start, end = span or (0.0, duration)
    if start > 0 and start >= duration:
        raise RowError("decode", f"it ends at {duration:g} s, before the segment at {start:g} s")
    return max(0.0, float(start)), min(float(end), duration)


def sample_times(span: Span, options: MediaOptions) -> list[float]:
    """Return steps of 1/fps from the start, or the middles of equal parts."""
    start, end = span
    count = options.frames or (limits.FPS_FRAMES if options.fps else DEFAULT_FRAMES)
    if options.fps and (steps := max(1, math.ceil((end - start - TICK) * options.fps))) <= count:
        return [start + step / options.fps for step in range(steps)]
    if options.fps:
        _say_fps_is_capped(options.fps)
    return [start + (end - start) * (part + 0.5) / count for part in range(count)]


@functools.cache
def _say_fps_is_capped(fps: float) -> None:
    logging.getLogger("vlmbatch").warning(
        f"A video is too long for {fps:g} frames a second, so {limits.FPS_FRAMES} are spread over it; "
        f"{option_name('segment')} keeps the rate."
    )


def choose(times: Sequence[float], span: Span, options: MediaOptions) -> list[int]:
    """Pick from the sorted `times` of all frames the index of the one on screen at each sample time.

    No frame is taken twice. Frames in between make up the count, as far as the span has any.
    """
    first, stop = (bisect.bisect_left(times, edge - TICK) for edge in span)
    wanted = sample_times(span, options)
    if first >= stop:  # one frame stays on screen throughout
        return [max(0, first - 1)]
    chosen = {min(max(bisect.bisect_right(times, time + TICK) - 1, first), stop - 1) for time in wanted}
    if not options.fps:
        spare = [index for index in range(first, stop) if index not in chosen]
        missing = min(len(wanted) - len(chosen), len(spare))
        chosen.update(spare[(2 * part + 1) * len(spare) // (2 * missing)] for part in range(missing))
    return sorted(chosen)
