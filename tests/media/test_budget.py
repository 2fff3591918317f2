import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, images
from vlmbatch.media.budget import MemoryBudget
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def test_an_image_that_cannot_fit_alone(failure, encode):
    error = failure(encode(Image.new("1", (3000, 3000))), memory=10**7)
    assert error.kind == "out_of_memory" and "10 MB" in error.message


def test_a_progressive_jpeg_counts_its_coefficients(load, failure, encode):
    image, small = Image.new("RGB", (3000, 2000)), {"needed": lambda w, h: (64, 64), "memory": 10**7}
    assert load(encode(image, "JPEG"), **small).width == 3000
    assert failure(encode(image, "JPEG", progressive=True), **small).kind == "out_of_memory"


@pytest.mark.parametrize(("memory", "together"), [(40 * 10**6, False), (80 * 10**6, True)])
def test_decodes_overlap_only_where_there_is_room(encode, monkeypatch, memory, together):
    meeting, met = threading.Barrier(2), []

    def load_pixels(image):
        try:
            meeting.wait(timeout=10 if together else 0.2)
            met.append(image)
        except threading.BrokenBarrierError:
            pass
        image.load()

    monkeypatch.setattr(images, "load_pixels", load_pixels)
    loader = MediaLoader(MediaOptions(), memory)
    media = Media("image", data=encode(Image.new("RGB", (1000, 1000)), "BMP"))
    with ThreadPoolExecutor(2) as pool:
        assert [picture.width for picture in pool.map(loader.load, [media] * 2)] == [1000] * 2
    assert bool(met) == together


def test_a_failed_decode_gives_its_room_back():
    budget = MemoryBudget(10)
    with pytest.raises(RowError, match="broken"), budget.reserve(10):
        raise RowError("decode", "broken")
    assert budget._used == 0
