"""Decode sound to mono float32, and change its rate."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np

from vlmbatch.errors import RowError
from vlmbatch.media import limits
from vlmbatch.media.containers import open_container, require_whole
from vlmbatch.media.decoded import Sound


def decode_audio(file: IO[bytes], budget: limits.MemoryBudget) -> Sound:
    """Decode a sound file, or a video's sound track, at its own rate. The channels are averaged."""
    with open_container(file, "a sound") as container:
        stream: Any = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise RowError("unsupported", "it has no sound track that we can read")
        require_whole(file, stream)
        rate, pieces, count = stream.codec_context.rate, [], 0
        declared = max(0, container.duration or 0) * rate // 10**6
        with budget.reserve(8 * min(declared, limits.AUDIO_SAMPLES)):
            for piece in _mono(container.decode(stream), rate):
                count += len(piece)
                if count > limits.AUDIO_SAMPLES:
                    raise RowError("too_large", f"it is over the limit of {limits.AUDIO_SAMPLES:,} samples")
                pieces.append(piece)
            if not count:
                raise RowError("decode", "it has no samples")
            samples = np.nan_to_num(np.concatenate(pieces), copy=False, posinf=1.0, neginf=-1.0)
    digest = hashlib.sha256(f"{rate} Hz".encode())
    digest.update(samples.data)
    return Sound(samples, rate, digest.hexdigest())


def resample(sound: Sound, rate: int) -> np.ndarray:
    """Return the samples at another rate, filtered against aliasing."""
    if rate == sound.rate:
        return sound.samples
    # The filter gives nothing for a sound shorter than itself, so silence follows.
    padded = np.pad(sound.samples.astype(np.float32, copy=False), (0, max(256, sound.rate // 10)))
    frame = av.AudioFrame.from_ndarray(padded[None], format="fltp", layout="mono")
    frame.sample_rate = sound.rate
    length = max(1, round(len(sound.samples) * rate / sound.rate))
    return np.concatenate(list(_mono(iter([frame]), rate)))[:length]


def _mono(frames: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
    # A broadcast or a joined file may change format on the way, and a resampler takes only one.
    for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for converted in resampler.resample(frame):
                yield converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1, dtype=np.float32)
