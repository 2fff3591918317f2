"""Sample upright RGB frames from a video file, decoding as little of it as possible."""

import math
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any, NamedTuple

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import hdr, limits, sampling
from vlmbatch.media.containers import open_container, require_whole
from vlmbatch.media.decoded import Clip, MinSize, Picture, Size, Span
from vlmbatch.media.images import stored_min_size, to_srgb, turn_upright, turned_size
from vlmbatch.media.limits import MemoryBudget
from vlmbatch.media.readers import FINISHED
from vlmbatch.media.sampling import TICK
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
_INDEXED = ("mov", "matroska", "avi")  # their index lists every keyframe
_DECODER_BYTES = 24  # a pixel: reference frames, and one conversion to RGB
_FAR_FUTURE = 10**7  # seconds


class Video:
    position = 0.0

    def __init__(self, file: IO[bytes], budget: MemoryBudget) -> None:
        self._reader = reader = FrameReader(file, budget)
        self._budget = budget
        self._reformatter = VideoReformatter()
        self._orientation = _orientation(reader.first)
        aspect = reader.stream.sample_aspect_ratio or 1
        self._size = max(1, round(reader.first.width * aspect)), reader.first.height  # in square pixels
        self.duration, self.cost = reader.duration, reader.cost

    def sample(self, span: Span, options: MediaOptions, min_size: MinSize | None) -> Clip:
        self.position = FINISHED  # unless it succeeds
        limits.check_pixels(*self._size)
        size = _shrunk(self._size, stored_min_size(self._size, self._orientation, min_size))
        wanted = sampling.sample_times(span, options)
        with self._budget.reserve(self.cost + 4 * size[0] * size[1] * (len(wanted) + 2)):
            pictures = self._pictures(wanted, span, size, {})
            if len(pictures) < len(wanted) and not options.fps and (times := self._reader.frame_times(span)):
                # Some sample times fell on one frame, so frames are few or uneven: choose among them all.
                chosen = [times[index] for index in sampling.choose(times, span, options)]
                pictures = self._pictures(chosen, span, size, pictures)
        if span[1] < self.duration:
            self.position = span[1]
        times = sorted(pictures)
        return Clip([pictures[time] for time in times], times, *span, self.duration, self._reader.fps)

    def close(self) -> None:
        self._reader.close()

    def _pictures(
        self, wanted: Iterable[float], span: Span, size: Size, known: dict[float, Picture]
    ) -> dict[float, Picture]:
        """Map the frames at the `wanted` times by their own times. Those `known` are not decoded again."""
        pictures = {}
        for target in wanted:
            if target in known:
                pictures[target] = known[target]
                continue
            time, frame = self._reader.frame_at(target, span)
            if time not in pictures:
                pictures[time] = self._picture(frame, size)
        return pictures

    def _picture(self, frame: av.VideoFrame, size: Size) -> Picture:
        if frame.colorspace == _RESERVED:  # some encoders write it, and the scaler refuses it
            frame.colorspace = _UNSPECIFIED
        space = hdr.hdr_space(frame.color_primaries, frame.color_trc)
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        pixels = self._reformatter.reformat(
            frame,
            *size,
            format="rgb48le" if space else "rgba" if has_alpha else "rgb24",
            interpolation=None if size == (frame.width, frame.height) else "BICUBIC",
            threads=1,
        ).to_ndarray()
        image = to_srgb(Image.fromarray(hdr.to_srgb(pixels, 65535, space) if space else pixels))
        return Picture.of(turn_upright(image, self._orientation), turned_size(self._size, self._orientation))


def _shrunk(size: Size, least: Size) -> Size:
    """Shrink to 1.5 times what is needed, where that saves much."""
    scale = 1.5 * max(least[0] / size[0], least[1] / size[1])
    return size if scale > 0.75 else (math.ceil(size[0] * scale), math.ceil(size[1] * scale))


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    nearest = max(_ORIENTATIONS, key=lambda turn: turn[0] * a + turn[1] * b + turn[2] * c + turn[3] * d)
    return _ORIENTATIONS[nearest]


class TimedFrame(NamedTuple):
    time: float  # seconds from the first frame
    frame: av.VideoFrame


class FrameReader:
    """Finds the frame on screen at a time. It reads forward only, but starts again after `frame_times`."""

    first: av.VideoFrame
    duration: float
    fps: float
    cost: int  # bytes that decoding takes
    _has_timestamps: bool
    _current: TimedFrame | None
    _next: TimedFrame | None

    def __init__(self, file: IO[bytes], budget: MemoryBudget) -> None:
        self._file = file
        self._origin = 0  # the first frame's timestamp
        self._target = -math.inf  # the time of the frame being looked for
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

    def frame_at(self, time: float, span: Span) -> TimedFrame:
        """Return the frame on screen at `time`, or the first one of `span` if that began before the span."""
        self._target = time
        if self._must_seek or self._seeking_pays(time):
            self._seek(time)
        while self._next and (self._current is None or self._next.time <= time + TICK):
            self._step()
        if self._current is None:
            raise RowError("decode", f"it has no frame that decodes at {time:.2f} s")
        if self._current.time < span[0] - TICK and self._next and self._next.time < span[1] - TICK:
            self._step()
        return self._current

    def frame_times(self, span: Span) -> list[float]:
        """List the times of the frames in and just around a span, without decoding them."""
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
        if not self._has_timestamps:  # FFmpeg gives every bare stream an average rate of 25
            self.fps = float(codec.framerate or self.fps)
        self._origin = _timestamp(self.first) or 0
        self.duration = self._find_duration()

    def _find_duration(self) -> float:
        """Headers give no duration, or the sound's, or one that counts from zero, so ask the last frame."""
        last, length = max(self._packet_times(_FAR_FUTURE), default=(0.0, 1 / self.fps))
        # Where frames are stored out of order, an MP4 packet's length may be another frame's.
        declared = (self.stream.duration or 0) * self._unit if self._format == "mov" else 0
        return round(declared if last + TICK < declared < last + length else last + length, 6)

    def _start(self) -> None:
        self._frames = self._decode()
        self._current = self._next = None
        self._must_seek = False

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

    def _seek_attempts(self, time: float) -> Iterator[bool]:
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
        left = self._next.time if self._next and not self._must_seek else -math.inf
        for _ in self._seek_attempts(time):
            self._start()
            self._step()
            if self._next and self._next.time <= time + TICK:
                break
        if self._next and self._next.time <= left:  # it cost more than decoding on
            self._seek_gap = max(self._seek_gap, 2 * (time - self._next.time))

    def _packet_times(self, start: float) -> Iterator[tuple[float, float]]:
        """Yield the time and length of each frame from some point before `start`, in decoding order."""
        for at_start in self._seek_attempts(start):
            self._must_seek, found, time = True, False, -1 / self.fps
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
        """Yield packets from the next keyframe on, as those before it cannot be decoded."""
        keyed = False
        for packet in self._container.demux(self.stream):
            keyed = keyed or packet.is_keyframe
            if keyed and (packet.size or packet.dts is None):  # an empty packet would end the decoder
                yield packet

    def _decode(self) -> Generator[TimedFrame]:
        codec = self.stream.codec_context
        may_skip = codec.name == "h264" and self._format in ("mov", "matroska", "mpegts")
        latest, time, key, damaged = -math.inf, None, None, 0
        for packet in self._packets():
            key = packet.pts if key is None else key
            if may_skip and packet.pts is not None:
                # Skip a frame that no other refers to, if a later one replaces it before the target.
                at = self._seconds(packet.pts)
                codec.skip_frame = "NONREF" if at < latest else "DEFAULT"
                latest = max(latest, at) if at <= self._target and not packet.is_discard else latest
            try:
                frames = packet.decode()
            except MemoryError:
                raise
            except av.FFmpegError as error:
                # A packet before the keyframe that we started at is sound, but refers to frames that we lack.
                damaged += key is None or packet.pts is None or packet.pts >= key
                if damaged > max(1, limits.DAMAGED_SECONDS * self.fps):
                    raise RowError(
                        "decode", f"more than {limits.DAMAGED_SECONDS:g} s of it in a row are damaged"
                    ) from error
                continue
            damaged = 0 if frames else damaged
            for frame in frames:
                stamp = _timestamp(frame)
                if stamp is not None:
                    time = self._seconds(stamp)
                else:
                    time = 0.0 if time is None else round(time + 1 / self.fps, 6)
                yield TimedFrame(time, frame)


def _timestamp(frame: Any) -> int | None:
    return frame.pts if frame.best_effort_timestamp is None else frame.best_effort_timestamp
