import csv
import json

import pytest
from review.samples import FAILED, box, export, row, save

from vlmbatch.errors import UsageError


def exported(tmp_path, rows, name="r.jsonl"):
    export(save(tmp_path / name, rows), "csv", tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1", "\0=1"])
def test_no_cell_or_header_is_a_formula(tmp_path, text):
    answers = [{"question": f"{text}?", "answer": text}]
    (line,) = exported(
        tmp_path, [row(None, text, caption=text, answers=answers, data={"f": text}, **{text: text})]
    )
    filled = {name: cell for name, cell in line.items() if cell}
    assert filled == dict.fromkeys(["id", "caption", f"'{text}?", "data.f", f"'{text}"], f"'{text}")


@pytest.mark.parametrize("name", ["r.jsonl", "r.parquet"])
def test_keeps_every_row_and_every_other_value(tmp_path, name):
    good = row(
        None, "a", caption='Café, "x=1"\n猫', score=-0.5, offset="-12.5", boxes=[box("cat")], seen=True
    )
    first, second = exported(tmp_path, [good, row(None, "b", **FAILED)], name)
    assert (first["caption"], first["score"], first["offset"], first["seen"]) == (
        good["caption"],
        "-0.5",
        "-12.5",
        "true",
    )
    assert json.loads(first["boxes"]) == good["boxes"]
    assert (second["caption"], second["error"]) == ("", "It broke.")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_rows_with_questions_of_their_own_keep_one_cell(tmp_path):
    rows = [row(None, str(n), answers=[{"question": f"Q{n}", "answer": "A"}]) for n in range(101)]
    assert json.loads(exported(tmp_path, rows)[100]["answers"]) == rows[100]["answers"]


def test_replaces_a_file_only_when_told_and_never_the_results(tmp_path):
    results, out = save(tmp_path / "r.jsonl", [row(None, "a")]), tmp_path / "manifest.csv"
    out.write_text("mine")
    for target, overwrite in ((out, False), (results, True), (tmp_path, True)):
        with pytest.raises(UsageError):
            export(results, "csv", target, overwrite=overwrite)
    assert out.read_text() == "mine"
    assert "Wrote 1 row" in export(results, "csv", out, overwrite=True)
