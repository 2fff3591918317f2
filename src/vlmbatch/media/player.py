"""Get to the frame that is on screen at a given time, decoding as little as possible."""

import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import av

from vlmbatch.errors import RowError
from vlmbatch.media import limits
from vlmbatch.media.budget import MemoryBudget
from vlmbatch.media.containers import open_container, require_whole
from vlmbatch.media.decoded import Span
from vlmbatch.media.sampling import TICK

_INDEXED = ("mov", "matroska", "avi")  # their index lists every keyframe
_DECODER_BYTES = 24  # a pixel: reference frames, and one conversion to RGB
_FAR_FUTURE = 10**7  # seconds


class Shown(NamedTuple):
    time: float  # seconds from the first frame
    frame: av.VideoFrame


class Player:
    """Plays forward only, except that it starts afresh after `frame_times`."""

    first: av.VideoFrame
    duration: float
    fps: float
    cost: int  # bytes that decoding takes
    _has_timestamps: bool
    _current: Shown | None
    _next: Shown | None

    def __init__(self, file: IO[bytes], budget: MemoryBudget) -> None:
        self._file = file
        self._origin = 0  # the first frame's timestamp
        self._goal = -math.inf  # the time being played to
        self._seek_gap = 2.0  # without an index, a shorter way than this is decoded rather than sought
        self._open()
        try:
            self._probe(budget)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._frames.close()
        self._current = self._next = None
        self._container.close()

    def frame_at(self, time: float, span: Span) -> Shown:
        """The frame on screen at `time`, or the first one of `span` if that began before the span."""
        self._goal = time
        if self._lost or self._seeking_pays(time):
            self._seek(time)
        while self._next and (self._current is None or self._next.time <= time + TICK):
            self._step()
        if self._current is None:
            raise RowError("decode", f"it has no frame that decodes at {time:.2f} s")
        if self._current.time < span[0] - TICK and self._next and self._next.time < span[1] - TICK:
            self._step()
        return self._current

    def frame_times(self, span: Span) -> list[float]:
        """The times of the frames in and just around a span, without decoding them."""
        times = []
        for time, _ in self._packet_times(span[0]):
            if time > span[1] + 2:  # packets come a little out of order
                break
            times.append(time)
        return sorted(set(times))

    def _open(self) -> None:
        self._container = open_container(self._file, "a video")
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in self._container.streams.video if not stream.disposition & cover]
        best = self._container.streams.best("video")
        self.stream: Any = next(
            (s for s in streams if best and s.index == best.index), streams[0] if streams else None
        )
        if self.stream is None or self.stream.codec_context is None:
            self._container.close()
            raise RowError(
                "unsupported", "its video codec is not known" if streams else "it has no video track"
            )
        self.stream.codec_context.thread_count = 1  # rows are decoded side by side already
        self._format = self._container.format.name.split(",")[0]
        self._start()

    def _probe(self, budget: MemoryBudget) -> None:
        require_whole(self._file, self.stream)
        self.fps = float(self.stream.average_rate or self.stream.guessed_rate or 25)
        self._unit = float(self.stream.time_base)
        codec = self.stream.codec_context
        limits.check_pixels(codec.width or 1, codec.height or 1)
        self.cost = _DECODER_BYTES * codec.width * codec.height
        with budget.reserve(self.cost):
            self._step()
        if self._next is None:
            raise RowError("decode", "it has no frame that decodes")
        self.first = self._next.frame
        self._has_timestamps = _timestamp(self.first) is not None
        self._origin = _timestamp(self.first) or 0
        self.duration = self._measure()

    def _measure(self) -> float:
        """Headers give no duration, or the sound's, or one that counts from zero, so ask the last frame."""
        last, length = max(self._packet_times(_FAR_FUTURE), default=(0.0, 1 / self.fps))
        # Where frames are stored out of order, an MP4 packet's length may be another frame's.
        declared = (self.stream.duration or 0) * self._unit if self._format == "mov" else 0
        return round(declared if last + TICK < declared < last + length else last + length, 6)

    def _start(self) -> None:
        self._frames = self._decode()
        self._current = self._next = None
        self._lost = False

    def _step(self) -> None:
        self._current, self._next = self._next, next(self._frames, None)

    def _seconds(self, timestamp: int) -> float:
        return round((timestamp - self._origin) * self._unit, 6)

    def _ticks(self, time: float) -> int:
        return self._origin + math.floor((time + TICK) / self._unit)

    def _seeking_pays(self, time: float) -> bool:
        if self._next is None or time <= self._next.time or not self._has_timestamps:
            return False
        index, ticks = self.stream.index_entries, self._ticks(time)
        if self._format in _INDEXED and len(index) and index[len(index) - 1].timestamp >= ticks:
            key = index.search_timestamp(ticks)
            return key >= 0 and self._seconds(index[key].timestamp) > self._next.time
        return time - self._next.time > self._seek_gap

    def _landings(self, time: float) -> Iterator[bool]:
        """Move ever further before `time`, for a seek may land late. Yields True once at the very start."""
        back = 0.0
        while self._has_timestamps and time - back > 0:
            try:
                self._container.seek(self._ticks(time - back), stream=self.stream)
            except av.FFmpegError:
                pass
            else:
                yield False
            if time == _FAR_FUTURE and self._container.duration:
                time = min(time - 1, self._container.duration / av.time_base)
            back = max(1.0, back * 4)
        self.close()
        self._open()
        yield True

    def _seek(self, time: float) -> None:
        left = self._next.time if self._next and not self._lost else -math.inf
        for _ in self._landings(time):
            self._start()
            self._step()
            if self._next and self._next.time <= time + TICK:
                break
        if self._next and self._next.time <= left:  # it cost more than playing on
            self._seek_gap = max(self._seek_gap, 2 * (time - self._next.time))

    def _packet_times(self, start: float) -> Iterator[tuple[float, float]]:
        """The time and length of each frame from some point before `start`, in decoding order."""
        for at_start in self._landings(start):
            self._lost, found, time = True, False, -1 / self.fps
            for packet in self._packets():
                if not packet.size:
                    continue
                stamp = packet.dts if packet.pts is None else packet.pts
                time = (
                    self._seconds(stamp)
                    if self._has_timestamps and stamp is not None
                    else time + 1 / self.fps
                )
                if not (found or at_start) and time > start + TICK:
                    break
                if time >= 0 and not packet.is_discard:
                    found = True
                    timed = self._has_timestamps and packet.duration
                    yield time, packet.duration * self._unit if timed else 1 / self.fps
            if found:
                return

    def _packets(self) -> Iterator[Any]:
        """From the next keyframe on: what comes before it cannot be decoded."""
        keyed = False
        for packet in self._container.demux(self.stream):
            keyed = keyed or packet.is_keyframe
            if keyed and (packet.size or packet.dts is None):  # an empty packet would end the decoder
                yield packet

    def _decode(self) -> Any:
        codec = self.stream.codec_context
        may_skip = codec.name == "h264" and self._format in ("mov", "matroska", "mpegts")
        latest, time, key = -math.inf, None, None
        for packet in self._packets():
            key = packet.pts if key is None else key
            if may_skip and packet.pts is not None:
                # Skip a frame that no other refers to, if a later one replaces it before the goal.
                at = self._seconds(packet.pts)
                codec.skip_frame = "NONREF" if at < latest else "DEFAULT"
                latest = max(latest, at) if at <= self._goal and not packet.is_discard else latest
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if key is not None and packet.pts is not None and packet.pts < key:
                    continue  # it refers to frames before the keyframe that we started at
                raise
            for frame in frames:
                stamp = _timestamp(frame)
                if stamp is not None:
                    time = self._seconds(stamp)
                else:
                    time = 0.0 if time is None else round(time + 1 / self.fps, 6)
                yield Shown(time, frame)


def _timestamp(frame: Any) -> int | None:
    return frame.pts if frame.best_effort_timestamp is None else frame.best_effort_timestamp
