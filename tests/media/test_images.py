import io
import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, limits
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

WHITE, BLACK, RED = (255, 255, 255), (0, 0, 0), (255, 0, 0)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def noise(width=64, height=48):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def blank_png(width, height, rows=None):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((1 + -(-width // 8)) * (rows or height)), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("min_size", [None, lambda w, h: (8, 8)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_ink_on_transparent_black_shows_on_white(load, encode, mode, min_size):
    image = Image.new(mode, (64, 64), 0)
    image.paste({"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode], (16, 16, 48, 48))
    if mode == "P":
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
    shown = load(encode(image), min_size=min_size).image
    assert shown.getpixel((0, 0)) == WHITE
    assert shown.getpixel((shown.width // 2, shown.height // 2)) == BLACK


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_red_is_red(load, encode, format):
    picture = load(encode(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), format))
    assert picture.image.getpixel((8, 8)) == pytest.approx(RED, abs=2)


@pytest.mark.parametrize(
    ("format", "dtype", "low", "high"),
    [
        ("PNG", "<u2", 0, 65535),
        ("TIFF", "<u2", 0, 65535),
        ("TIFF", ">u2", 0, 65535),
        ("PPM", "<u2", 0, 65535),
        ("TIFF", "<u2", 0, 4095),
        ("TIFF", "i4", -1000, 3_000_000),
        ("TIFF", "f4", 0, 1),
        ("TIFF", "f4", 0, 255),
        ("TIFF", "f4", -40, 9000),
    ],
)
def test_a_deep_ramp_survives(load, encode, format, dtype, low, high):
    ramp = np.tile(np.linspace(low, high, 256), (4, 1)).astype(dtype)
    shown = np.asarray(load(encode(Image.fromarray(ramp), format)).image, int)
    assert np.abs(shown - np.arange(256)[:, None]).max() <= 1


def test_deep_levels_hold_across_bands(load):
    values = np.full((2100, 1000), 1028, np.uint16)
    values[-30:] = 65535
    shown = load(Image.fromarray(values), min_size=lambda w, h: (100, 100)).image
    assert (shown.getpixel((0, 0)), shown.getpixel((0, shown.height - 1))) == ((4, 4, 4), WHITE)


@pytest.mark.parametrize("profile", [None, SRGB, b"not a profile"], ids=["none", "srgb", "broken"])
def test_an_ordinary_jpeg_has_exactly_pillows_pixels(load, encode, profile):
    data = encode(noise(), "JPEG", icc_profile=profile)
    assert load(data).image.tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_icc_profile_is_applied(load, encode, mode):
    swapped = SRGB.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    picture = load(encode(Image.new("RGB", (4, 4), "red").convert(mode), icc_profile=swapped))
    assert picture.image.getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(load, encode, format, orientation):
    stored = Image.new("RGB", (96, 48), "white")
    stored.paste(RED, (0, 0, 32, 16))
    if format == "HEIF":
        file = io.BytesIO()
        pillow_heif.from_pillow(stored).save(
            file, exif=exif(orientation).tobytes(), enc_params={"preset": "ultrafast"}
        )
        data = file.getvalue()
    else:
        data = (
            encode(stored, format, exif=exif(orientation), quality=95, speed=10)
            if format != "TIFF"
            else encode(stored, format, exif=exif(orientation))
        )
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    picture = load(data)
    assert (picture.width, picture.height) == picture.image.size == upright.size
    assert np.abs(np.asarray(picture.image, int) - np.asarray(upright)).mean() < 4
    assert ImageOps.exif_transpose(picture.image).tobytes() == picture.image.tobytes()


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (332, 27), (1, 10000), (60000, 3)])
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_odd_sizes_pass_unchanged(load, encode, size, format):
    picture = load(encode(Image.new("RGB", size, "red"), format), min_size=lambda w, h: (512, 512))
    assert picture.image.size == (picture.width, picture.height) == size
    assert picture.image.getpixel((0, 0)) == pytest.approx(RED, abs=2)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    size=st.tuples(st.integers(1, 400), st.integers(1, 400)),
    least=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    orientation=st.sampled_from([1, 6]),
    kind=st.sampled_from([("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "1"), ("TIFF", "L")]),
)
def test_shrinking_stops_at_what_is_needed(load, encode, size, least, orientation, kind):
    picture = load(
        encode(Image.new(kind[1], size), kind[0], exif=exif(orientation)), min_size=lambda w, h: least
    )
    upright = size[::-1] if orientation == 6 else size
    assert (picture.width, picture.height) == upright
    assert all(
        got >= min(want, had) for got, want, had in zip(picture.image.size, least, upright, strict=True)
    )
    assert min(got / want for got, want in zip(picture.image.size, least, strict=True)) <= 3


def test_a_large_jpeg_is_never_decoded_whole(load, encode):
    data = encode(Image.new("RGB", (4000, 3000), "red"), "JPEG", exif=exif(6))
    picture = load(data, min_size=lambda w, h: (384, 512), memory=30 * 10**6)
    assert (picture.image.size, picture.width, picture.height) == ((750, 1000), 3000, 4000)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_200_megapixels_load_without_a_change_to_pillow(load, encode, format):
    size, before = (16320, 12240), Image.MAX_IMAGE_PIXELS
    data = blank_png(*size) if format == "PNG" else encode(Image.new("L", size), format)
    with warnings.catch_warnings(action="error"):
        picture = load(data, min_size=lambda w, h: (512, 512))
    assert (picture.width, picture.height) == size
    assert picture.image.width < 2100
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("compression", [None, "packbits"])
def test_a_tiff_over_pillows_limit_loads(load, encode, monkeypatch, compression):
    data = encode(Image.new("RGB", (2000, 2000), "red"), "TIFF", compression=compression)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_500_000)
    assert load(data).image.getpixel((1999, 1999)) == RED
    assert Image.MAX_IMAGE_PIXELS == 1_500_000


@pytest.mark.parametrize("size", [(20000, 20000), (1, 2_000_000)])
def test_too_many_pixels_are_refused_by_the_header(failure, size):
    error = failure(blank_png(*size, rows=1))
    assert error.kind == "too_large"
    assert f"{size[0]}x{size[1]}" in error.message


def test_too_many_bytes_are_refused(failure, red_png, tmp_path):
    with open(tmp_path / "big.png", "wb") as file:
        file.write(red_png)
        file.truncate(limits.IMAGE_BYTES + 1)
    assert failure(tmp_path / "big.png").kind == "too_large"


@pytest.mark.parametrize("lenient_host", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"])
def test_half_a_file_is_an_error(load, failure, encode, monkeypatch, format, lenient_host):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_host)
    data = encode(noise(), format)
    assert load(data).image.size == (64, 48)
    assert failure(data[: len(data) // 2]).kind == "decode"


@pytest.mark.parametrize(
    ("content", "kind", "cause"),
    [
        (b"", "decode", "empty"),
        (b"<!DOCTYPE html><html>Sign in</html>", "decode", "web page"),
        (b"just some words", "decode", "not an image"),
        (b"\xff\xd8\xff\xe0", "decode", "cut short"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "unsupported", "PostScript"),
    ],
)
def test_other_files_named_jpg(failure, tmp_path, monkeypatch, content, kind, cause):
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail("a program was started"))
    (tmp_path / "a.jpg").write_bytes(content)
    error = failure(tmp_path / "a.jpg")
    assert error.kind == kind
    assert cause in error.message and str(tmp_path / "a.jpg") in error.message


def test_a_tiled_heic_cut_short_is_an_error(load, failure):
    file = io.BytesIO()
    pillow_heif.from_pillow(noise(256, 256)).save(file, tile_size=64, enc_params={"preset": "ultrafast"})
    data = file.getvalue()
    assert b"grid" in data
    assert load(data + b"a phone's own trailer").digest == load(data).digest
    assert "cut short" in failure(data[: len(data) * 2 // 3]).message


def test_check_finds_what_load_would(encode):
    data, loader = encode(noise(256, 256), "JPEG"), MediaLoader(MediaOptions())
    loader.check(Media("image", data=data))
    with pytest.raises(RowError, match="truncated"):
        loader.check(Media("image", data=data[:-2000]))


def test_the_extension_does_not_matter(load, red_png, tmp_path):
    (tmp_path / "A.JPG").write_bytes(red_png)
    assert load(tmp_path / "A.JPG").image.getpixel((0, 0)) == RED


def test_the_digest_follows_the_pixels(load, encode):
    image = noise()
    same = {load(data).digest for data in (encode(image), encode(image, "BMP"), image, np.asarray(image))}
    image.putpixel((63, 47), (1, 2, 3))
    assert len(same) == 1 and load(image).digest not in same
    assert load(Image.new("RGB", (2, 3))).digest != load(Image.new("RGB", (3, 2))).digest


def test_a_callers_image_is_turned_but_not_changed(load, encode):
    image = Image.open(io.BytesIO(encode(noise(640, 480), "JPEG", exif=exif(6))))
    with ThreadPoolExecutor(4) as pool:
        pictures = list(pool.map(lambda _: load(image, min_size=lambda w, h: (30, 40)), range(4)))
    assert {(p.width, p.height, p.digest) for p in pictures} == {(480, 640, pictures[0].digest)}
    assert (image.size, image.getexif()[0x0112]) == ((640, 480), 6)
    plain = Image.new("RGB", (2, 2), "red")
    load(plain).image.putpixel((0, 0), BLACK)
    assert plain.getpixel((0, 0)) == RED


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a,
        lambda a: a[None],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a.astype(np.uint16) * 257,
        lambda a: a.astype(np.int64),
        lambda a: a / 255,
        lambda a: a.astype(np.float32),
        lambda a: a / 127.5 - 1,
        lambda a: np.dstack([a, np.full(a.shape[:2], 255, np.uint8)]),
    ],
)
def test_colour_arrays(load, convert):
    array = convert(np.array(noise()))
    before = array.copy()
    assert load(array).image.tobytes() == noise().tobytes()
    assert np.array_equal(array, before)


@pytest.mark.parametrize(
    "array", [np.eye(5, dtype=bool), np.eye(5)[..., None], np.eye(5)[None], np.where(np.eye(5), 1, np.nan)]
)
def test_grey_arrays(load, array):
    assert np.array_equal(np.asarray(load(array).image)[..., 1], 255 * np.eye(5))


@pytest.mark.parametrize("data", [np.zeros(5), np.zeros((7, 7, 7)), np.zeros((0, 5)), np.array([["a"]]), 12])
def test_data_that_is_no_image(failure, data):
    assert failure(data).kind == "unsupported"


def test_a_jpeg_imports_no_other_decoder(encode, tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(noise(), "JPEG"))
    script = """
import sys
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media
MediaLoader(MediaOptions()).load(Media("image", sys.argv[1]))
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.jpg"], text=True).split()
    assert "PIL" in imported
    assert not {"av", "httpx", "imagecodecs", "pillow_heif", "pypdfium2", "rawpy", "tifffile"} & set(imported)
