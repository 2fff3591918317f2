import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, images
from vlmbatch.media.limits import MemoryBudget
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def test_an_image_that_cannot_fit_alone(failure, encode):
    error = failure(encode(Image.new("1", (3000, 3000))), memory=10**7)
    assert error.kind == "out_of_memory" and "10 MB" in error.message


def test_a_progressive_jpeg_counts_its_coefficients(load, failure, encode):
    image, small = Image.new("RGB", (3000, 2000)), {"min_size": lambda w, h: (64, 64), "memory": 10**7}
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


MANY_THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from vlmbatch import machine
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

budget = 160 * 10**6 if sys.argv[2] == "by the budget" else None
if budget is None:
    machine.return_large_blocks_at_once()
loader, meeting = MediaLoader(MediaOptions(), budget), threading.Barrier(12)

def load(_):
    meeting.wait()
    return loader.load(Media("image", sys.argv[1]), lambda width, height: (64, 64))

loader.check(Media("image", sys.argv[1]))
before = machine.memory_in_use()
with ThreadPoolExecutor(12) as pool:
    pictures = list(pool.map(load, range(24)))
    print(machine.memory_in_use() - before)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it is glibc that keeps memory for each thread")
@pytest.mark.parametrize("returned", ["by the budget", "at once"])
def test_threads_do_not_each_keep_the_memory_of_their_largest_image(tmp_path, returned):
    Image.new("RGB", (5000, 4000)).save(file := tmp_path / "large.png", compress_level=1)
    assert int(subprocess.check_output([sys.executable, "-c", MANY_THREADS, file, returned])) < 80 * 10**6
