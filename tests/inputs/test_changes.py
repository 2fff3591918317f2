"""Manifests that change under a run, and listings that may lack rows."""

import gzip
import io
import json
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs import open_inputs
from vlmbatch.options import InputOptions

ROWS = 6000


def manifest(name, numbers):
    """Row n has the id n and the photo n."""
    buffer = io.BytesIO()
    rows = [{"id": str(number), "image": f"photos/{number}.jpg"} for number in numbers]
    if name.endswith("csv"):
        return "".join(["id,image\n", *(f"{row['id']},{row['image']}\n" for row in rows)]).encode()
    if name.endswith("jsonl"):
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if name.endswith("json"):
        return json.dumps(rows).encode()
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), buffer, row_group_size=500)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for row in rows[::100]:
            member = tarfile.TarInfo(f"{row['id']}.jpg")
            member.size = len(data := row["image"].encode())
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "m.json", "m.parquet", "m.tar"])
@pytest.mark.parametrize("rows_first", [0, 5])
@pytest.mark.parametrize("new", [range(3, ROWS), range(0)], ids=["shorter", "emptied"])
def test_a_manifest_that_is_rewritten_stops_the_run_before_any_wrong_row(write, name, rows_first, new):
    path = write(name, manifest(name, range(ROWS)))
    os.utime(path, (0, 0))
    with open_inputs([name], InputOptions()) as dataset:
        rows = iter(dataset)
        seen = [next(rows) for _ in range(rows_first)]
        path.write_bytes(manifest(name, new) if new else b"")
        with pytest.raises(VlmbatchError, match=f"{name} changed during the run"):
            for row in rows:
                seen.append(row)
    step = 100 if name == "m.tar" else 1
    assert [row.id for row in seen] == [str(number * step) for number in range(len(seen))]
    for row in seen:
        assert (row.media[0].location or row.media[0].data.decode()).endswith(f"photos/{row.id}.jpg")


def test_a_text_manifest_that_grows_gives_the_rows_that_it_had(write):
    path = write("m.csv", manifest("m.csv", range(ROWS)))
    with open_inputs(["m.csv"], InputOptions()) as dataset:
        path.write_bytes(manifest("m.csv", range(ROWS + 3)))
        assert [row.id for row in dataset] == [str(number) for number in range(ROWS)]
        assert dataset.notes == ["m.csv grew during the run; run the command again for its new rows."]
        assert not dataset.is_complete


@pytest.mark.parametrize(
    "name", ["photos", "photos/*", "photos/*/*.jpg", "photos/**/*.jpg", "photos/*/a.jpg", "*/*/*.jpg"]
)
def test_a_folder_that_cannot_be_listed_makes_the_listing_incomplete(read, write, monkeypatch, name):
    write("photos/open/a.jpg"), write("photos/locked/a.jpg")
    assert read(name).dataset.is_complete

    def refusing(function, suffix):
        def refuse(path, *rest, **options):
            if str(path).rstrip("/").endswith(suffix):
                raise PermissionError(13, "Permission denied")
            return function(path, *rest, **options)

        return refuse

    for function, suffix in (("scandir", "locked"), ("listdir", "locked"), ("lstat", "locked/a.jpg")):
        monkeypatch.setattr(os, function, refusing(getattr(os, function), suffix))
    result = read(name)
    assert sorted(map(bool, result.errors)) == [False, True] and not result.dataset.is_complete
    assert [place.endswith("photos/locked") for place in result.dataset.unlisted] == [True]


def test_a_link_to_a_drive_that_is_not_mounted_makes_the_listing_incomplete(read, write, tmp_path):
    write("photos/a.jpg")
    os.symlink("nowhere", "photos/gone.jpg")
    assert read("photos").dataset.is_complete
    os.symlink("../drive/2024", "photos/2024")
    assert read("photos").dataset.unlisted == [str(tmp_path / "photos/2024")]
    write("photos/2023/a.jpg")
    for pattern in ("photos/*", "photos/*/*.jpg", "photos/**/*.jpg"):
        assert read(pattern).dataset.unlisted == ["photos/2024"]


@pytest.mark.parametrize(
    ("name", "data", "place"),
    [
        ("m.csv", b"id,image\n1,a.jpg\n2,\n", None),
        ("m.csv", b'id,image\n1,a.jpg\n2,"b.jpg\n', "m.csv, line 3"),
        ("m.json", b'[{"image": "a.jpg"}, {image}, {"image": "c.jpg"}]', "m.json, line 1, item 2"),
        ("m.txt.gz", gzip.compress(b"a.jpg\n")[:-4], "m.txt.gz, line 2"),
        ("m.tar", manifest("m.tar", range(300))[:2048], "m.tar, after 100"),
    ],
    ids=range(5),
)
def test_rows_whose_ids_cannot_be_read_make_the_listing_incomplete(read, write, name, data, place):
    write(name, data)
    assert read(name).dataset.unlisted == ([place] if place else [])
