from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vlmbatch.errors import RowError, UsageError
from vlmbatch.media import Clip, MediaLoader, limits, sampling
from vlmbatch.media.video import FrameReader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

CONTAINERS = {
    "a.mp4": {},
    "a.mov": {},
    "a.mkv": {},
    "a.ts": {},
    "a.flv": {},
    "a.h264": {},
    "a.webm": {"codec": "libvpx-vp9"},
    "a.avi": {"codec": "mpeg4"},
    # A packet holds one timestamp, so these tiny frames need tiny packets to have one each, as real ones do.
    "a.mpg": {"codec": "mpeg2video", "muxer": {"packetsize": "64"}},
    "live.mkv": {"muxer": {"live": "1"}},  # no duration and no index
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
}


@pytest.fixture
def steps(monkeypatch):
    """One entry for each frame that is decoded."""
    taken, step = [], FrameReader._step
    monkeypatch.setattr(FrameReader, "_step", lambda reader: (taken.append(1), step(reader)))
    return taken


def test_four_of_thirty_numbered_frames(load, make_video, numbers, tmp_path):
    path = make_video(tmp_path / "a.mp4", 30)
    for clip in (load(path, "video", frames=4), load(path.read_bytes(), "video", frames=4)):
        assert numbers(clip) == [3, 11, 18, 26]
        assert clip.times == pytest.approx([3 / 30, 11 / 30, 18 / 30, 26 / 30], abs=1e-6)
        assert (clip.start, clip.end, clip.duration, clip.fps) == (0, 1, 1, 30)


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container(load, make_video, numbers, tmp_path, name):
    path = make_video(tmp_path / name, 250, rate=25, **CONTAINERS[name])
    clip = load(path, "video")
    assert numbers(clip) == [15, 46, 78, 109, 140, 171, 203, 234]
    assert clip.times == pytest.approx([number / 25 for number in numbers(clip)], abs=0.001)
    assert clip.duration == pytest.approx(10, abs=0.001)
    assert numbers(load(path, "video", frames=2, span=(1, 10))) == [81, 193]


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("count", [1, 5])
def test_a_short_clip_gives_each_frame_once(load, make_video, numbers, tmp_path, name, count):
    clip = load(make_video(tmp_path / name, count, rate=25, **CONTAINERS[name]), "video")
    assert numbers(clip) == list(range(count))
    assert clip.times == pytest.approx([number / 25 for number in range(count)], abs=0.001)


def test_a_bare_stream_has_its_own_rate(load, make_video, numbers, tmp_path):
    clip = load(make_video(tmp_path / "a.h264", 30, rate=10), "video", fps=1)
    assert (numbers(clip), clip.times, clip.duration) == ([0, 10, 20], [0, 1, 2], 3)


def test_ntsc_times_are_the_decoders(load, make_video, numbers, tmp_path):
    clip = load(make_video(tmp_path / "a.mp4", 90, rate=Fraction(30000, 1001)), "video", fps=1)
    assert numbers(clip) == [0, 29, 59, 89]
    assert clip.times == pytest.approx([number * 1001 / 30000 for number in numbers(clip)], abs=1e-6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_a_variable_rate(load, make_video, numbers, tmp_path, name):
    ticks = [*range(10), 100, 101, *range(200, 210)]
    path = make_video(tmp_path / name, ticks, rate=10, **CONTAINERS[name])
    assert numbers(load(path, "video", fps=0.2)) == [0, 9, 10, 11, 12]
    clip = load(path, "video")
    assert len(set(numbers(clip))) == 8
    assert clip.times == pytest.approx([ticks[number] / 10 for number in numbers(clip)])
    assert numbers(load(path, "video", span=(3, 6))) == [9]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_times_count_from_the_first_frame(load, make_video, numbers, tmp_path, name):
    clip = load(make_video(tmp_path / name, range(3000, 3060)), "video", frames=2)
    assert numbers(clip) == [15, 45]
    assert [*clip.times, clip.duration] == pytest.approx([0.5, 1.5, 2], abs=0.002)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation(load, make_video, tmp_path, degrees, mirrored):
    expected = load(make_video(tmp_path / "a.mov", 1), "video").frames[0].image.rotate(degrees, expand=True)
    expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else expected
    path = make_video(
        tmp_path / "b.mov", 1, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    picture = load(path, "video").frames[0]
    assert (picture.width, picture.height) == expected.size
    assert picture.image.tobytes() == expected.tobytes()


@pytest.mark.parametrize("setting", ["interlaced=1", "colormatrix=3"])
def test_interlaced_and_mistagged_video(load, make_video, numbers, tmp_path, setting):
    def prepare(stream):
        if setting == "colormatrix=3":
            stream.codec_context.colorspace = 3
        else:
            stream.options = {"x264-params": setting}

    assert numbers(load(make_video(tmp_path / "a.mkv", 3, prepare=prepare), "video")) == [0, 1, 2]


def test_wide_pixels_are_stretched_and_large_frames_shrunk(load, make_video, tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = make_video(tmp_path / "a.mp4", 1, prepare=widen)
    assert load(path, "video").frames[0].image.size == (192, 64)
    small = load(path, "video", min_size=lambda w, h: (w // 8, h // 8)).frames[0]
    assert (small.width, small.height, small.image.size) == (192, 64, (36, 12))
    assert small.image.getpixel((4, 10)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "live.mkv"])
def test_a_long_video_is_sought_in(load, make_video, numbers, steps, tmp_path, name):
    clip = load(make_video(tmp_path / name, 600, rate=5, **CONTAINERS[name]), "video", frames=4)
    assert numbers(clip) == [75, 225, 375, 525]
    assert len(steps) < 70


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_one_long_group_of_frames_is_decoded_once(load, make_video, numbers, steps, tmp_path, name):
    clip = load(make_video(tmp_path / name, 160, rate=5, gop=1000), "video")
    assert numbers(clip) == list(range(10, 160, 20))
    assert len(steps) < 160


def test_fps_is_capped_by_spreading_frames_out(load, make_video, numbers, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(limits, "FPS_FRAMES", 3)
    assert numbers(load(make_video(tmp_path / "a.mp4", 30), "video", fps=11)) == [5, 15, 25]
    assert "too long for 11 frames a second" in caplog.text


def test_segments_share_out_the_frames(make_video, numbers, tmp_path):
    media = Media("video", str(make_video(tmp_path / "a.mp4", 25, rate=10)))
    loader = MediaLoader(MediaOptions(segment=0.75, frames=20))
    spans = loader.segments(media)
    assert spans == [(0, 0.75), (0.75, 1.5), (1.5, 2.25), (2.25, 2.5)]
    clips = [loader.load(media, span=span) for span in spans]
    assert [number for clip in clips for number in numbers(clip)] == list(range(25))
    assert all(clip.start <= time < clip.end for clip in clips for time in clip.times)
    assert sampling.segments(10.01, 5) == [(0, 5), (5, 10.01)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 500), min_size=1, max_size=30), st.integers(1, 40))
def test_the_frame_count_is_honoured_at_any_timing(lengths, count):
    *times, end = np.cumsum([0, *lengths]) / 100
    chosen = sampling.choose(times, (0, end), MediaOptions(frames=count))
    assert chosen == sorted(set(chosen)) and len(chosen) == min(count, len(times))


def test_identical_frames_have_equal_digests(load, tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=1, width=16, height=16, pix_fmt="yuv420p")
        for colour in ("red", "red", "blue", "red"):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (16, 16), colour))))
        container.mux(stream.encode())
    digests = [picture.digest for picture in load(tmp_path / "a.mkv", "video").frames]
    assert digests[0] == digests[1] == digests[3] != digests[2]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_animations(load, encode, format):
    first, *rest = (Image.new("RGB", (16, 16), (red, 0, 0)) for red in (0, 80, 160, 240))
    data = encode(
        first, format, save_all=True, append_images=rest, duration=[100, 700, 100, 100], lossless=True
    )
    clip = load(data, "video")
    assert (clip.times, clip.duration) == ([0, 0.1, 0.8, 0.9], 1)
    assert [picture.image.getpixel((8, 8))[0] for picture in clip.frames] == pytest.approx(
        [0, 80, 160, 240], abs=3
    )
    assert load(data, "video", frames=1).times == [0.1]
    assert load(data).image.getpixel((8, 8)) == pytest.approx((0, 0, 0), abs=3)


def test_the_bytes_decide_between_image_and_video(load, make_video, red_png, tmp_path):
    clip = load(make_video(tmp_path / "a.jpg", 30, format="mp4"), "image")
    assert isinstance(clip, Clip) and len(clip.frames) == 8
    for data in (red_png, Image.new("RGB", (6, 4), "red")):
        loader, media = MediaLoader(MediaOptions(segment=2)), Media("video", data=data)
        (span,) = loader.segments(media)
        still = loader.load(media, span=span)
        assert (still.times, still.frames[0].digest) == ([0], load(red_png).digest)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"muxer": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mpeg4"}),
    ],
)
def test_a_video_cut_short_is_an_error(failure, make_video, tmp_path, name, options):
    path = make_video(tmp_path / name, 200, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    error = failure(path, "video")
    assert error.kind == "decode" and str(path) in error.message


def test_other_broken_videos(failure, make_video, tmp_path):
    data = make_video(tmp_path / "a.mp4", 60).read_bytes()
    start, stop = data.index(b"mdat") + 4, data.index(b"moov") - 4
    noise = np.random.default_rng(0).bytes(stop - start)
    for broken in (b"", b"<html></html>", noise, data[:start] + noise + data[stop:]):
        assert failure(broken, "video").kind == "decode"
    assert "ends at 2 s" in failure(data, "video", span=(5, 6)).message
    assert failure(data, "video", memory=1000).kind == "out_of_memory"


@pytest.mark.parametrize(
    ("name", "format", "codec"),
    [("a.VOB", "vob", "mpeg2video"), ("a.MOD", "dvd", "mpeg2video"), ("a.3g2", "3g2", "mpeg4")],
)
def test_camcorder_files(load, make_video, numbers, tmp_path, name, format, codec):
    path = make_video(tmp_path / name, 5, rate=25, format=format, codec=codec)
    assert numbers(load(path, "video")) == numbers(load(path, "image")) == [0, 1, 2, 3, 4]


def with_bad_packets(path, numbers):
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux(video=0) if packet.size]
    data = bytearray(path.read_bytes())
    for number in numbers:
        data[places[number] : places[number] + 4] = b"\0\x10\0\0"  # a length past the packet's end
    return bytes(data)


@pytest.mark.parametrize("bad", [0, 12, 28, 37, 99])
def test_a_bad_packet_gives_a_nearby_frame(load, make_video, tmp_path, bad):
    path = make_video(tmp_path / "a.mp4", 100, rate=25)
    clip = load(with_bad_packets(path, [bad]), "video")
    assert clip.times == pytest.approx(load(path, "video").times, abs=0.5)


def test_seconds_of_damage_are_an_error(failure, make_video, tmp_path):
    error = failure(with_bad_packets(make_video(tmp_path / "a.mp4", 100, rate=10), range(30, 70)), "video")
    assert error.kind == "decode" and "damaged" in error.message


def test_too_many_frames_are_refused():
    with pytest.raises(UsageError, match=r"--frames .*10,?000\b"):
        MediaOptions(frames=100_000_000)


@pytest.mark.parametrize("frames", [20, 90])
def test_a_video_that_is_rewritten_while_it_is_read(failure, make_video, tmp_path, monkeypatch, frames):
    path, other = make_video(tmp_path / "a.mp4", 60), make_video(tmp_path / "b.mp4", frames).read_bytes()
    frame_at = FrameReader.frame_at
    monkeypatch.setattr(FrameReader, "frame_at", lambda *args: (path.write_bytes(other), frame_at(*args))[1])
    error = failure(path, "video")
    assert error.kind == "fetch" and "changed while" in error.message


def test_segments_never_mix_two_versions(make_video, tmp_path):
    media = Media("video", str(make_video(tmp_path / "a.mp4", 60)))
    loader = MediaLoader(MediaOptions(segment=1))
    first, second = loader.segments(media)
    loader.load(media, span=first)
    make_video(tmp_path / "b.mp4", 90).replace(tmp_path / "a.mp4")
    with pytest.raises(RowError, match="changed while"):
        loader.load(media, span=second)
    assert loader.load(media, span=loader.segments(media)[2]).duration == 3


def test_a_tag_that_is_not_utf8(load, make_video, numbers, tmp_path):
    path = make_video(tmp_path / "a.mp4", 2, prepare=lambda s: s.container.metadata.update(title="Cafe!"))
    assert numbers(load(path.read_bytes().replace(b"Cafe!", b"Caf\xe9!"), "video")) == [0, 1]
