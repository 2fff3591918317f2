"""Correcting rows in the page."""

import json

from review.samples import FAILED, SIZE, box, job, photo, row, save, scored


def saved(page, action=None):
    with page.expect_download() as download:
        action() if action else page.click("#save")
    assert download.value.suggested_filename == "r-corrections.jsonl"
    return [json.loads(line) for line in download.value.path().read_text().split("\n")[:-1]]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_keyboard_alone_corrects_marks_undoes_and_saves(review, tmp_path):
    rows = [
        row(photo(tmp_path / "a.jpg"), caption="A cat"),
        row(tmp_path / "v.mp4", caption="A clip", start=0.0, end=2.0),
        row(tmp_path / "d.pdf", caption="A page", page=2),
        row("https://example.invalid/a.jpg?token=1", "url", **FAILED),
        row(None, "undone", caption="As it was"),
    ]
    page = review(rows, no_remote=True)
    while not page.evaluate("document.activeElement.matches('.card')"):
        press(page, "Tab")
    press(page, "Enter", "e")
    page.keyboard.type(" <b>rests</b>")
    press(page, "Escape", "ArrowRight", "r", "ArrowRight", "r", "ArrowRight", "e", "x", "Escape")
    press(page, "ArrowRight", "e", "x", "Escape", "u", "Escape")
    page.wait_for_function("!location.hash")
    page.reload()
    assert page.locator(".card p.text").first.text_content() == "A cat <b>rests</b>"
    lines = saved(page, lambda: press(page, "s"))
    assert [line.pop("seen")["values"]["caption"] for line in lines] == [
        ["A cat"],
        ["A clip"],
        ["A page"],
        [None],
    ]
    assert lines == [
        {"id": "a.jpg", "source": rows[0]["source"], "caption": "A cat <b>rests</b>"},
        {"id": "v.mp4", "source": rows[1]["source"], "start": 0, "caption": "A clip", "corrected": True},
        {"id": "d.pdf", "source": rows[2]["source"], "page": 2, "caption": "A page", "corrected": True},
        {"id": "url", "caption": "x"},
    ]
    assert f"vlmbatch correct {tmp_path}/r.jsonl r-corrections.jsonl" in page.text_content("#edits")
    page.select_option("#status", "edited here")
    assert page.text_content("#count") == "4 of 5 rows"


def test_the_mouse_corrects_each_step_of_a_job(review, tmp_path):
    boxes = [box("mug", (20.25, 10, 60, 40), 0.9), box("mug", (90, 50, 150, 90), 0.2)]
    columns = {
        "kind": "mug",
        "kind_scores": scored(mug=0.6, bag=0.4),
        "alt": "A mug.",
        "info": {"n": 1, "is": "a"},
    }
    columns |= {
        "tags": ["red"],
        "tags_scores": scored(red=0.9, new=0.1),
        "ask": [{"question": "Q", "answer": "A"}],
    }
    columns |= {"where": boxes, "where_width": 160, "where_height": 100}
    steps = {"kind": {"task": "classify", "labels": ["mug", "bag", "hat"]}, "alt": "caption"}
    steps |= {"info": {"task": "ask", "result": "data"}, "tags": {"task": "classify", "multi_label": True}}
    steps |= {"ask": "ask", "where": "localize"}
    rows = [row(photo(tmp_path / name), **columns) for name in ("a.jpg", "b.jpg")]
    page = review(job(tmp_path / "r.parquet", rows, **steps))
    assert page.locator(".card").first.locator("h4").all_text_contents() == list(steps)
    page.click("#row-0")
    page.click("#row button[value=bag]")
    page.click("#row button[value=new]")
    page.click("#row button[value=red]")
    page.get_by_label("n", exact=True).fill("2")
    page.get_by_label("n", exact=True).fill("two")
    page.get_by_label("Q", exact=True).fill("B")
    page.locator(".boxes input").last.uncheck()
    assert page.locator("#row .box").count() == 1
    page.click("#next-row")
    page.get_by_label("kind", exact=True).select_option("hat")
    page.click("#right")
    page.click("#close")
    first, second = ({key: line[key] for key in steps if key in line} for line in saved(page))
    assert first == {
        "kind": "bag",
        "tags": ["new"],
        "info": {"n": 2, "is": "a"},
        "ask": [{"question": "Q", "answer": "B"}],
        "where": boxes[:1],
    }
    assert second == {key: columns[key] for key in steps} | {"kind": "hat"}


def test_an_edit_is_forgotten_once_the_results_have_it(review, tmp_path):
    page = review([row(None, id, label="cat", scores=scored(cat=0.6, dog=0.4)) for id in "ab"])
    page.click("#row-0")
    for _ in range(2):
        page.click("#row button[value=dog]")
        press(page, "ArrowRight")
    applied = row(None, "a", label="dog", corrected=True, original='{"label": "cat"}')
    page = review([row(None, "new", label="cat"), applied, row(None, "b", label="cat")])
    assert saved(page) == [{"id": "b", "label": "dog", "seen": {"values": {"label": ["cat"]}}}]
    page.click("#row-1")
    assert "The model gave: cat" in page.text_content("#row")
    assert not review(save(tmp_path / "other.jsonl", [row(None, "b", label="cat")])).is_visible("#edits")


def test_rows_that_a_correction_could_not_tell_apart_cannot_be_edited(review, tmp_path):
    page = review([row(photo(tmp_path / "a.jpg"), boxes=[box(label)], **SIZE) for label in ("cat", "dog")])
    page.click("#row-0")
    assert page.is_disabled(".boxes input") and not page.is_visible("#right")
    assert "could not tell them apart" in page.text_content("#row")


def test_corrections_from_the_page_outlive_a_rerun_and_reach_the_exports(review, desk, out):
    desk.photos(3)
    desk("caption", "photos", "-o", out)
    desk("export", out, "--to", "sidecar")
    page = review(desk.folder / out)
    page.click("#row-0")
    page.get_by_label("Caption").fill("Mended.")
    page.click("#next-row")
    page.get_by_label("Caption").fill("=1+1, café")
    page.click("#close")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(desk.folder / "corrections.jsonl")
    assert desk("correct", out, "corrections.jsonl").code == 0
    desk.write("photos/03.jpg", "photo 3")
    assert desk("caption", "photos", "-o", out).ran == ["03.jpg"]
    assert desk("export", out, "--to", "sidecar").code == 0
    texts = [path.read_text() for path in sorted(desk.folder.glob("photos/*.txt"))]
    assert texts == ["Mended.\n", "=1+1, café\n", "photo 2\n", "photo 3\n"]
    page = review(desk.folder / out)
    page.select_option("#status", "corrected")
    assert page.locator(".card p.text").all_text_contents() == ["Mended.", "=1+1, café"]
    assert not page.is_visible("#edits")


def test_a_page_can_be_saved_again_and_its_files_go_only_to_the_picture_that_it_showed(review, desk):
    desk.photos(1)
    desk("caption", "photos", "-o", "r.jsonl")
    page = review(desk.folder / "r.jsonl")
    for text in ("first", "second"):
        page.click("#row-0")
        page.get_by_label("Caption").fill(text)
        page.click("#close")
        assert desk("correct", "r.jsonl", desk.manifest(f"{text}.jsonl", saved(page))).code == 0
        assert desk.column("r.jsonl", "caption") == [text]
    assert "conflict" in desk("correct", "r.jsonl", "first.jsonl").err
    desk.write("photos/00.jpg", "another")
    desk("caption", "photos", "-o", "r.jsonl")
    assert "is now another picture" in desk("correct", "r.jsonl", "second.jsonl").err
