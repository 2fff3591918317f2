"""`export` and `report` from the command line."""

import json
import os
import shutil

import openpyxl
import pytest
from PIL import Image
from review.samples import FAILED, files_in, photo, row, save

JOB = """
inputs = ["products.xlsx"]
output = "products.parquet"
step = [{name = "colour", task = "ask", questions = ["Colour?"]}, {name = "alt", task = "caption"}]
"""


def test_export_tells_by_its_exit_code_whether_anything_could_not_be_written(desk, tmp_path):
    rows = [row(photo(tmp_path / "a.jpg"), caption="=A cat"), row(photo(tmp_path / "b.jpg"), **FAILED)]
    save(tmp_path / "r.jsonl", rows)
    done = desk("export", "r.jsonl", "--to", "sidecar", "--prefix", "sks ", "--suffix", "!")
    assert (done.code, done.out, (tmp_path / "a.txt").read_text()) == (0, "", "sks =A cat!\n")
    assert "Skipped 1" in done.err
    done = desk("export", "r.jsonl", "--to", "CSV")
    assert done.code == 0 and done.out.startswith("id,source,") and "'=A cat" in done.out
    done = desk("export", "r.jsonl", "--to", "yolo")
    assert done.code == 2 and "has no boxes" in done.err
    done = desk("export", "r.jsonl", "--to", "imagefolder", "-o", "a.txt/out")
    assert done.code == 1 and "Cannot write a.txt/out" in done.err
    (tmp_path / "a.jpg").unlink()
    done = desk("export", "r.jsonl", "--to", "imagefolder")
    assert done.code == 3 and "a.jpg (there is no such file)" in done.err


def test_report_is_written_beside_the_results_or_where_told(desk, tmp_path):
    save(tmp_path / "r.parquet", [row(photo(tmp_path / "a.jpg"), caption="A cat")])
    for arguments, name in (((), "r.html"), (("-o", "new/page.html"), "new/page.html")):
        done = desk("report", "r.parquet", *arguments)
        assert (done.code, done.err) == (0, f"Wrote {name}: 1 row, 1 with a thumbnail.\n")
        assert "A cat" in (tmp_path / name).read_text()


def test_a_sheet_goes_through_a_job_and_its_edits_come_back(desk):
    desk.photos(2)
    book = openpyxl.Workbook()
    for line in (
        ["sku", "caption", "image"],
        ["00101", "=1+1", "photos/00.jpg"],
        ["2", "b", "photos/01.jpg"],
    ):
        book.active.append(line)
    book.active["B2"].data_type = "s"
    book.save("products.xlsx")
    assert desk("run", desk.write("job.toml", JOB)).code == 0
    assert desk("export", "products.parquet", "--to", "xlsx").code == 0
    book = openpyxl.load_workbook("products-results.xlsx")
    header, first, _ = book.active.values
    assert header[:5] == ("sku", "caption", "image", "colour", "alt")
    assert first[:2] == ("00101", "=1+1") and first[4] == "photo 0"
    book.active["E3"] = "Mended."
    book.save("products-results.xlsx")
    assert desk("correct", "products.parquet", "products-results.xlsx").code == 0
    assert [bool(each) for each in desk.column("products.parquet", "corrected")] == [False, True]
    assert desk("export", "products.parquet", "--to", "sidecar").code == 0
    assert [(desk.folder / f"photos/0{n}.txt").read_text() for n in (0, 1)] == ["photo 0\n", "Mended.\n"]


def test_a_replaced_photo_is_known_by_its_content_and_not_its_time(desk, out):
    desk.photos(3)
    desk("caption", "photos", "-o", out)
    os.utime("photos/00.jpg", (2e9, 2e9))
    os.utime(desk.write("photos/01.jpg", "photo 7"), (0, 0))
    for format in ("xmp", "label-studio", "folders --column caption", "imagefolder -o train"):
        told = desk("export", out, "--to", *format.split()).err
        assert "Skipped 1 because the file changed after the run (run it again): 01.jpg\n" in told
    assert [name for name in files_in(desk.folder / "photos") if "xmp" in name] == [
        "00.jpg.xmp",
        "02.jpg.xmp",
    ]
    assert files_in(desk.folder / "train") == ["00.png", "02.png", "metadata.jsonl"]
    shutil.copytree("photos", "copy", copy_function=shutil.copyfile, ignore=lambda *_: ["01.jpg"])
    done = desk("export", out, "--to", "sidecar", "--moved-to", "copy")
    assert "changed" not in done.err and {"00.txt", "02.txt"} <= set(files_in(desk.folder / "copy"))


@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
def test_a_star_leaves_a_photo_the_same_picture_and_a_turn_or_new_pixels_do_not(desk, out, exiftool, ending):
    new, starred, turned = (
        photo(desk.folder / f"in/{name}.{ending}") for name in ("new", "starred", "turned")
    )
    desk("caption", "in", "-o", out)
    assert (
        desk("correct", out, desk.manifest("fix.jsonl", [{"id": starred.name, "caption": "Mine."}])).code == 0
    )
    assert desk("export", out, "--to", "imagefolder", "-o", "train").code == 0
    exiftool(starred, "-XMP:Rating=5")
    exiftool(turned, "-EXIF:Orientation#=3")
    Image.new("RGB", (160, 100), "green").save(new)
    for format in ("xmp", "sidecar", "imagefolder -o train"):
        told = desk("export", out, "--to", *format.split()).err
        assert (
            f"Skipped 2 because the file changed after the run (run it again): {new.name}; {turned.name}"
            in told
        )
    assert exiftool(f"{starred}.xmp").items() >= {"Rating": 5, "Description": "Mine."}.items()
    assert starred.with_suffix(".txt").read_text() == "Mine.\n"
    assert json.loads((desk.folder / "train/metadata.jsonl").read_text())["caption"] == "Mine."
    assert files_in(desk.folder / "train") == ["metadata.jsonl", starred.name]
