import pytest
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions


def colour_or_error(row):
    try:
        return MediaLoader(MediaOptions()).load(row.media[0]).image.getpixel((8, 8))
    except RowError as error:
        assert row.id in error.message
        return error.kind


def test_a_cmyk_jpeg_between_two_rgb_files(read, tmp_path):
    Image.new("RGB", (16, 16), "lime").save(tmp_path / "a.jpg")
    Image.new("CMYK", (16, 16), (0, 255, 255, 0)).save(tmp_path / "b.jpg")
    Image.new("RGB", (16, 16), "blue").save(tmp_path / "c.jpg")
    assert [colour_or_error(row) for row in read(tmp_path).rows] == [
        pytest.approx(colour, abs=2) for colour in [(0, 255, 0), (255, 0, 0), (0, 0, 255)]
    ]


def test_broken_files_among_good_ones_fail_alone(read, write, tmp_path):
    Image.linear_gradient("L").save(tmp_path / "a.jpg")
    whole = (tmp_path / "a.jpg").read_bytes()
    write("b.jpg", whole[: len(whole) // 2])
    write("c.jpg", b"")
    write("d.jpg", "<html><body>Not found</body></html>")
    write("e.jpg", whole)
    grey = pytest.approx((8, 8, 8), abs=2)
    assert [colour_or_error(row) for row in read(tmp_path).rows] == [grey, "decode", "decode", "decode", grey]
