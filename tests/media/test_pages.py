import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tifffile
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, limits
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


@pytest.fixture
def loader():
    with closing(MediaLoader(MediaOptions(), 10**8)) as loader:
        yield loader


@pytest.fixture
def document(encode):
    def write(format):
        first, *rest = (Image.new("RGB", (72, 36 * n), colour) for n, colour in enumerate(COLOURS, 1))
        return encode(first, format, save_all=True, append_images=rest)

    return write


def assert_colours(pictures, colours):
    np.testing.assert_allclose([picture.image.getpixel((9, 9)) for picture in pictures], colours, atol=3)


@pytest.mark.parametrize(("format", "width"), [("PDF", 200), ("TIFF", 72)])
def test_every_page_on_several_threads(loader, document, tmp_path, format, width):
    (tmp_path / "scan").write_bytes(document(format))
    media = Media("image", str(tmp_path / "scan"))
    assert loader.page_count(media) == 3
    with ThreadPoolExecutor(6) as pool:
        pictures = list(pool.map(lambda page: loader.load(media, page=page), [1, 2, 3] * 10))
    assert_colours(pictures, COLOURS * 10)
    for number, picture in enumerate(pictures[:3], 1):
        assert picture.image.size == (picture.width, picture.height) == (width, width * number // 2)
    assert loader.load(media).digest == pictures[0].digest and loader.load(media).pages == 3


@pytest.mark.parametrize("page", [0, 4])
def test_a_page_that_is_not_there(failure, document, red_png, page):
    for data in (document("PDF"), document("TIFF"), red_png):
        assert f"no page {page}" in failure(data, page=page).message


def test_other_media_have_no_pages(loader, red_png):
    for media in (Media("image", data=red_png), Media("image", data=np.eye(3)), Media("video", "/gone.mp4")):
        assert loader.page_count(media) is None
    assert loader.load(Media("image", data=red_png)).pages == 1


def test_a_pdf_is_rendered_no_larger_than_it_needs_to_be(load, encode):
    poster = encode(Image.new("RGB", (400, 200), "red"), "PDF", resolution=2)
    picture = load(poster, min_size=lambda w, h: (100, 100), memory=10**7)
    assert (picture.width, picture.height, picture.image.size) == (10_000, 5_000, (400, 200))


@pytest.mark.parametrize("layout", [{}, {"byteorder": ">", "bigtiff": True}])
def test_a_tiffs_thumbnails_are_not_pages(loader, layout):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **layout) as tiff:
        for colour in COLOURS:
            tiff.write(np.full((20, 20, 3), colour, np.uint8))
            tiff.write(np.zeros((10, 10, 3), np.uint8), subfiletype=1)
    media = Media("image", data=file.getvalue())
    assert loader.page_count(media) == 3
    assert_colours([loader.load(media, page=page) for page in (1, 2, 3)], COLOURS)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_page_that_is_cut_off_fails_rather_than_vanishes(loader, failure, document):
    data = document("TIFF")
    cut = data[: tifffile.TiffFile(io.BytesIO(data)).pages[2].offset]
    assert loader.page_count(Media("image", data=cut)) == 3
    assert_colours([loader.load(Media("image", data=cut), page=2)], COLOURS[1:2])
    assert failure(cut, page=3).kind == "decode"


def test_bad_documents(loader, failure, document, monkeypatch):
    data = document("PDF")
    assert failure(data[:200]).kind == "decode"
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O(%s)/U(%s)>>/Root" % (b"o" * 32, b"u" * 32)
    error = failure(data.replace(b"/Root", lock))
    assert error.kind == "unsupported" and "password" in error.message
    monkeypatch.setattr(limits, "PAGES", 2)
    for format in ("PDF", "TIFF"):
        with pytest.raises(RowError, match="limit of 2 pages"):
            loader.page_count(Media("image", data=document(format)))
