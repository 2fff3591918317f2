import io
import struct

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from vlmbatch.media import jpeg, limits

NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
CORNER = np.pad(np.full((16, 16, 3), (255, 0, 0), np.uint8), ((0, 48), (0, 80), (0, 0)))
JPEG_KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def assert_pixels(picture, expected):
    assert np.abs(np.asarray(picture.image, int) - expected).max() <= 1


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize("trailer", [b"", b"\xff", b"\0\0Panorama" + NOISE.tobytes()], ids=range(3))
def test_a_jpeg_that_lacks_only_its_end_marker_reads(load, encode, options, trailer):
    whole = encode(Image.fromarray(NOISE), "JPEG", **options)
    assert load(whole[:-2] + trailer).digest == load(whole).digest


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize("min_size", [None, lambda w, h: (1, 1)])
def test_a_jpeg_that_lacks_picture_data_fails(failure, encode, options, min_size):
    whole = encode(Image.fromarray(NOISE), "JPEG", **options)
    between_parts = max(whole.rfind(marker) for marker in (b"\xff\xc4", b"\xff\xd1"))
    for length in (between_parts, between_parts + 2, *range(300, len(whole) - 250, 97)):
        assert failure(whole[:length], min_size=min_size).kind == "decode", length


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"subsampling": 0}])
def test_a_jpeg_may_lack_its_last_block_but_no_more(load, failure, encode, options):
    whole = encode(Image.fromarray(NOISE).resize((1280, 720)), "JPEG", quality=92, **options)
    expected = np.asarray(load(whole).image)
    for missing in (3, 6, 20):
        pixels = np.asarray(load(whole[:-missing]).image)
        assert np.array_equal(pixels[:, :-64], expected[:, :-64]) and np.array_equal(
            pixels[:-18], expected[:-18]
        )
    for missing in (len(whole) // 100, len(whole) // 2):
        assert "truncated" in failure(whole[:-missing]).message


def test_a_plain_jpeg_may_not_lack_a_row_of_blocks_however_few_bytes_that_is(load, failure, encode):
    picture = Image.new("L", (640, 960), "white")
    picture.paste(Image.fromarray(NOISE).resize((640, 120)))
    whole = encode(picture, "JPEG", optimize=True, quality=95)
    assert load(whole[:-3]).image.getpixel((500, 959)) == (255, 255, 255)
    for missing in (60, 120):
        assert "truncated" in failure(whole[:-missing]).message


def heic(pixels, orientation, exif_size=None):
    """With a box that turns it as the EXIF says."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    if exif_size:
        exif[0x8769] = {0xA002: exif_size[0], 0xA003: exif_size[1]}
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(file, exif=exif.tobytes())
    return file.getvalue()


def red_corner(picture):
    rows, columns = np.nonzero(np.asarray(picture.image)[..., 0] > 128)
    return picture.image.size, bool(rows.mean() > 32), bool(columns.mean() > 32)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once_whether_its_boxes_or_only_its_exif_say_so(load, encode, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = red_corner(load(encode(Image.fromarray(CORNER), "JPEG", exif=exif)))
    upright = b"\x01\x12\0\x03\0\0\0\x01\0\x01"
    only_exif = heic(CORNER, 1).replace(upright, upright[:-1] + bytes([orientation]))
    assert b"irot" not in only_exif and b"imir" not in only_exif
    assert red_corner(load(only_exif)) == red_corner(load(heic(CORNER, orientation))) == expected
    if orientation >= 5:
        turned_already = heic(CORNER, 1, (64, 96)).replace(upright, upright[:-1] + bytes([orientation]))
        assert red_corner(load(turned_already)) == ((96, 64), False, False)


@pytest.mark.parametrize("damage", [b"XXXX\0\0\0\x08", b"MM\0*\xff\xff\xff\xff"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_an_avif_with_damaged_exif_reads_upright(load, encode, damage):
    exif = Image.Exif()
    exif[274], exif[271] = 6, "Maker"
    whole = encode(Image.fromarray(CORNER), "AVIF", exif=exif)
    assert b"MM\0*\0\0\0\x08" in whole
    assert red_corner(load(whole.replace(b"MM\0*\0\0\0\x08", damage))) == ((64, 96), False, True)


@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)])
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_progressive_jpegs_detail_is_skipped_without_effect(load, encode, mode, subsampling, restarts):
    image = Image.fromarray(NOISE).resize((203, 150)).convert(mode)
    data = encode(image, "JPEG", progressive=True, subsampling=subsampling, restart_marker_rows=restarts)
    expected = Image.open(io.BytesIO(data))
    expected.draft(None, (20, 15))
    assert load(data, min_size=lambda w, h: (20, 15)).image.tobytes() == expected.convert("RGB").tobytes()
    assert len(jpeg.without_detail(data)) < 0.7 * len(data)


@pytest.mark.parametrize("add", ["add_text", "add_itxt"])
@pytest.mark.parametrize("after_pixels", [False, True])
def test_a_png_with_much_text_reads(load, encode, add, after_pixels):
    chunks = PngImagePlugin.PngInfo()
    getattr(chunks, add)("history", "step; " * 400_000, zip=True)
    first, second = Image.fromarray(NOISE), Image.new("RGB", (56, 40))
    data = encode(first, pnginfo=chunks)
    if after_pixels:
        start = data.index(b"IDAT") - 4
        data = data[:33] + data[start:-12] + data[33:start] + data[-12:]
    assert_pixels(load(data), NOISE)
    assert (
        len(load(encode(first, pnginfo=chunks, save_all=True, append_images=[second]), "video").frames) == 2
    )


def test_a_pngs_large_profile_is_applied_up_to_the_limit(load, encode, monkeypatch):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    data = encode(Image.new("RGB", (4, 4), "red"), icc_profile=swapped + bytes(1_500_000))
    assert_pixels(load(data), (0, 0, 255))
    monkeypatch.setattr(limits, "PROFILE_BYTES", 1_200_000)
    assert_pixels(load(data), (255, 0, 0))


@pytest.mark.parametrize(
    ("dtype", "white"), [("u2", 65535), ("i2", 255), ("u4", 2**32 - 1), ("f2", 1), ("f4", 1)]
)
@pytest.mark.parametrize("layout", ["grey", "contig", "separate"])
def test_tiff_layouts(load, dtype, white, layout):
    values = (NOISE * (white / 255) + (0.5 if white > 1 else 0)).astype(dtype)
    stored = {"grey": values[..., 0], "contig": values, "separate": values.transpose(2, 0, 1)}[layout]
    options = {} if layout == "grey" else {"photometric": "rgb", "planarconfig": layout}
    for storage in ({}, {"byteorder": ">", "compression": "lzw"}, {"byteorder": ">", "bigtiff": True}):
        assert_pixels(load(tiff(stored, **options, **storage)), NOISE[..., :1] if layout == "grey" else NOISE)


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (1, {"photometric": "miniswhite"}),
        (1, {"photometric": "palette", "colormap": NOISE.reshape(3, -1)[:, :256] * np.uint16(257)}),
        (3, {"extratags": [(274, "H", 1, 6)]}),
        (4, {"photometric": "separated"}),
        (4, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    ],
)
def test_a_big_endian_bigtiff_looks_as_the_plain_one_does(load, channels, options):
    values = np.dstack([NOISE, NOISE])[..., :channels].squeeze()
    assert_pixels(
        load(tiff(values, byteorder=">", bigtiff=True, **options)), load(tiff(values, **options)).image
    )


def test_a_valid_file_that_nothing_reads_is_unsupported_and_a_cut_one_is_damaged(failure):
    assert failure(tiff(NOISE[..., 0].astype(np.complex64))).kind == "unsupported"
    assert failure(b"\x76\x2f\x31\x01" + bytes(99)).kind == "unsupported"
    assert failure(tiff(NOISE.astype("f4"), photometric="rgb")[:-99]).kind == "decode"


def bitfield_bmp(bits, masks):
    """Three pixels across and two down: red, green and blue above black."""
    rows = np.array([[0, 0, 0, 0], [*masks, 0]], f"<u{bits // 8}")[:, : 4 if bits == 16 else 3].tobytes()
    header = struct.pack("<IiiHHI20x3I", 40, 3, 2, 1, bits, 3, *masks)
    return b"BM" + struct.pack("<I4xI", 66 + len(rows), 66) + header + rows


@pytest.mark.parametrize(("bits", "masks"), [(32, (0xFF0000, 0xFF00, 0xFF)), (16, (0xF800, 0x7E0, 0x1F))])
def test_a_bmp_reads_with_the_usual_masks_and_is_refused_with_others(load, failure, bits, masks):
    assert_pixels(load(bitfield_bmp(bits, masks)), [255 * np.eye(3), np.zeros((3, 3))])
    assert failure(bitfield_bmp(bits, masks)[:-9]).kind == "decode"
    assert failure(bitfield_bmp(bits, (0xF, 0xF0, 0xF00))).kind == "unsupported"


def test_a_16_bit_psd(load, failure):
    header = b"8BPS" + struct.pack(">H6xHIIHH12xH", 1, 3, 40, 56, 16, 3, 0)
    data = header + (NOISE.transpose(2, 0, 1).astype(int) * 257).astype(">u2").tobytes()
    assert_pixels(load(data), NOISE)
    assert failure(data[:-999]).kind == "decode"


def test_a_pcx_of_16_packed_colours_is_refused(failure):
    palette = NOISE[0, :16]
    header = struct.pack("<4B4H4x48sxBH", 10, 5, 1, 4, 0, 0, 3, 0, palette.tobytes(), 1, 2).ljust(128, b"\0")
    assert failure(header + b"\x01\x2f").kind == "unsupported"
