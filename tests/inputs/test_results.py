"""A result as the input of another run."""

import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import echo_model
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vlmbatch
from vlmbatch.inputs import open_inputs
from vlmbatch.options import InputOptions

NEXT = "next.jsonl"
CLASSIFY = "--labels", "cat,dog", "--prompt", "What?"


@pytest.fixture
def pets(desk):
    for id, text in {"a": "cat", "b": "dog", "c": "cat"}.items():
        desk.write(f"pets/{id}.jpg", text)


def document(path, texts):
    pages = [Image.fromarray(np.array([list(one.encode()), [0] * len(one)], np.uint8)) for one in texts]
    pages[0].save(path, save_all=True, append_images=pages[1:])


@pytest.mark.parametrize("has_journal", [True, False])
def test_its_rows_columns_and_corrections_go_on_from_any_folder(desk, pets, out, has_journal, monkeypatch):
    desk.write("m.csv", "id,image,label,page\n1,pets/a.jpg,x,7\n2,pets/b.jpg,y,8\n3,pets/c.jpg,z,9\n")
    desk("classify", "m.csv", *CLASSIFY, "-o", out)
    desk.correct(out, {"id": "2", "label": "cat"}, {"id": "3", "label": "dog"})
    (far := desk.folder / "far/away").mkdir(parents=True)
    shutil.copy(out, far)
    monkeypatch.chdir("pets")
    result = desk.folder / out if has_journal else far / out
    done = desk(
        "caption", result, "--where", "label = 'cat'", "--prompt", "A {label}, {input_label}.", "-o", NEXT
    )
    first, second = desk.rows(NEXT)
    assert (done.code, first["id"], first["source"]) == (0, "1", str(desk.folder / "pets/a.jpg"))
    assert (second["caption"], second["page"], second["input_corrected"]) == ("dog A cat, y.", "8", True)
    assert not {"corrected", "input_source", "input_id"} & second.keys()


def test_a_column_that_clashes_takes_a_prefix_and_is_no_truth(desk, pets):
    desk("classify", "pets", *CLASSIFY, "-o", "first.jsonl")
    desk("classify", "first.jsonl", "--labels", "dog,owl", "--prompt", "What?", "-o", NEXT)
    assert desk.column(NEXT, "input_label") == ["cat", "dog", "cat"]
    assert "cat" not in desk.column(NEXT, "label")
    assert desk("export", NEXT, "--to", "imagefolder", "-o", "set").code == 0
    (listed,) = Path("set").rglob("metadata.jsonl")
    assert desk.column(listed, "label") == desk.column(NEXT, "label")


def test_a_failed_row_is_tried_unless_the_prompt_needs_its_result(desk, pets):
    desk.write("pets/b.jpg", "decode")
    desk.write("m.jsonl", '{"image": "pets/a.jpg"}\n{"image": "pets/b.jpg"}\n{"image": \n')
    desk("caption", "m.jsonl", "-o", "first.jsonl")
    desk.write("pets/b.jpg", "dog")
    desk("caption", "first.jsonl", "-o", NEXT)
    assert desk.column(NEXT, "caption") == ["cat", "dog", None]
    assert "m.jsonl, line 3: not valid JSON" in desk.rows(NEXT)[2]["error"]
    assert desk("caption", "first.jsonl", "--where", "error IS NULL").ran == ["pets/a.jpg"]
    again = "caption", "first.jsonl", "--prompt", "Is it {caption}?", "-o", "asked.jsonl"
    desk(*again)
    assert "It has no caption, as it failed in the earlier run" in desk.rows("asked.jsonl")[1]["error"]
    desk("caption", "m.jsonl", "-o", "first.jsonl")
    desk(*again)
    assert desk.column("asked.jsonl", "caption") == ["cat Is it cat?", "dog Is it dog?", None]


def test_each_page_keeps_its_own_result_and_correction(desk, out):
    document("scan.tif", ["cat", "dog", "cat cat", "dog dog"])
    desk("caption", "scan.tif", "--pages", "-o", out)

    def run(where, *flags):
        done = desk("caption", out, "--where", where, "-o", NEXT, *flags)
        return len(done.ran), [(row["page"], row["caption"]) for row in desk.rows(NEXT)]

    assert run("caption LIKE 'dog%'") == (2, [(2, "dog"), (4, "dog dog")])
    assert desk("export", NEXT, "--to", "csv", "-o", "sheet.csv").code == 0
    Path("sheet.csv").write_text(Path("sheet.csv").read_text().replace(",4,dog dog", ",4,Mine."))
    assert desk("correct", NEXT, "sheet.csv").code == 0
    assert run("page = 3", "--prune") == (1, [(2, "dog"), (3, "cat cat"), (4, "Mine.")])
    assert run("page > 2", "--overwrite") == (2, [(3, "cat cat"), (4, "Mine.")])
    assert desk("export", NEXT, "--to", "sidecar", "-o", "set").code == 0
    assert Path("set/scan_p0004.txt").read_text() == "Mine.\n"


def test_a_page_that_a_later_search_lacks_is_kept_and_lends_no_other_its_result(desk):
    document("scan.tif", ["cat", "dog"])
    for page in (1, 2):
        hit = {
            "query": "q",
            "id": "scan.tif",
            "source": str(desk.folder / "scan.tif"),
            "score": 1,
            "page": page,
        }
        desk("caption", desk.manifest("hits.jsonl", [hit]), "-o", NEXT)
    assert [(row["page"], row["caption"]) for row in desk.rows(NEXT)] == [(2, "dog"), (1, "cat")]


def test_a_job_sees_the_page_of_a_row_that_can_go_to_another_process(desk):
    document("scan.tif", ["cat", "dog"])
    desk("caption", "scan.tif", "--pages", "-o", "first.jsonl")
    desk.write("job.toml", '[[step]]\ntask = "caption"\nwhen = "page = 2"\nprompt = "{page}: {caption}"\n')
    assert desk("run", "job.toml", "first.jsonl", "-o", NEXT).code == 0
    assert desk.column(NEXT, "caption") == [None, "dog 2: dog"]
    with open_inputs(["first.jsonl"], InputOptions()) as dataset:
        assert [pickle.loads(pickle.dumps(row)).cell("page") for row in dataset] == [1, 2]


def test_a_segment_stays_one_and_may_be_cut_finer(desk, out):
    desk.write("clip.mp4", "cat")
    desk("caption", "clip.mp4", "--segment", 2, "-o", out)
    for flags, spans in (([], [(2, 4)]), (["--segment", 1], [(2, 3), (3, 4)])):
        rows = list(map(json.loads, desk("embed", out, "--where", "end > 2", *flags).out.splitlines()))
        assert [(row["start"], row["end"]) for row in rows] == spans
        assert all(row["start"] <= time < row["end"] for row in rows for time in row["frame_times"])


def test_a_row_keeps_all_its_images_or_none(desk, pets):
    rows = [{"images": ["../pets/a.jpg", "../pets/b.jpg"]}, {"prompt": "Only text"}]
    desk("caption", desk.manifest("lists/m.jsonl", rows), "-o", "first.jsonl")
    assert desk("caption", "first.jsonl", "-o", NEXT).code == 0
    assert desk.column(NEXT, "caption") == desk.column("first.jsonl", "caption") == ["cat dog", "Only text"]


def test_inline_media_is_found_again(desk):
    Path("parts").mkdir()
    for number, texts in enumerate([["a", "b"], ["c", "d"]]):
        images = [{"bytes": echo_model.photo(text), "path": None} for text in texts]
        pq.write_table(pa.table({"image": images}), f"parts/{number}.parquet")
    with tarfile.open("shard.tar", "w") as shard:
        (member := tarfile.TarInfo("x.jpg")).size = len(data := echo_model.photo("e"))
        shard.addfile(member, io.BytesIO(data))
    desk("caption", "parts", "shard.tar", "-o", "first.jsonl")
    assert desk("caption", "first.jsonl", "--where", "caption > 'a'", "-o", NEXT).code == 0
    assert desk.column(NEXT, "caption") == list("bcde")
    Path("shard.tar").unlink()
    desk("caption", "first.jsonl", "-o", NEXT)
    assert desk.column(NEXT, "caption") == list("abcde")


def test_root_says_where_the_files_have_moved(desk, pets):
    desk("caption", "pets", "-o", "first.jsonl")
    Path("pets").rename("moved")
    assert desk("caption", "first.jsonl").code == 3
    assert desk("caption", "first.jsonl", "--root", "moved", "-o", NEXT).code == 0


def test_commands_chain_through_a_pipe_and_a_sheet(desk, pets):
    first = desk("classify", "pets", *CLASSIFY, "-o", "first.jsonl")
    piped = desk.start("caption", "-", "--where", "scores.dog > 0.5", stdin=-1)
    assert json.loads(piped.communicate(Path("first.jsonl").read_bytes())[0])["caption"] == "dog"
    desk("export", "first.jsonl", "--to", "csv", "-o", "sheet.csv")
    assert (first.code, desk("caption", "sheet.csv", "--where", "label = 'dog'").ran) == (0, ["b.jpg"])


def test_a_manifest_with_a_source_column_is_no_result(desk, pets):
    desk.write("m.csv", "id,source,group,score,image\n1,flickr,2,3,pets/a.jpg\n")
    assert json.loads(desk("caption", "m.csv").out)["input_source"] == "flickr"


@pytest.mark.parametrize(
    "form", [iter, list, lambda results: results.to_arrow(), lambda results: results.to_pandas()]
)
def test_python_takes_results_in_any_form(desk, pets, form):
    document("pets/scan.tif", ["cat", "dog"])
    with vlmbatch.Model() as model:
        first = form(model.classify("pets", ["cat", "dog"], prompt="What?", pages=True))
        results = model.caption(first, "A {label}.", where="scores.dog > 0.5")
        table = results.to_arrow().select(["id", "page", "caption", "input_label"])
    assert [tuple(row.values()) for row in table.to_pylist()] == [
        ("b.jpg", None, "dog A dog.", "dog"),
        ("scan.tif", 2, "dog A dog.", "dog"),
    ]


def test_a_sheet_gives_back_the_ids_and_cells_that_it_kept_from_running_as_formulas(desk):
    desk.write("pets/-1.jpg", "=cat")
    desk("caption", "pets", "-o", "first.jsonl")
    desk("export", "first.jsonl", "--to", "csv", "-o", "sheet.csv")
    assert "'-1.jpg" in Path("sheet.csv").read_text()
    assert json.loads(desk("inspect", "sheet.csv", "--where", "caption = '=cat'").out)["id"] == "-1.jpg"


def test_messages_tell_pages_from_their_files(desk):
    document("scan.tif", ["cat", "dog"])
    assert "1 input (2 pages) run" in desk("inspect", "scan.tif", "--pages", "-o", NEXT).err
    done = desk("export", NEXT, "--to", "sidecar", "--template", "{place}", "-o", "set")
    assert "no text: scan.tif, page 1; scan.tif, page 2" in done.err
