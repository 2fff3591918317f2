"""A URL's password and signature are in no message, and in no file that is made to be handed on."""

import csv
import json
import re
import zipfile

import pytest
from review.samples import SIZE, box, export, files_in, photo, save

FORMATS = ["sidecar", "xmp", "imagefolder", "coco", "yolo", "label-studio", "folders", "csv", "xlsx", "srt"]


def signed(url, name):
    return f"{url.replace('://', '://bob:HIDDEN1@')}/{name}&X-Amz-Signature=HIDDEN2"


def everything_in(folder):
    """The names and contents of all files, hidden and zipped ones too."""
    for path in (path for path in folder.rglob("*") if path.is_file()):
        yield str(path).encode() + path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())


@pytest.mark.parametrize("format", [*FORMATS, "report"])
def test_no_export_holds_them(desk, site, format):
    folder, url, asked = site
    photo(folder / "x.png")
    urls = [signed(url, name) for name in ("x.png?n=1", "x.png?n=2", "gone.png?n=3")]
    columns = {"label": "cat", "boxes": [box("cat")], **SIZE, "error": None, "error_kind": None}
    columns |= {"end": 1.0} if format == "srt" else {}
    rows = [
        {
            "id": each,
            "source": each,
            "caption": f"From {each}.",
            **columns,
            "image": each,
            "more": {"all": [each]},
        }
        for each in urls
    ]
    rows.append(rows[0] | {"source": str(photo(desk.folder / "out/local.jpg")), "id": urls[0] + "&local"})
    rows.append(rows[0] | {"id": urls[0] + "&failed", "error": f"{urls[0]} broke.", "error_kind": "model"})
    save(desk.folder / "r.parquet", rows, {"prompt": f"Compare with {urls[0]}"})
    output = {"report": "out/o.html", "csv": "out/o.csv", "xlsx": "out/o.xlsx"}.get(format, "out/o")
    command = ["report"] if format == "report" else ["export", "--to", format]
    done = desk(*command, "r.parquet", *([] if format == "xmp" else ["-o", output]))
    assert done.code in (0, 3) and "HIDDEN" not in done.err and len(files_in(desk.folder / "out")) > 1
    assert not any(b"HIDDEN" in content for content in everything_in(desk.folder / "out"))
    assert format != "csv" or "Shortened URLs in 5 because" in done.err
    if format not in ("xmp", "csv", "xlsx", "srt"):
        assert "/x.png?n=2&X-Amz-Signature=HIDDEN2" in asked


def test_a_repeat_takes_them_out_of_an_earlier_releases_log(tmp_path, site):
    folder, url, _ = site
    photo(folder / "x.png")
    whole, out = signed(url, "x.png?n=1"), tmp_path / "out"
    results = save(tmp_path / "r.jsonl", [{"id": whole, "source": whole, "caption": "A cat."}])
    export(results, "imagefolder", out)
    log = out / ".vlmbatch-export"
    public = json.loads((out / "metadata.jsonl").read_text())["id"]
    log.write_text(log.read_text().replace(public, whole))
    assert export(results, "imagefolder", out).startswith("The export is up to date")
    assert not any(b"HIDDEN" in content for content in everything_in(out))


def test_corrections_from_a_sheet_and_a_report_still_find_their_rows(desk):
    urls = [f"https://bob:HIDDEN@a.example/get?token=HIDDEN{n}" for n in range(3)]
    status = {"error": None, "error_kind": None}
    save(
        desk.folder / "r.jsonl",
        [{"id": url, "source": url, "caption": f"At {url}", **status} for url in urls],
    )
    desk("export", "r.jsonl", "--to", "csv", "-o", "r.csv")
    with open("r.csv", encoding="utf-8-sig") as file:
        table = list(csv.reader(file))
    table[2][2] = "From the sheet."
    with open("r.csv", "w") as file:
        csv.writer(file).writerows(table)
    assert desk("correct", "r.jsonl", "r.csv").code == 0
    desk("report", "r.jsonl", "--no-remote")
    cards = json.loads(
        re.search('class="rows">(.*?)</script>', (desk.folder / "r.html").read_text(), re.DOTALL)[1]
    )
    desk.manifest("edits.jsonl", [{"id": cards["items"][2]["id"], "caption": "From the page."}])
    assert desk("correct", "r.jsonl", "edits.jsonl").code == 0
    assert desk.column("r.jsonl", "caption") == [f"At {urls[0]}", "From the sheet.", "From the page."]
    assert desk.column("r.jsonl") == urls
