import csv
import io
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from vlmbatch.errors import RowError
from vlmbatch.media.containers import _LENIENT_TAGS


def difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float))


def by_ffmpeg(path):
    """The first frame on white, by decoders that share no code with Pillow's."""
    with av.open(str(path), **_LENIENT_TAGS) as container:
        frame = next(container.decode(video=0))
    if frame.format.name == "pal8":
        indices, palette = frame.to_ndarray()
        frame = av.VideoFrame.from_ndarray(palette[indices], format="argb")
    deep = {"gray16be": "gray16be", "rgb48be": "rgb48be", "rgba64be": "rgba64be"}.get(frame.format.name)
    pixels = np.atleast_3d(frame.to_ndarray(format=deep or "rgba")) / (257 if deep else 1)
    alpha = pixels[..., 3:] / 255 if pixels.shape[2] == 4 else 1
    return pixels[..., :3] * alpha + 255 * (1 - alpha)


def test_every_image_has_its_listed_size(load, shared_data):
    with open(shared_data / "formats/index.csv") as index:
        listed = [row for row in csv.DictReader(index) if row["width"] and row["mode"]]
    assert len(listed) > 150
    for row in listed:
        picture = load(shared_data / "formats" / row["file"], min_size=lambda w, h: (64, 64))
        size = int(row["width"]), int(row["height"])
        turned = row["exif_orientation"] in ("5", "6", "7", "8")
        assert (picture.width, picture.height) == (size[::-1] if turned else size), row["file"]
        assert picture.image.mode == "RGB"


def test_pngsuite_agrees_with_ffmpeg(load, shared_data):
    paths = sorted((shared_data / "formats/pngsuite").glob("*.png"))
    errors = {path.name: difference(load(path).image, by_ffmpeg(path)).max() for path in paths}
    assert len(errors) > 100
    assert {name: error for name, error in errors.items() if error > 2} == {}


@pytest.mark.parametrize(
    "name",
    [
        *("app13-multiple.jpg", "flower.jpg", "flower.webp", "frozenpond.mpo", "hopper.bmp", "hopper.gif"),
        *(
            "hopper.jpg",
            "hopper.png",
            "hopper.tif",
            "hopper.webp",
            "hopper.avif",
            "iss634.apng",
            "iss634.gif",
        ),
        *("multipage.tiff", "transparent.gif", "transparent.png"),
    ],
)
def test_other_formats_agree_with_ffmpeg(load, shared_data, name):
    path = shared_data / "formats/pillow" / name
    assert difference(load(path).image, by_ffmpeg(path)).mean() < 3


def test_a_16_bit_colour_tiff_is_scaled(load, shared_data):
    # FFmpeg reads this file as black, so its one deflated tile is unpacked here.
    path = shared_data / "formats/pillow/tiff_16bit_RGB.tiff"
    data = path.read_bytes()
    tile = np.frombuffer(zlib.decompress(data[293:]), "<u2" if data.startswith(b"II") else ">u2")
    assert difference(load(path).image, tile.reshape(256, 256, 3)[:40, :100] / 257).max() <= 1


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_file_cut_short_fails_unless_its_first_picture_is_whole(load, shared_data):
    refused = 0
    for path in (shared_data / "formats").glob("[hp][ei]*/*"):  # heic and pillow
        data = path.read_bytes()
        try:
            cut = load(data[: len(data) * 3 // 5], min_size=lambda w, h: (64, 64))
        except RowError as error:
            assert error.kind == "decode", path.name
            refused += 1
        else:
            assert cut.digest == load(data, min_size=lambda w, h: (64, 64)).digest, path.name
    assert refused > 20


def test_the_eight_orientations_are_upright(load, shared_data):
    paths = [shared_data / f"formats/exif/Landscape_{n}.jpg" for n in range(1, 9)]
    upright = Image.open(paths[0]).reduce(8)
    for path in paths:
        assert difference(load(path, min_size=lambda w, h: (225, 150)).image, upright).mean() < 4, path.name


def test_coco_photos_have_pillows_pixels_unless_their_profile_is_not_srgb(load, shared_data):
    changed = 0
    for path in (shared_data / "coco/images").iterdir():
        with Image.open(path) as image:
            profile = image.info.get("icc_profile")
            same = load(path).image.tobytes() == image.convert("RGB").tobytes()
        assert same == (not profile or "sRGB" in ImageCms.getProfileDescription(io.BytesIO(profile))), (
            path.name
        )
        changed += not same
    assert changed == 7


def test_the_sideways_clip_matches_the_upright_one(load, shared_data):
    upright, turned = (
        load(shared_data / "video" / name, "video", frames=2, span=(0, 1))
        for name in ("flower.webm", "flower_rot90_derived.mov")
    )
    assert turned.times == pytest.approx(upright.times, abs=0.002)
    assert turned.duration == pytest.approx(150 * 1001 / 30000, abs=0.002) == upright.duration
    for a, b in zip(upright.frames, turned.frames, strict=True):
        assert (b.width, b.height) == (640, 360)
        assert difference(a.image.resize((640, 360)), b.image).mean() < 6


def test_sought_frames_equal_those_of_a_plain_decode(load, shared_data):
    path = shared_data / "video/bottle-detection.mp4"
    clip = load(path, "video", frames=4, span=(6, 11))
    wanted = dict(zip(clip.times, clip.frames, strict=True))
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            if picture := wanted.pop(round(frame.time, 6), None):
                assert picture.image.tobytes() == frame.to_image().tobytes()
            if not wanted:
                break
    assert len(clip.frames) == 4 and not wanted


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "size", "place", "colour"),
    [
        ("10x12x16bit-CMYK.psd", (10, 12), (2, 0), (0, 0, 0)),
        ("BigTIFFMotorola.tif", (64, 64), (1, 1), (255, 0, 0)),
        ("cropped_traffic_light.jxl", (50, 80), (30, 24), (236, 24, 24)),
        ("pdflatex-4-pages.pdf", (1654, 2339), (1, 1), (255, 255, 255)),
        ("sample_3GPP2.3g2", (176, 144), (1, 1), (255, 255, 255)),
        ("shapes_lzw_predictor3.tif", (128, 72), (1, 1), (255, 255, 255)),
    ],
)
def test_less_common_files(load, shared_data, name, size, place, colour):
    picture = load(shared_data / "formats/more" / name, "video", frames=1).frames[0]
    assert (picture.width, picture.height) == size
    assert picture.image.getpixel(place) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("name", ["CGA_RGBI.PCX", "rgb32bf.bmp"])
def test_a_valid_file_that_pillow_cannot_read_is_not_called_damaged(failure, shared_data, name):
    assert failure(shared_data / "formats/more" / name).kind == "unsupported"
