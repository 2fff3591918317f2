import os
import sys
from pathlib import Path

import av
import pytest

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs import open_inputs
from vlmbatch.options import InputOptions

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that keeps any name")


def test_same_stem_gives_distinct_ids_in_sorted_order(read, write, tmp_path):
    for name in ("sub/a.jpg", "a.png", "z.jpg", "a.jpg"):
        write(name)
    result = read(tmp_path)
    assert result.ids == ["a.jpg", "a.png", "sub/a.jpg", "z.jpg"]
    assert result.rows[2].source == str(tmp_path / "sub/a.jpg")


def test_hidden_and_other_files_are_passed_over_and_counted(read, write):
    for name in ("._a.jpg", ".DS_Store", "B.JPG", "a.jpg", "notes.txt", ".cache/c.jpg"):
        write(name)
    os.mkfifo("pipe.jpg")
    result = read(".")
    assert result.ids == ["B.JPG", "a.jpg"]
    assert result.dataset.left_out() == ["1 .txt file", "4 hidden or system items"]


@linux_only
def test_odd_names_are_all_found_with_distinct_ids(read, write):
    stems = ["猫", "🙂", "caf\u00e9", "cafe\u0301", "[1]", "a\nb", "\udcff", "\udcfe", "\\xff", "\\x5cxff"]
    for number, stem in enumerate(stems):
        write(f"{stem}.jpg", str(number))
    names = b"".join(os.fsencode(f"{stem}.jpg\0") for stem in stems)
    for result in (read("."), read("*.jpg"), read("-", stdin=names)):
        assert len(set(result.ids)) == len({row.source for row in result.rows}) == len(stems)
        assert sorted(int(Path(row.media[0].location).read_text()) for row in result.rows) == list(range(10))


def test_links_are_followed_once_and_loops_end(read, write):
    write("photos/sub/a.jpg")
    write("elsewhere/b.jpg")
    os.symlink("..", "photos/sub/loop")
    os.symlink("..", "photos/up")
    os.symlink("sub", "photos/alias")
    os.symlink("../elsewhere", "photos/more")
    os.symlink("../photos", "elsewhere/back")
    os.symlink("nowhere", "photos/gone.jpg")
    for result, prefix in ((read("photos"), ""), (read("photos/**/*.jpg"), "photos/")):
        assert result.ids == [prefix + name for name in ("gone.jpg", "more/b.jpg", "sub/a.jpg")]
        assert [bool(row.stamp) for row in result.rows] == [False, True, True]


def test_a_folder_that_cannot_be_listed_is_an_error_row(read, write, monkeypatch):
    for name in ("a.jpg", "locked/b.jpg", "z.jpg"):
        write(name)
    scandir = os.scandir

    def refuse_locked(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_locked)
    result = read(".")
    assert (result.ids, result.errors) == (["a.jpg", "locked/", "z.jpg"], [None, "not_found", None])


@pytest.mark.parametrize(
    ("media", "kinds"),
    [
        ("image", {"a.jpg": "image", "b.gif": "image"}),
        ("video", {"b.gif": "video", "c.MP4": "video"}),
        ("all", {"a.jpg": "image", "b.gif": "image", "c.MP4": "video"}),
    ],
)
def test_media_option_picks_what_a_walk_takes(read, write, media, kinds):
    for name in ("a.jpg", "b.gif", "c.MP4", "d.wav"):
        write(name)
    for result in (read(".", media=media), read("*", media=media)):
        assert {row.id: row.media[0].kind for row in result.rows} == kinds
        assert result.dataset.has_video == (media != "image")


def test_a_glob_and_its_shell_expansion_give_the_same_rows(read, write):
    for name in ("a/x.jpg", "b/x.jpg", "b/x.png", "b/deep/y.jpg", "b/out.jsonl"):
        write(name)
    assert read("*/x.jpg").rows == read("a/x.jpg", "./b/x.jpg").rows
    assert read("*/x.jpg").ids == ["a/x.jpg", "b/x.jpg"]
    assert read("b/*.{jpg,png}").ids == ["b/x.jpg", "b/x.png"]
    assert read("**/*.jpg").ids == ["a/x.jpg", "b/deep/y.jpg", "b/x.jpg"]
    assert read("b/*").ids == ["b/deep/y.jpg", "b/x.jpg", "b/x.png"]


def test_an_existing_name_is_not_a_pattern(read, write):
    write("[a].jpg")
    write("a.jpg")
    write("no-extension", b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x01\x01")
    assert read("[a].jpg", "no-extension").ids == ["[a].jpg", "no-extension"]


def test_scope_does_not_depend_on_spelling_and_stamp_follows_the_file(read, write, tmp_path):
    write("photos/a.jpg")
    os.symlink("photos", "link")
    rows = [
        read(name).rows[0] for name in ("photos", "./photos/", tmp_path / "photos", "link", "link/../photos")
    ]
    assert len({(row.id, row.scope, row.stamp) for row in rows}) == 1
    write("photos/a.jpg", "longer")
    assert read("photos").rows[0].stamp != rows[0].stamp


def test_urls_as_inputs(read, write):
    path = write("a b.jpg")
    result = read("https://example.com/v.mp4?x=1", path.as_uri(), "data:image/png;base64,AAAA")
    assert [row.source for row in result.rows] == ["https://example.com/v.mp4?x=1", str(path), None]
    assert [row.media[0].kind for row in result.rows] == ["video", "image", "image"]
    assert "AAAA" not in result.ids[2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "missing does not exist"),
        ("*.png", r"No images found in \*.png"),
        ("clips", "add --media video"),
        ("s-{0..1}.tar", "s-0.tar does not exist"),
        ("book.xls", "save the sheet as .xlsx or CSV"),
        ("https://example.com/m.csv", "download it first"),
    ],
)
def test_inputs_with_nothing_to_read_are_refused(read, write, name, message):
    write("clips/a.mp4")
    write("book.xls")
    with pytest.raises(VlmbatchError, match=message):
        read(name)


def test_without_inputs_stdin_is_read_only_if_it_carries_data(read, write):
    write("a.jpg")
    with open(os.devnull, "rb") as nothing:
        assert read(stdin=nothing).ids == ["a.jpg"]
    assert read(stdin=b"b.jpg\n").ids == ["b.jpg"]
    empty = read(stdin=b"")
    assert empty.rows == [] and empty.dataset.notes[0].endswith("name it: .")
    with pytest.raises(UsageError):
        read("-", "-", stdin=b"")


def test_covers_what_is_or_would_be_read(read, write, tmp_path):
    write("photos/a.jpg")
    manifest = write("lists/m.jsonl", '{"image": "a.jpg"}')
    os.symlink(manifest, "alias.jsonl")
    covers = read("photos", "lists/*.jsonl").dataset.covers
    assert all(covers(Path(name)) for name in ("alias.jsonl", "lists/new.jsonl", "photos/new.png"))
    assert not any(covers(Path(name)) for name in ("photos/out.jsonl", "out.jsonl", "lists/out.parquet"))
    with manifest.open("rb") as redirected, open_inputs([], InputOptions(), redirected) as dataset:
        assert dataset.covers(manifest) and not dataset.covers(tmp_path / "out.jsonl")


def test_bins_snapshots_and_derivatives_are_not_walked(read, write):
    junk = "#recycle #snapshot/GMT-2026 @Recycle @Recently-Snapshot/x @eaDir $Recycle.Bin Smart.lrdata"
    for folder in (
        *junk.split(),
        ".",
        "Mine.photoslibrary/originals/0",
        "Mine.photoslibrary/resources/derivatives",
    ):
        write(f"nas/{folder}/a.jpg")
    expected = ["Mine.photoslibrary/originals/0/a.jpg", "a.jpg"]
    assert read("nas").ids == expected and read("nas").dataset.left_out() == ["8 hidden or system items"]
    assert read("nas/*").ids == read("nas/**/*.jpg").ids == [f"nas/{name}" for name in expected]
    assert read("nas/Mine.photoslibrary").ids == ["originals/0/a.jpg"]
    assert read("nas/#recycle").ids == ["a.jpg"]


def test_raw_and_jpeg_xl_are_images_and_pdfs_need_pages(read, write):
    for name in ("a.CR3", "b.dng", "c.jxl", "d.pdf", "dump.raw"):
        write(name)
    write("e.raw", b"IIU\0")
    result = read(".")
    assert result.ids == ["a.CR3", "b.dng", "c.jxl", "e.raw"]
    assert result.dataset.left_out() == ["1 PDF (--pages takes it)", "1 other file"]
    for result in (read(".", pages=True), read("*", pages=True)):
        assert [row.media[0].kind for row in result.rows] == ["image"] * 5 and "d.pdf" in result.ids
    assert read("*.pdf").ids == ["d.pdf"]


def test_camcorder_files_are_videos_and_source_code_is_not(read, write):
    for name, container in (("a.VOB", "vob"), ("b.MOD", "vob"), ("c.ts", "mpegts"), ("d.3g2", "3g2")):
        with av.open(str(write(name)), "w", format=container) as output:
            stream = output.add_stream("mpeg4" if container == "3g2" else "mpeg2video", rate=25)
            stream.width = stream.height = 32
            output.mux(stream.encode(av.VideoFrame(32, 32, "yuv420p")) + stream.encode())
    write("index.ts", "G" * 1000), write("go.mod", "module a\n")
    for name in (".", "*"):
        result = read(name, media="video")
        assert result.ids == ["a.VOB", "b.MOD", "c.ts", "d.3g2"] and result.dataset.left_out() == [
            "2 other files"
        ]


def test_what_is_left_out_is_named_by_kind(read, write):
    counts = {"jpg": 1, "mov": 2, "mp4": 1, "wav": 1, "xmp": 5, "parquet": 4, "txt": 3, "aae": 2}
    for ending, count in counts.items():
        for number in range(count):
            write(f"{number}.{ending}")
    write("README"), write(".DS_Store")
    assert read(".").dataset.left_out() == [
        "3 videos (--media all takes them)",
        "1 audio file (a manifest takes it)",
        "5 .xmp files",
        "4 .parquet files (read only when named)",
        "3 .txt files",
        "3 other files",
        "1 hidden or system item",
    ]
    write("scans/a.pdf")
    with pytest.raises(VlmbatchError, match=r"No images found in scans; it has 1 PDF \(--pages takes it\)"):
        read("scans")


def test_the_tables_of_a_hugging_face_dataset_are_pointed_to(read, write):
    write("set/train/a.jpg"), write("hub/banner.png"), write("hub/data/train-00000-of-00001.parquet")
    write("set/train/metadata.jsonl", '{"file_name": "a.jpg", "label": "cat"}\n')
    (note,) = read("set").dataset.notes
    named = read(note.split()[0])
    assert named.cells[0]["label"] == "cat" and named.rows[0].stamp
    assert read("hub").dataset.notes[0].endswith("name hub/data to read those.")
