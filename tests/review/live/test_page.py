"""Editing in the review page, in a real browser."""

import json
import os
import signal

import pytest
from PIL import Image
from review.browsing import CARDS, card, drag, press, saved, until
from review.samples import FAILED, SIZE, box, export, journaled, photo, row, save, scored, video

from vlmbatch.store import open_results

long = pytest.mark.long
each_page = pytest.mark.parametrize("page_of", ["look", pytest.param("review", marks=long)])
OUT = "out.jsonl"
CLASSIFY = {"task": "classify", "result": "label", "labels": ["cat", "dog", "fox"]}
LOCALIZE = {"task": "localize", "result": "boxes", "queries": ["cat", "dog"]}


def column(path, name):
    return [each.get(name) for each in open_results(path).rows()]


def caption(page, id, text):
    """Types a caption, and closes the large view."""
    page.click(card(id))
    page.get_by_label("Caption").fill(text)
    page.click("#close")
    return saved(page)


def labelled(id, label, score=0.6):
    return row(None, id, label=label, score=score, scores=scored(**{"fox": 1 - score, label: score}))


@pytest.fixture
def captioned(desk):
    desk.photos(3)
    desk("caption", "photos", "-o", OUT)
    return desk


@long
def test_two_tabs_never_overwrite_each_other(captioned, serve, tab):
    one, other = (tab(address, number) for address in [serve(OUT)] for number in (0, 1))
    for text in ("first", "second"):
        assert caption(one, "00.jpg", text) == "✓ Saved" and captioned.column(OUT, "caption")[0] == text
    other.route("**/state", lambda route: route.abort())  # so that it stays behind
    other.evaluate("refresh()")
    other.click(card("00.jpg"))
    caption(one, "00.jpg", "third")
    other.get_by_label("Caption").fill("mine")
    other.click("#next-row")
    assert saved(other) == "1 edit not saved" and captioned.column(OUT, "caption")[0] == "third"
    assert 'is now "third"' in other.text_content(".notice") and "Yours: mine" in other.text_content(
        ".notice"
    )
    other.get_by_text("Keep mine").click()
    assert saved(other) == "✓ Saved" and captioned.column(OUT, "caption")[0] == "mine"
    other.unroute("**/state")
    one.click("#undo")
    assert saved(one) == "1 edit not saved" and captioned.column(OUT, "caption")[0] == "mine"
    assert "mine" in one.text_content(card("00.jpg"))


@long
@pytest.mark.parametrize("has_journal", [True, False])
def test_yesterdays_corrections_can_be_undone_and_redone(captioned, review, has_journal):
    if not has_journal:
        os.unlink(f"{OUT}.journal")
    captioned.correct(OUT, {"id": "01.jpg", "caption": "Monday"})
    caption(review(OUT), "01.jpg", "Tuesday")
    page = review(OUT)
    steps = ["Monday", "photo 1"] if has_journal else ["photo 1"]
    for expected in steps:
        page.click("#undo-row" if page.is_visible("#detail") else "#undo")
        saved(page)
        assert captioned.column(OUT, "caption")[1] == page.get_by_label("Caption").input_value() == expected
    assert captioned.column(OUT, "corrected") == [False] * 3
    page.reload()
    for expected in [*steps[-2::-1], "Tuesday"]:
        page.click("#redo-row")
        saved(page)
        assert captioned.column(OUT, "caption")[1] == page.get_by_label("Caption").input_value() == expected
    page.click("#withdraw")
    saved(page)
    assert captioned.column(OUT, "caption")[1] == "photo 1"


@long
def test_the_page_shows_what_the_results_hold(desk, review):
    desk.photos(2)
    classify = "classify", "photos", "--prompt", "What?", "-o", OUT
    desk(*classify, "--labels", "photo 0,photo 1,cat")
    page = review(OUT)
    labels = """[...document.querySelectorAll(".card")].map(({ ariaLabel, textContent, lastChild }) =>
        [ariaLabel, [...lastChild.querySelectorAll(".tag")].at(-1).textContent, /corrected/.test(textContent)]
    ).sort()"""
    press(page, "a", "l", "c", "Enter")
    until(page, labels, [["00.jpg", "cat", True], ["01.jpg", "cat", True]])
    desk.correct(OUT, {"id": "00.jpg", "corrected": False})
    until(page, labels, [["00.jpg", "photo 0", False], ["01.jpg", "cat", True]])
    desk.write("photos/01.jpg", "photo 0")
    page.reload()
    page.click(card("01.jpg"))
    assert (
        "file changed after the run" in page.text_content("#row") and page.locator("#row select").count() == 0
    )
    desk(*classify, "--labels", "photo 0,photo 1,cat")
    until(page, labels, [["00.jpg", "photo 0", False], ["01.jpg", "photo 0", False]])
    page.get_by_label("Label", exact=True).last.select_option("cat")
    assert saved(page) == "✓ Saved"
    page.route("**/state", lambda route: route.abort())  # it would close the row in the moment without rows
    desk(*classify, "--labels", "photo 0,dog", "--overwrite")
    page.unroute("**/state")
    until(
        page, "[...document.querySelectorAll('#row option')].map(({value}) => value)", ["", "dog", "photo 0"]
    )
    until(page, labels, [["00.jpg", "photo 0", False], ["01.jpg", "photo 0", False]])


@long
def test_an_edit_does_not_land_on_a_photo_that_replaced_the_one_on_screen(captioned, review):
    page = review(OUT)
    page.route("**/state", lambda route: route.abort())
    for name, change, expected in (
        ("00.jpg", captioned.star, "Mine"),
        ("01.jpg", lambda name: captioned.write(name, "new"), "new"),
    ):
        page.click(card(name))
        change(f"photos/{name}")
        captioned("caption", "photos", "-o", OUT)
        page.get_by_label("Caption").fill("Mine")
        page.click("#close")
        saved(page)
        assert {each["id"]: each["caption"] for each in captioned.rows(OUT)}[name] == expected
    assert "another picture" in page.text_content(".notice")


def test_typed_fields_have_controls_that_suit_them(review, tmp_path):
    fields = {
        "price": {"type": "number"},
        "count": {"type": "integer", "maximum": 9},
        "new": {"type": "boolean"},
        "size": {"enum": ["small", "large"]},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "shop": {"type": "object", "properties": {"name": {"type": "string"}}},
    }
    data = {
        "price": 9.99,
        "count": 1,
        "new": True,
        "size": "small",
        "day": "2020-01-02",
        "tags": ["a"],
        "shop": {"name": "x"},
    }
    step = {"task": "ask", "result": "data", "schema": {"type": "object", "properties": fields}}
    out = journaled(tmp_path / "r.parquet", [row(None, "a", data=data), row(None, "b", **FAILED)], plain=step)
    page = review(out)

    def enter(name, text):
        page.get_by_label(name, exact=True).fill(text)
        press(page, "Tab")
        return saved(page), column(out, "data")[0][name.partition(".")[0]]

    page.click(card("a"))
    page.get_by_label("price").click()
    press(page, "End", *["Backspace"] * 4, "Enter")
    assert (saved(page), column(out, "data")[0]["price"]) == ("✓ Saved", None)
    assert enter("price", "12,50") == ("✓ Saved", 12.5)
    for text, words in {
        "two": "must be a whole number",
        "2.5": "must be a whole number",
        "10": "maximum of 9",
    }.items():
        assert enter("count", text) == ("1 edit not saved", 1) and words in page.text_content(".notice")
    assert enter("count", "2") == ("✓ Saved", 2)
    assert page.get_by_label("size").locator("option").all_text_contents() == ["(empty)", "small", "large"]
    page.get_by_label("size").select_option("large")
    page.get_by_label("new", exact=True).focus()
    page.keyboard.type("no")
    enter("tags", "a\nb, c\n")
    enter("shop.name", "y")
    page.get_by_label("day").fill("2021-03-04")
    page.click("#next-row")
    page.get_by_label("count").fill("3")
    page.click("#close")
    saved(page)
    first, second = column(out, "data")
    assert first == {
        "price": 12.5,
        "count": 2,
        "new": False,
        "size": "large",
        "day": "2021-03-04",
        "tags": ["a", "b, c"],
        "shop": {"name": "y"},
    }
    assert second == dict.fromkeys(data) | {"count": 3} and column(out, "error") == [None, None]


@long
def test_many_cards_are_relabelled_or_accepted_and_the_next_page_skips_none(review, tmp_path):
    out = journaled(tmp_path / "r.jsonl", [labelled(f"{n:02}", "cat") for n in range(63)], plain=CLASSIFY)
    page = review(out)
    page.select_option("#status", "not reviewed")
    page.click(f"{card('01')} .select")
    page.click(card("03"), modifiers=["Shift"])
    page.select_option("#relabel", "dog")
    page.click("#apply")
    saved(page)
    assert column(out, "label")[:5] == ["cat", "dog", "dog", "dog", "cat"]
    assert page.locator(".histogram button").all_text_contents() == ["cat60", "dog3"]
    press(page, "a", "r")
    saved(page)
    assert column(out, "corrected") == [True] * 60 + [False] * 3
    press(page, "]")
    until(page, CARDS, ["60", "61", "62"])
    page.click("#undo")
    assert saved(page) == "✓ Undone: 57 rows" and sum(column(out, "corrected")) == 3


@long
def test_accepting_keeps_the_boxes_that_the_slider_leaves(review, tmp_path):
    boxes = [box("cat", score=0.9), box("dog", (100, 50, 150, 90), 0.2), box("dog", (70, 60, 90, 90), 0.1)]
    out = journaled(
        tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), boxes=boxes, **SIZE)], plain=LOCALIZE
    )
    page = review(out)
    page.click(".card")
    drag(page, (80, 75), (80, 70))
    saved(page)
    page.locator("#row .score").fill("50")
    assert page.locator("#row .box").count() == page.locator(".card .box").count() == 2
    assert page.text_content("#right") == "✓ Accept, and delete 1 hidden box"
    page.click("#right")
    assert "Hidden boxes deleted" in saved(page) and page.text_content("#right") == "✓ Accept"
    assert [one["score"] for one in column(out, "boxes")[0]] == [0.9, 0.1]
    press(page, "Control+z")
    saved(page)
    assert [one["score"] for one in column(out, "boxes")[0]] == [0.9, 0.2, 0.1]
    press(page, "Escape", "a")
    assert page.text_content("#accept") == "✓ Accept, and delete 1 hidden box"


@long
def test_a_row_that_failed_without_a_size_takes_boxes(review, tmp_path):
    rows = [row(photo(tmp_path / "a.jpg"), boxes=[], **SIZE), row(photo(tmp_path / "b.jpg", 6), **FAILED)]
    page = review(out := journaled(tmp_path / "r.jsonl", rows, plain=LOCALIZE))
    page.click(card("b.jpg"))
    drag(page, (20, 10), (60, 40))
    assert saved(page) == "✓ Saved" and page.locator("#row .box").count() == 1
    export(out, "yolo", tmp_path / "yolo")
    (labels,) = (tmp_path / "yolo").rglob("b.txt")
    assert list(map(float, labels.read_text().split())) == pytest.approx(
        [0, 0.25, 0.25, 0.25, 0.3], abs=0.005
    )


@long
def test_a_finger_draws_and_moves_boxes_on_a_picture_that_stays_under_it(review, tmp_path):
    boxes = [box("cat", (100, 50, 150, 90), 0.9), *(box("dog", (n, 80, n + 4, 90), 0.5) for n in range(12))]
    rows = [row(photo(tmp_path / "a.jpg"), boxes=boxes[::-1], **SIZE)]
    page = review(out := journaled(tmp_path / "r.jsonl", rows, plain=LOCALIZE))
    page.set_viewport_size({"width": 360, "height": 640})
    page.click(".card")
    frame, screen = page.locator("#row .frame").bounding_box(), page.context.new_cdp_session(page)
    scale = frame["width"] / 160
    for path in ([(20, 10), (40, 30), (60, 40)], [(125, 70), (120, 60), (115, 50)]):
        for kind, (x, y) in zip(("touchStart", "touchMove", "touchMove"), path, strict=True):
            point = {"x": frame["x"] + x * scale, "y": frame["y"] + y * scale}
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert saved(page) == "✓ Saved" and page.locator("#row .frame").bounding_box() == frame
    corners = [one[name] for one in column(out, "boxes")[0][-2:] for name in ("x1", "y1", "x2", "y2")]
    assert corners == pytest.approx([90, 30, 140, 70, 20, 10, 60, 40], abs=0.5)


@each_page
def test_all_frames_with_boxes_can_be_seen(request, page_of, tmp_path):
    times = [n * 0.4 for n in range(8)]
    clip = row(
        video(tmp_path / "v.mp4"), boxes=[box(f"at {n}", time=at) for n, at in enumerate(times)], **SIZE
    )
    page = request.getfixturevalue(page_of)([clip | {"start": 0.0, "end": 4.0, "frame_times": [*times, 3.6]}])
    page.click(".card")
    assert page.locator("#row .box").all_text_contents() == [f"at {n}" for n in range(8)]
    last = page.locator("#row .frame").last
    last.scroll_into_view_if_needed()
    assert last.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 160
    if page_of == "review":  # on the frame in which the model found nothing
        last.drag_to(last, source_position={"x": 20, "y": 20}, target_position={"x": 90, "y": 90})
        saved(page)
        page.locator("#row .stage").nth(1).press("n")
        saved(page)
        assert [one["time"] for one in column(tmp_path / "r.jsonl", "boxes")[0][-2:]] == [3.6, 0.4]


@long
def test_a_keeper_is_chosen_from_the_cards_alone(review, tmp_path):
    def copy(name, group, keep, side, size):
        os.utime(photo(tmp_path / name), (86400 * size, 86400 * size))
        facts = {"group": group, "score": 0.9, "keep": keep, "width": side, "height": side, "bytes": size}
        return {"id": os.path.basename(name), "source": str(tmp_path / name)} | facts

    rows = [
        copy("photos/a.jpg", 1, True, 800, 9000),
        copy("backup/old/a.jpg", 1, False, 400, 800),
        copy("backup/x.jpg", 1, False, 400, 900),
    ]
    out = save(
        tmp_path / "r.jsonl",
        [*rows, copy("photos/b.jpg", 2, True, 9, 9), copy("backup/b.jpg", 2, False, 9, 9)],
    )
    page = review(out)
    page.fill("#search", "x.jpg")
    until(page, CARDS, ["a.jpg", "a.jpg", "x.jpg"])
    facts = [
        [
            text.partition(" ")[0] if at == 2 else text
            for at, text in enumerate(each.locator("dd").all_text_contents())
        ]
        for each in page.locator(".card").all()
    ]
    assert [each[:2] + each[3:] for each in facts] == [
        ["800 × 800 most", "9 kB largest", "…/photos/"],
        ["400 × 400", "800 bytes", "…/backup/old/"],
        ["400 × 400", "900 bytes", "…/backup/"],
    ]
    assert facts[0][2].startswith("1994-08-2") and "failed" not in page.text_content("#totals")

    def kept():
        saved(page)
        found = list(open_results(out).rows())
        assert [each["keep"] for each in found] == [True, False, False, True, False]  # it stands first
        return os.path.relpath(found[0]["source"], tmp_path)

    page.locator(card("x.jpg")).get_by_text("Keep this one").click()
    assert kept() == "backup/x.jpg"
    page.locator(".card").filter(has_text="backup/old").press("k")
    assert kept() == "backup/old/a.jpg"
    for expected in ("backup/x.jpg", "photos/a.jpg"):
        page.click("#undo")
        assert kept() == expected
    assert not any(column(out, "corrected"))


@each_page
def test_two_steps_stand_side_by_side_with_the_rows_where_they_differ_first(request, page_of, tmp_path):
    pairs = {"same": ("cat", "Cat."), "skipped": ("cat", None), "other": ("cat", "A dog.")}
    rows = [row(None, id, quick=quick, slow=slow, boxes=[]) for id, (quick, slow) in pairs.items()]
    steps = {"quick": CLASSIFY, "slow": {"task": "caption", "result": "caption"}}
    page = request.getfixturevalue(page_of)(journaled(tmp_path / "r.jsonl", rows, **steps))
    page.select_option("#compare", label="quick and slow (1 differ)")
    until(page, CARDS, ["other", "same", "skipped"])
    left, right = (each.bounding_box() for each in page.locator(f"{card('other')} section").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


@long
def test_each_step_of_a_job_is_edited_and_rows_that_share_a_photo_are_told_apart(review, tmp_path):
    answers = [{"question": question, "answer": "A", "finish_reason": "stop"} for question in ("Q", "R")]
    columns = {"kind": "cat", "kind_scores": scored(cat=0.6, dog=0.4), "alt": "A cat.", "ask": answers}
    columns |= {"tags": ["cat"], "tags_label": "cat", "tags_scores": scored(cat=0.9, fox=0.1)}
    steps = {"kind": CLASSIFY, "alt": {"task": "caption", "result": "caption"}}
    steps |= {"ask": {"task": "ask", "result": "answers"}, "tags": CLASSIFY | {"result": "labels"}}
    out = journaled(tmp_path / "r.parquet", [row(photo(tmp_path / "a.jpg"), **columns)] * 2, **steps)
    page = review(out)
    page.locator(".card").last.click()
    for label in ("dog", "fox"):
        page.click(f"#row button[value={label}]")
    page.locator("#row button[value=cat]").last.click()
    page.get_by_label("R", exact=True).fill("B")
    page.click("#right")
    saved(page)
    assert [column(out, name) for name in ("kind", "tags", "corrected")] == [
        ["cat", "dog"],
        [["cat"], ["fox"]],
        [False, True],
    ]
    assert [one["answer"] for one in column(out, "ask")[1]] == ["A", "B"]
    assert set(json.loads(column(out, "original")[1])) >= set(steps)


@long
def test_it_works_at_a_phones_width(review, tmp_path):
    rows = [row(photo(tmp_path / f"{n}.jpg"), boxes=[box("cat", score=0.9)], **SIZE) for n in range(2)]
    page = review(out := journaled(tmp_path / "r.jsonl", rows, plain=LOCALIZE))
    page.set_viewport_size({"width": 360, "height": 640})
    outside = """[...document.querySelectorAll("button, select, input")]
        .filter((each) => each.checkVisibility() && each.getBoundingClientRect().right > 360).length"""
    page.click("#select-all")
    assert page.evaluate(f"[document.documentElement.scrollWidth, {outside}]") == [360, 0]
    page.click("#select-none")
    page.click(".card")
    drag(page, (100, 50), (150, 90))
    assert saved(page) == "✓ Saved" and len(column(out, "boxes")[0]) == 2 and page.evaluate(outside) == 0


@long
def test_an_edit_that_the_server_did_not_get_stays_in_sight(captioned, serve, review):
    page = review(OUT)
    serve.stop()
    assert caption(page, "00.jpg", "Long work") == "1 edit not saved"
    assert "server has stopped" in page.text_content(".notice") and "Long work" in page.text_content(
        ".notice"
    )


def start_server(desk, out):
    process = desk.start("review", out, "--no-browser")
    return process, process.stdout.readline().decode().strip()


@long
def test_an_edit_outlasts_a_kill_before_the_file_is_written(desk, tab, out):
    desk.write("m.csv", "id,image,note\n" + "".join(f"{n},a.jpg,{'x' * 30_000}\n" for n in range(400)))
    desk.write("a.jpg", "photo")
    desk("caption", "m.csv", "-o", out)
    process, address = start_server(desk, out)
    assert caption(tab(address), "1", "Mended.") == "✓ Saved"
    process.kill()
    process.wait()
    assert desk.column(out, "caption")[1] == "photo"  # so this test is about a file that is behind
    assert desk("export", out, "--to", "csv", "--columns", "caption").out.split()[1:3] == ["photo", "Mended."]
    process, address = start_server(desk, out)
    assert "Mended." in tab(address).text_content(card("1"))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0 and desk.column(out, "caption")[1] == "Mended."


@long
def test_two_tabs_edit_while_a_run_adds_rows(desk, tab):
    out = "out.parquet"
    ids = desk.photos(20)
    pace = {"ECHO_SECONDS": "0.3", "ECHO_HOLD_AT": "photo 9"}
    run = desk.start("caption", "photos", "-o", out, "--batch-size", 1, env=pace)
    desk.wait_until(lambda: desk.events("row"))
    _, address = start_server(desk, out)
    tabs, overlapped = [tab(address, number) for number in (0, 1)], 0
    for number, id in enumerate(ids[::3]):  # each waits for its card to appear
        assert caption(tabs[number % 2], id, f"edit {id}") == "✓ Saved"
        overlapped += run.poll() is None
        if number == 1:  # however slowly the tabs opened, the later rows come while they are open
            (desk.folder / "echo.log.released").touch()
    assert run.wait() == 0 and overlapped >= 2
    expected = [f"photo {n}" if n % 3 else f"edit {id}" for n, id in enumerate(ids)]
    for page in tabs:
        until(page, "[...document.querySelectorAll('.card .text')].map((each) => each.textContent)", expected)
    desk.wait_until(lambda: desk.column(out, "caption") == expected)


@each_page
def test_lines_are_drawn_on_the_picture_and_lead_to_their_text(request, page_of, tmp_path):
    Image.new("RGB", (160, 100), "white").save(tmp_path / "a.png")
    corners = {"Milk 1.20": (10, 10, 90, 30), "Tota1 1.20": (10, 50, 120, 70)}
    lines = [
        {"text": text} | {name: box("", at)[name] for name in ("x1", "y1", "x2", "y2")} | {"score": 0.9}
        for text, at in corners.items()
    ]
    rows = [row(tmp_path / "a.png", text="\n".join(corners), lines=lines, **SIZE)]
    page = request.getfixturevalue(page_of)(
        out := journaled(tmp_path / "r.jsonl", rows, plain={"task": "ocr", "result": "text"})
    )
    assert page.locator(".card .line").count() == 2
    page.click(".card")
    frame, line = page.locator("#row .frame").bounding_box(), page.locator("#row .line").last
    place = [(line.bounding_box()[axis] - frame[axis]) * 160 / frame["width"] for axis in "xy"]
    assert place == pytest.approx([10, 50], abs=0.5)
    line.click()
    assert page.evaluate("String(getSelection())") == "Tota1 1.20"
    if page_of == "review":
        page.keyboard.type("Total 1.20")
        assert saved(page) == "✓ Saved" and column(out, "text") == ["Milk 1.20\nTotal 1.20"]


@each_page
def test_a_result_for_each_box_stays_with_its_box(request, page_of, tmp_path):
    boxes = [box("animal", score=0.9), box("animal", (100, 50, 150, 90), 0.8)]
    columns = {
        "found": boxes,
        "found_width": 160,
        "found_height": 100,
        "kind": ["cat", "dog"],
        "kind_score": [0.7, 0.6],
    }
    steps = {"found": LOCALIZE, "kind": CLASSIFY | {"result": "each_label", "crops": "found"}}
    steps |= {"file": {"task": "inspect", "result": "facts"}}
    rows = [row(photo(tmp_path / "a.jpg"), **columns, file_bytes=1234, file_place="Oslo", file_sharpness=0.5)]
    page = request.getfixturevalue(page_of)(out := journaled(tmp_path / "r.jsonl", rows, **steps))
    assert page.locator(".card .pairs > *").all_text_contents() == [
        "animal 1 · 70%",
        "cat",
        "animal 2 · 60%",
        "dog",
    ]
    assert "1,234 bytes; Oslo" in page.text_content(".card")
    page.click(".card")
    assert page.locator("#row .box").all_text_contents() == ["animal: dog 80%", "animal: cat 90%"]
    if page_of == "review":
        page.get_by_label("kind 2").select_option("fox")
        page.get_by_label("Delete box 1").click()
        assert saved(page) == "✓ Saved" and column(out, "kind") == [["fox"]]
        assert page.get_by_label("kind 1").input_value() == "fox"
