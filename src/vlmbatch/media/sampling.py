"""Which moments of a video to look at."""

import bisect
import math
from collections.abc import Sequence

from vlmbatch.errors import RowError
from vlmbatch.media import limits
from vlmbatch.media.decoded import Span
from vlmbatch.options import MediaOptions

DEFAULT_FRAMES = 8
TICK = 0.00051  # Matroska rounds timestamps to milliseconds


def stretches(duration: float, length: float | None) -> list[Span]:
    """Consecutive spans that cover the video. A sliver at the end joins the span before it."""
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
        raise RowError("decode", f"it ends at {duration:g} s, before the stretch at {start:g} s")
    return max(0.0, float(start)), min(float(end), duration)


def moments(span: Span, options: MediaOptions) -> list[float]:
    """Steps of 1/fps from the start, or the middles of equal parts."""
    start, end = span
    count = options.frames or (limits.FRAMES if options.fps else DEFAULT_FRAMES)
    if options.fps and (steps := max(1, math.ceil((end - start - TICK) * options.fps))) <= count:
        return [start + step / options.fps for step in range(steps)]
    return [start + (end - start) * (part + 0.5) / count for part in range(count)]


def choose(times: Sequence[float], span: Span, options: MediaOptions) -> list[int]:
    """Indices into the sorted `times` of all frames: the one on screen at each moment, and none twice.

    A frame count is made up from the frames in between, as far as the span has any.
    """
    first, stop = (bisect.bisect_left(times, edge - TICK) for edge in span)
    wanted = moments(span, options)
    if first >= stop:  # one frame stays on screen throughout
        return [max(0, first - 1)]
    chosen = {min(max(bisect.bisect_right(times, moment + TICK) - 1, first), stop - 1) for moment in wanted}
    if not options.fps:
        spare = [index for index in range(first, stop) if index not in chosen]
        missing = min(len(wanted) - len(chosen), len(spare))
        chosen.update(spare[(2 * part + 1) * len(spare) // (2 * missing)] for part in range(missing))
    return sorted(chosen)
