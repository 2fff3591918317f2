"""A page or segment costs the same in a long file as in a short one, and leaves nothing behind."""

import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, animation, loader, readers, tiff
from vlmbatch.media.video import FrameReader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

OPTIONS = MediaOptions(segment=1, frames=2)
DOCUMENTS = ["a.pdf", "a.tiff", "big-endian.tiff"]
ANIMATIONS = ["a.gif", "a.png", "a.webp"]
VIDEOS = {
    "a.mp4": {},
    "one-keyframe.mp4": {"gop": 10_000},
    "a.mkv": {},
    "live.mkv": {"muxer": {"live": "1"}},
    "a.h264": {},
}
ALL = [*DOCUMENTS, *ANIMATIONS, *VIDEOS]


@pytest.fixture
def write(tmp_path, make_video):
    """Write a file of `count` parts that all differ."""

    def write(name, count, shade=0):
        path = tmp_path / name
        first, *rest = pictures = [
            Image.new("RGB", (8, 8), (5 * n % 256, n // 50, shade)) for n in range(count)
        ]
        if name in VIDEOS:
            make_video(path, 4 * count, rate=4, **VIDEOS[name])
        elif name == "big-endian.tiff":  # which only tifffile reads
            with tifffile.TiffWriter(path, byteorder=">", bigtiff=True) as writer:
                for picture in pictures:
                    writer.write(np.asarray(picture), metadata=None)
        else:
            options = {"duration": 1000, "lossless": True, "compression": "tiff_lzw"}
            first.save(path, save_all=True, append_images=rest, **options)
        return Media("image" if name in DOCUMENTS else "video", str(path))

    return write


@pytest.fixture
def work(monkeypatch):
    """Counts the reads, their bytes, and the frames that are decoded."""
    work = {"reads": 0, "bytes": 0, "frames": 0}

    def count(owner, name, unit, amount):
        def counted(*arguments):
            result = original(*arguments)
            work[unit] += amount(result)
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    count(loader._LocalFile, "read", "bytes", len)
    count(loader._LocalFile, "read", "reads", lambda _: 1)
    count(FrameReader, "_step", "frames", lambda _: 1)
    count(animation, "load_pixels", "frames", lambda _: 1)
    return work


def parts_of(loader, media):
    if media.kind == "image":
        return [{"page": page + 1} for page in range(loader.page_count(media))]
    return [{"span": span} for span in loader.segments(media)]


def digests(loaded):
    return (
        [(time, frame.digest) for time, frame in zip(loaded.times, loaded.frames, strict=True)]
        if hasattr(loaded, "frames")
        else loaded.digest
    )


def alone(media, part):
    with closing(MediaLoader(OPTIONS)) as loader:
        return digests(loader.load(media, **part))


ORDERS = {
    "once": lambda count: range(count),
    "every third": lambda count: range(0, count, 3),
    "twice, and again later": lambda count: (m for n in range(count) for m in (n, n, max(0, n - 4))),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ALL)
def test_the_work_grows_with_the_number_of_parts_and_no_faster(write, work, name, order):
    totals = []
    for count in (10, 40):
        media = write(name, count)
        work.update(reads=0, bytes=0, frames=0)
        with closing(MediaLoader(OPTIONS)) as loader:
            parts = parts_of(loader, media)
            assert len(parts) == count
            for index in ORDERS[order](count):
                loader.load(media, **parts[index])
        totals.append(dict(work))
    short, long = totals
    units = ["frames"] if name == "a.gif" else work  # Pillow reads a GIF in blocks larger than these files
    assert short["reads"] and all(long[unit] <= 7 * short[unit] for unit in units), totals


def test_a_long_pdf_is_parsed_a_few_times_so_that_its_pages_are_not_all_kept(write, monkeypatch):
    import pypdfium2

    opened, parse = [], pypdfium2.PdfDocument
    monkeypatch.setattr(pypdfium2, "PdfDocument", lambda file: (opened.append(1), parse(file))[1])
    media = write("a.pdf", 100)
    with closing(MediaLoader(OPTIONS)) as loader:
        for part in parts_of(loader, media):
            loader.load(media, **part)
    assert len(opened) == 4


def test_libtiff_is_given_a_file_that_begins_with_the_page(write):
    """It walks through all the pages to look for any other, and its reads cannot be counted."""
    with open(write("a.tiff", 3).location, "rb") as file:
        offsets = tiff.page_offsets(file)
        page = tiff.Page(file, offsets[1])
        with pytest.raises(io.UnsupportedOperation):
            page.fileno()
        assert tiff.page_offsets(io.BytesIO(page.getvalue())) == offsets[1:]
        assert tiff.page_offsets(file) == offsets


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("source", ["file", "bytes", "download"])
def test_a_part_is_the_same_in_any_order_and_on_any_thread(write, server, name, source):
    media = write(name, 8)
    with open(media.location, "rb") as file:
        data = file.read()
    server.replies = [(200, data)]
    other = {"file": media, "bytes": Media(media.kind, data=data), "download": Media(media.kind, server.url)}[
        source
    ]
    order = [*range(8), *random.Random(0).choices(range(8), k=24)]
    with closing(MediaLoader(OPTIONS)) as loader, loader.holding(other), ThreadPoolExecutor(4) as pool:
        parts = parts_of(loader, other)
        loaded = list(pool.map(lambda index: digests(loader.load(other, **parts[index])), order))
    expected = [alone(media, part) for part in parts]
    assert loaded == [expected[index] for index in order] and len(set(map(str, expected))) == 8
    assert len(server.requests) == (source == "download")


@pytest.mark.parametrize("name", ["a.pdf", "a.tiff", "a.gif", "a.mp4"])
def test_nothing_is_left_when_only_some_parts_are_loaded(write, server, name):
    media = write(name, 4)
    with open(media.location, "rb") as file:
        server.replies = [(200, file.read())]
    remote = Media(media.kind, server.url)
    with closing(MediaLoader(OPTIONS)) as loader:
        parts = parts_of(loader, media)
        loader.load(media, **parts[1])
        assert media.location not in [file.path for file in psutil.Process().open_files()]
        loader.load(media, **parts[-1])
        assert not loader._readers._idle
        with loader.holding(remote):
            loader.load(remote, **parts_of(loader, remote)[1])
            (download,) = loader._downloader._held.values()
        assert download.closed and not loader._readers._idle and not loader._downloader._held


@pytest.mark.parametrize(("memory", "kept"), [(None, 3), (1_000_000, 2)])
def test_what_is_kept_of_unfinished_files_is_bounded(write, monkeypatch, memory, kept):
    monkeypatch.setattr(readers, "_MAX_IDLE", 3)
    path = write("a.mp4", 2).location
    with closing(MediaLoader(OPTIONS, memory)) as loader:
        for number in range(6):
            os.link(path, f"{path}{number}")
            loader.segments(Media("video", f"{path}{number}"))
        assert len(loader._readers._idle) == kept
    assert not loader._readers._idle


@pytest.mark.parametrize("name", ["a.pdf", "a.tiff", "a.gif", "a.mp4"])
def test_a_file_that_changes_between_its_parts_fails_until_it_is_split_again(write, name):
    media = write(name, 4)
    with closing(MediaLoader(OPTIONS)) as loader:
        parts = parts_of(loader, media)
        loader.load(media, **parts[0])
        write(name, 6, shade=200)
        with pytest.raises(RowError, match="changed while"):
            loader.load(media, **parts[1])
        assert len(parts_of(loader, media)) == 6
        assert digests(loader.load(media, **parts[1])) == alone(media, parts[1])


def test_a_copy_of_the_same_size_and_time_is_not_read_with_the_old_ones_index(tmp_path):
    def save(name, *sides):
        first, *rest = (Image.new("L", (side, side)) for side in sides)
        first.save(tmp_path / name, save_all=True, append_images=rest)
        os.truncate(tmp_path / name, 9000)
        os.utime(tmp_path / name, (0, 0))
        return tmp_path / name

    media = Media("image", str(save("a.tiff", 10, 20, 30)))
    with closing(MediaLoader(OPTIONS)) as loader:
        assert loader.load(media, page=2).width == 20
        save("b.tiff", 20, 30, 10).replace(media.location)
        assert loader.load(media, page=2).width == 30


def test_inline_files_are_not_taken_for_one_another(encode):
    def scan(side):
        return encode(
            Image.new("L", (side, side)),
            "TIFF",
            save_all=True,
            append_images=[Image.new("L", (side, side))] * 2,
        )

    with closing(MediaLoader(OPTIONS)) as loader:
        assert [loader.load(Media("image", data=scan(side)), page=2).width for side in (9, 5, 7)] == [9, 5, 7]
