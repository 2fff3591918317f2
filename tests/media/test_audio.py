import av
import numpy as np
import pytest

from vlmbatch.media import Sound, limits
from vlmbatch.media.audio import resample


def tone(hertz, rate, seconds=0.5):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def write_sound(path, codec, channels, rate=48000):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", "pcm_s16le"),
        ("a.flac", "flac"),
        ("a.mp3", "libmp3lame"),
        ("a.m4a", "aac"),
        ("a.ogg", "libopus"),
    ],
)
def test_common_formats_keep_pitch_and_level(load, tmp_path, name, codec):
    sound = load(write_sound(tmp_path / name, codec, [tone(440, 48000)] * 2).read_bytes(), "audio")
    assert (sound.rate, sound.samples.dtype, sound.samples.ndim) == (48000, np.float32, 1)
    assert len(sound.samples) == pytest.approx(24000, abs=1024)
    assert np.abs(np.fft.rfft(sound.samples, 48000)).argmax() == 440
    assert sound.samples[2000:22000].std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("count", [1, 2, 6])
def test_channels_are_averaged(load, tmp_path, count):
    channels = [tone(200 * (n + 1), 48000) for n in range(count)]
    sound = load(write_sound(tmp_path / "a.wav", "pcm_f32le", channels), "audio")
    np.testing.assert_allclose(sound.samples, np.mean(channels, axis=0), atol=1e-6)


def test_the_digest_follows_samples_and_rate(load, tmp_path):
    def digest(name, hertz, rate):
        return load(write_sound(tmp_path / name, "pcm_f32le", [tone(hertz, 8000)], rate), "audio").digest

    assert digest("a.wav", 440, 8000) == digest("a.caf", 440, 8000)
    assert len({digest("a.wav", 440, 8000), digest("a.wav", 441, 8000), digest("a.wav", 440, 16000)}) == 3


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_resampling_keeps_the_wave(rate):
    samples = resample(Sound(tone(440, rate), rate, ""), 16000)
    assert (samples.shape, samples.dtype) == ((8000,), np.float32)
    np.testing.assert_allclose(samples[100:-100], tone(440, 16000)[100:-100], atol=0.002)


def test_resampling_does_not_alias_or_lose_a_tiny_sound():
    assert np.abs(resample(Sound(tone(12000, 48000), 48000, ""), 16000)[100:-100]).max() < 0.005
    assert len(resample(Sound(np.ones(6, np.float32), 48000, ""), 16000)) == 2


def test_failures(failure, make_video, tmp_path, monkeypatch):
    path = write_sound(tmp_path / "a.wav", "pcm_s16le", [tone(440, 48000)])
    assert "no sound track" in failure(make_video(tmp_path / "a.mp4", 1), "audio").message
    assert "no video track" in failure(path, "video").message
    assert failure(b"no sound at all", "audio").kind == "decode"
    assert failure(np.zeros(100), "audio").kind == "unsupported"
    monkeypatch.setattr(limits, "AUDIO_SAMPLES", 1000)
    assert failure(path, "audio").kind == "too_large"
