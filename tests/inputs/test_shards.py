import io
import tarfile

import pyarrow as pa
import pytest

from vlmbatch.inputs import limits


def tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


THREE = tar({f"{key}.jpg": key.encode() * 500 for key in "abc"})


@pytest.mark.parametrize(("name", "mode"), [("s.tar", "w"), ("s.tar.gz", "w:gz"), ("s", "w")])
def test_samples_carry_their_sidecars(read, write, name, mode):
    files = {
        "./d/0.cls": b"3\n",
        "./d/0.jpg": b"zero",
        "./d/._0.jpg": b"fork",
        "./d/0.json": b'{"width": 5, "id": "x"}',
        "./d/0.mask.png": b"mask",
        "./d/0.txt": "café\n".encode(),
        "./d/1.left.jpg": b"left",
        "./d/1.right.jpg": b"right",
        "./d/2.mp4": b"clip",
    }
    path = write(name, tar(files, mode))
    for result in (read("-", stdin=path.read_bytes(), chunk=200), read(path)):
        assert result.ids == ["d/0", "d/1", "d/2"]
        assert [[item.data for item in row.media] for row in result.rows] == [
            [b"zero"],
            [b"left", b"right"],
            [b"clip"],
        ]
        assert result.cells[0] == {"cls": 3, "width": 5, "id": "x", "txt": "café"}
        assert result.types["cls"] == pa.int64() and result.dataset.has_video
    assert result.rows[0].source == f"{path}#d/0.jpg"
    named = read(path, image_column="mask.png", id_column="id")
    assert named.ids[0] == "x" and named.rows[0].media[0].data == b"mask"
    assert named.errors == [None, "manifest", "manifest"]


def test_ranges_globs_and_folders_of_shards(read, write):
    for number in (8, 9, 10):
        write(f"set/s-{number:03}.tar", tar({f"{number}.jpg": b"x"}))
    write("set/s-008.parquet")
    for name in ("set/s-{008..010}.tar", "set/*.tar", "set"):
        assert read(name).ids == ["8", "9", "10"]


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        (THREE[:2048], ["a", "b", "after b"]),
        (THREE[:2100], ["a", "b", "after b"]),
        (THREE[:2600], ["a", "b", "after c"]),
        (THREE[:1024] + b"?" * 512 + THREE[1536:], ["a", "after a", "c"]),
        (b"not a tar file", ["start"]),
    ],
    ids=["between files", "in a header", "in the data", "bad header", "all of it"],
)
def test_damage_is_an_error_row_and_later_shards_are_read(read, write, data, ids):
    result = read(write("bad.tar", data), write("good.tar", THREE))
    assert result.ids == [*ids, "a", "b", "c"]
    assert result.errors == [None if len(name) == 1 else "manifest" for name in result.ids]


def test_a_bad_sample_costs_only_itself(read, write, monkeypatch):
    monkeypatch.setattr(limits, "MEMBER_BYTES", 10)
    files = {
        "0.jpg": b"x",
        "0.json": b"{",
        "1.txt": b"alone",
        "2.jpg": b"x" * 11,
        "3.jpg": b"",
        "4.jpg": b"x",
    }
    assert read(write("s.tar", tar(files))).errors == ["manifest", "manifest", "too_large", None, None]


@pytest.mark.parametrize(
    "stems",
    [
        ["2024.05.01", "2024.05.02", "2024.05.03"],
        ["IMG.0001", "IMG.0002", "plain"],
        ["St. Ives", "St. Paul"],
    ],
)
def test_photos_whose_names_have_dots_are_rows_of_their_own(read, write, stems):
    files = {f"{stem}.{ending}": stem.encode() for stem in stems for ending in ("jpg", "txt")}
    result = read(write("photos.tar", tar(files)))
    assert result.ids == [cells["txt"] for cells in result.cells] == stems
    assert [[media.data.decode() for media in row.media] for row in result.rows] == [[stem] for stem in stems]


def test_fields_that_recur_or_look_like_names_stay_one_sample(read, write):
    frames = read(write("s.tar", tar({f"{key}.{frame:06}.jpg": b"x" for key in "ab" for frame in range(2)})))
    assert (frames.ids, frames.dataset.notes) == (["a", "b"], [])
    unsure = read(write("s.tar", tar({"a.1.jpg": b"x", "a.2.jpg": b"x"})))
    assert unsure.ids == ["a"] and "up to the first dot are one row" in unsure.dataset.notes[0]


def test_a_raw_file_or_a_pdf_is_the_media_only_where_nothing_else_is(read, write):
    result = read(
        write("s.tar", tar({"a.dng": b"raw", "a.jpg": b"photo", "a.pdf": b"pages", "b.dng": b"raw"}))
    )
    assert [[media.data for media in row.media] for row in result.rows] == [[b"photo"], [b"raw"]]
