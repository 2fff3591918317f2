"""The report in a real browser. The review page shares most of its script."""

import io
import itertools
import os
import re

import pytest
from PIL import Image
from review.samples import FAILED, RED, SIZE, box, photo, red_patch, row, save, video

MARKUP = '</script><!--<script><img src=x onerror="alert(1)"><b>&amp; /* script */ \u2028\\'


def ids(page):
    return page.locator(".card h3").all_text_contents()


def pictures(page):
    """The URL of each card's picture, once it has loaded."""
    return page.locator(".card img").evaluate_all(
        """images => Promise.all(images.map(image => {
            image.loading = "eager";
            return image.decode().then(() => image.src);
        }))"""
    )


def classified(id, label, score, **columns):
    other = "dog" if label == "cat" else "cat"
    scores = [{"label": label or "dog", "score": score}, {"label": other, "score": 1 - score}]
    return row(None, id, label=label, score=score, scores=scores, **columns)


def test_text_stays_text_everywhere(look, tmp_path):
    path = photo(tmp_path / "<img src=x onerror=alert(2)> #?%41.jpg")
    texts = {
        "caption": MARKUP,
        "answers": [{"question": MARKUP, "answer": MARKUP}],
        "data": {MARKUP: MARKUP},
        "input_label": MARKUP,
        MARKUP: MARKUP,
    }
    rows = [
        classified(MARKUP, MARKUP, 0.6, **texts) | {"source": str(path)},
        row(None, "x", error=MARKUP, error_kind=MARKUP, raw=MARKUP),
    ]
    page = look(rows, {"task": MARKUP, "model": MARKUP})
    assert ids(page) == [MARKUP, "x"]
    assert page.locator(".card p.text").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator("#matrix tbody th").text_content() == MARKUP
    page.locator(".card").first.click()
    assert page.locator("#detail a").text_content() == str(path)
    assert (
        page.locator("#detail img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 160
    )
    assert page.locator("b, img[src=x]").count() == 0


def test_shows_errors_videos_and_rows_without_a_picture(look, tmp_path):
    (tmp_path / "broken.jpg").write_text("no image")
    rows = [
        row(photo(tmp_path / "a.jpg"), caption="A patch.", finish_reason="repetition"),
        row(video(tmp_path / "v.mp4"), caption="A clip.", start=0.0, end=2.0, frame_times=[1.0]),
        row(tmp_path / "gone.jpg", caption="Since deleted."),
        row("https://example.invalid/a.jpg?token=secret", "url", caption="Remote."),
        row(None, "text", caption="No media."),
        row(tmp_path / "broken.jpg", error="It is damaged.", error_kind="decode"),
        row(photo(tmp_path / "b.jpg"), **FAILED),
    ]
    page = look(rows, no_remote=True)
    assert [url[:15] for url in pictures(page)] == ["data:image/jpeg"] * 3
    assert page.locator(".stage p").all_text_contents() == [
        "File not found",
        "Not read",
        "No image",
        "Could not be decoded",
    ]
    assert page.locator("figcaption").text_content() == "▶ 0–2 s"
    assert page.locator("#totals div").all_text_contents() == ["rows7", "failed2", "looped1"]
    assert "secret" not in (tmp_path / "my report.html").read_text()
    for status, expected in {
        "failed": ["broken.jpg", "b.jpg"],
        "error: decode": ["broken.jpg"],
        "looped": ["a.jpg"],
    }.items():
        page.select_option("#status", status)
        assert ids(page) == expected
    page.click("#clear")
    page.locator(".card").first.press("Enter")
    for each in rows:
        assert page.locator("#detail h3").text_content() == each["id"]
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Escape")
    assert not page.locator("#detail").is_visible()


@pytest.mark.parametrize("thumbnails", [1000, 0])
def test_boxes_lie_on_the_object(look, tmp_path, thumbnails):
    rows = [
        row(photo(tmp_path / name, turn), boxes=[box("patch")], **SIZE)
        for name, turn in (("a.jpg", 6), ("b.png", 3))
    ]
    if thumbnails:
        boxes = [box("patch", time=1.0), box("other", (90, 50, 150, 90), time=3.0)]
        rows.append(
            row(video(tmp_path / "v.mp4"), boxes=boxes, start=0.0, end=4.0, frame_times=[1.0, 3.0], **SIZE)
        )
    page = look(rows, thumbnails=thumbnails)
    assert len(pictures(page)) == len(rows)
    for frame in page.locator(".card .frame").all():
        outer, inner = frame.bounding_box(), frame.locator(".box").bounding_box()
        x, y, scale = inner["x"] - outer["x"], inner["y"] - outer["y"], 160 / outer["width"]
        assert [v * scale for v in (x, y, x + inner["width"], y + inner["height"])] == pytest.approx(
            RED, abs=1
        )
        seen = Image.open(io.BytesIO(frame.screenshot(style=".box, figcaption { display: none }")))
        assert red_patch(seen.resize((160, 100))) == RED
    if thumbnails:
        page.locator(".card").last.click()
        assert page.locator("#detail .box").all_text_contents() == ["patch", "other"]


def test_order_filters_search_histogram_and_matrix(look):
    rows = [
        classified("sure", "cat", 0.99, input_label="Cat", place="Café du Nord"),
        classified("mistaken", "cat", 0.7, input_label="dog", place="du Café"),
        classified("doubtful", None, 0.51, input_label="dog"),
        row(None, "failed", input_label="dog", **FAILED),
        classified("unknown", "dog", 0.8),
    ]
    page = look(rows)
    assert ids(page) == ["doubtful", "mistaken", "unknown", "sure", "failed"]
    assert page.locator(".card").nth(1).locator(".bar").all_text_contents() == ["cat70%", "dog30%"]
    assert page.locator(".histogram button").all_text_contents() == ["cat2", "dog1", "(no label)1"]
    assert page.locator("#matrix thead th").all_text_contents() == ["", "cat", "dog", "(no label)"]
    assert page.locator("#matrix tbody :is(th, td)").all_text_contents() == [
        "cat",
        "1",
        "",
        "",
        "dog",
        "1",
        "",
        "1",
    ]
    assert page.locator("#totals div").last.text_content() == "right, of 333.3%"
    page.get_by_title("dog taken for cat").click()
    assert ids(page) == ["mistaken"] and page.text_content("#count") == "1 of 5 rows"
    page.locator(".histogram button").first.click()
    page.select_option("#order", "input")
    assert ids(page) == ["sure", "mistaken"]
    page.click("#clear")
    for search, expected in {
        "CAFE\u0301 du": ["sure", "mistaken"],
        '"café du"': ["sure"],
        "broke": ["failed"],
        ".*": [],
    }.items():
        page.fill("#search", search)
        assert ids(page) == expected


def test_several_labels_are_counted_one_by_one(look):
    def tagged(id, cat, dog, truth):
        scores = [{"label": "cat", "score": cat}, {"label": "dog", "score": dog}]
        return row(
            None, id, labels=[s["label"] for s in scores if s["score"] > 0.5], scores=scores, tags=truth
        )

    page = look([tagged("a", 0.9, 0.8, "cat; dog"), tagged("b", 0.99, 0.45, "dog")], truth_column="Tags")
    assert ids(page) == ["b", "a"]
    assert page.locator("#totals div").last.text_content() == "right, of 250.0%"
    assert page.locator("#matrix tbody :is(th, td)").all_text_contents() == [
        "cat",
        "1",
        "",
        "1",
        "dog",
        "1",
        "1",
        "",
    ]


def test_an_empty_list_of_true_labels_is_a_truth(look):
    pairs = [([], []), (["cat"], []), ([], ["cat"]), (["cat"], ["CAT"]), (["cat"], None)]
    page = look([row(None, str(n), labels=given, input_labels=true) for n, (given, true) in enumerate(pairs)])
    for status, expected in {"right": ["0", "3"], "wrong": ["1", "2"]}.items():
        page.select_option("#status", status)
        assert ids(page) == expected


def test_a_matrix_cell_leads_to_its_rows_whatever_was_searched_for(look):
    page = look(
        [
            classified("a", "cat", 0.9, input_label="dog", note="the dog’s big bowl"),
            classified("b", "cat", 0.9),
        ]
    )
    for search, expected in {"“dog's big”": ["a"], "“big dog's”": []}.items():
        page.fill("#search", search)
        assert ids(page) == expected
    page.get_by_title("dog taken for cat").click()
    assert (ids(page), page.input_value("#search")) == (["a"], "")


def test_it_is_for_looking_only(look, tmp_path):
    page = look([row(photo(tmp_path / "a.jpg"), caption="A cat", label="cat", boxes=[box("cat")], **SIZE)])
    page.click(".card")
    page.keyboard.type("erun")
    assert page.locator("#row :is(textarea, select, button, input:not([type=range]))").count() == 0
    assert "A cat" in page.text_content("#row") and page.evaluate("localStorage.length") == 0
    assert not {"Storage", "fetch("} & set(
        re.findall(r"Storage|fetch\(", (tmp_path / "my report.html").read_text())
    )


def test_a_photo_that_was_replaced_after_the_report_does_not_stand_beside_the_old_caption(look, tmp_path):
    page = look([row(photo(tmp_path / "a.jpg"), caption="A patch")])
    Image.new("RGB", (160, 100), "green").save(tmp_path / "a.jpg")
    page.click(".card")
    page.locator("#row img").evaluate("image => image.decode()")
    assert red_patch(Image.open(io.BytesIO(page.locator("#row img").screenshot()))) is not None
    page.click("#zoom")
    assert page.text_content("#row figcaption") == "the file as it is now"


def test_a_large_report_holds_one_page_of_cards_and_shows_originals(look, tmp_path):
    path = photo(tmp_path / "a #1.jpg")
    rows = [
        row(path, f"row{n}", caption="x", logprobs=[{"token": "x", "logprob": -n / 1000}])
        for n in range(2500)
    ]
    page = look(rows, thumbnails=4)
    assert ids(page) == [f"row{n}" for n in range(2499, 2439, -1)]
    assert [url[:5] for url in pictures(page)] == ["data:"] * 2 + ["file:"] * 58
    page.click("#next")
    assert ids(page)[0] == "row2439"
    page.fill("#page", "99")
    page.press("#page", "Enter")
    assert (len(ids(page)), ids(page)[-1], page.input_value("#page")) == (40, "row0", "42")


def test_thumbnails_in_the_folder_load(look, tmp_path):
    page = look(
        [row(photo(tmp_path / f"{n}.tif"), caption="x") for n in range(2)], thumbnails=1, all_thumbnails=True
    )
    first, second = pictures(page)
    assert first.startswith("data:") and "/my%20report-thumbnails/" in second


def test_results_without_rows(look):
    assert look([]).text_content("#cards") == "There are no rows."


def test_a_count_of_one_label_leads_to_that_labels_rows(look):
    pairs = [(["cat"], "cat; dog"), (["dog"], "cat; dog"), (["dog", "fox"], "dog"), (["cat", "dog"], "fox")]
    page = look([row(None, str(n), labels=given, input_labels=true) for n, (given, true) in enumerate(pairs)])
    for title, expected in {"dog missed": ["0"], "dog wrongly given": ["3"], "dog found": ["1", "2"]}.items():
        page.get_by_title(title).click()
        assert ids(page) == expected


def test_a_search_ignores_accents_and_stays_when_a_bar_is_clicked(look):
    page = look(
        [classified(id, label, 0.9) for id, label in (("Café", "cat"), ("cafe", "dog"), ("tea", "cat"))]
    )
    page.fill("#search", "cafe")
    assert ids(page) == ["Café", "cafe"]
    page.locator(".histogram button").first.click()
    assert (ids(page), page.input_value("#search")) == (["Café"], "cafe")


def test_selecting_text_opens_nothing_and_the_photo_still_does(look, tmp_path):
    page = look([row(photo(tmp_path / "a.jpg"), caption="A caption that is worth copying")])
    text = page.locator(".card .text").bounding_box()
    page.mouse.move(text["x"] + 1, text["y"] + 8)
    page.mouse.down()
    page.mouse.move(text["x"] + 90, text["y"] + 8)
    page.mouse.up()
    assert page.evaluate("String(getSelection())") and not page.is_visible("#detail")
    page.click(".card img")
    assert page.is_visible("#detail")


def test_long_cells_many_scores_and_the_end_of_a_long_path_all_show(look):
    scores = [{"label": f"tag {n}", "score": 1 - n / 3000} for n in range(3000)]
    labels, note = [each["label"] for each in scores[:1500]], "word " * 200 + "needle"
    page = look([row(None, "folder/" * 30 + "IMG_1.jpg", labels=labels, scores=scores, note=note)])
    page.fill("#search", 'needle "tag 1499"')
    card, name = page.locator(".card").bounding_box(), page.locator(".card .name").bounding_box()
    assert (
        name["width"] > 40 and name["x"] + name["width"] < card["x"] + card["width"] and card["height"] < 600
    )
    page.click(".card")
    page.click("#row summary")
    page.wait_for_selector("#row details .bar")
    assert page.locator("#row .bar").count() == 3000 and note in page.text_content("#row")


def test_box_labels_hide_neither_each_other_nor_a_small_box(look, tmp_path):
    boxes = [box(label, (40, 30, 110, 80), 0.9) for label in ("cat", "kitten", "a small animal")]
    boxes += [box("button", (10, 60, 14, 64), 0.5), box("at the very edge", (150, 0, 160, 8), 0.5)]
    page = look([row(photo(tmp_path / "a.jpg"), boxes=boxes, **SIZE)])
    page.wait_for_function("document.querySelector('.box span').style.left")
    frame, labels = page.locator(".frame").bounding_box(), page.locator(".box span").all()
    small = [
        each for each in (one.bounding_box() for one in page.locator(".box").all()) if each["width"] < 30
    ]

    def overlap(a, b):
        spans = [
            min(a[p] + a[s], b[p] + b[s]) - max(a[p], b[p]) for p, s in (("x", "width"), ("y", "height"))
        ]
        return max(0, spans[0]) * max(0, spans[1]) / (a["width"] * a["height"])

    assert len(labels) == 5 and len(small) == 2 and all(label.is_visible() for label in labels)
    places = [label.bounding_box() for label in labels]
    assert all(overlap(place, frame) > 0.98 for place in places)
    assert all(overlap(a, b) < 0.02 for a, b in itertools.combinations(places + small, 2))
    colours = """all => all.map(each =>
        getComputedStyle(each)[each.matches(".box") ? "outlineColor" : "backgroundColor"])"""
    of_boxes, of_labels, of_tags = (
        page.locator(s).evaluate_all(colours) for s in (".box", ".box span", ".tag")
    )
    assert of_boxes == of_labels == of_tags[::-1] and len(set(of_boxes)) == 5


def test_a_replaced_photo_gets_a_note_and_no_boxes_and_a_moved_one_is_found(look, tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "old/a.jpg"), boxes=[box("patch")], **SIZE)])
    (tmp_path / "old").rename(tmp_path / "new")
    page = look(results, thumbnails=0, moved_to=tmp_path / "new")
    assert pictures(page) == [(tmp_path / "new/a.jpg").as_uri()] and page.locator(".box").count() == 1
    Image.new("RGB", (90, 90)).save(tmp_path / "new/a.jpg")
    page.reload()
    page.get_by_text("The file changed after the run").wait_for()
    os.utime(photo(tmp_path / "old/a.jpg"), (2e9, 2e9))
    page = look(results)
    assert "file changed after the run" in page.text_content(".card") and page.locator(".box").count() == 0


def test_on_a_phone_a_tap_on_the_matrix_shows_its_cards_and_pages_turn_below_them(look):
    page = look([classified(str(n), f"kind {n % 9}", 0.9, input_label="kind 0") for n in range(600)])
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_title("kind 0 taken for kind 1").click()
    assert 0 < page.locator(".card").first.bounding_box()["y"] < 400
    page.click("#lower-next")
    assert ids(page)[0] == "541" and 0 <= page.locator(".card").first.bounding_box()["y"] < 400
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".card").first.click()
    close = page.locator("#close").bounding_box()
    assert close["x"] + close["width"] <= 360


@pytest.mark.parametrize(
    ("column", "values", "headings"),
    [
        ("query", ["snow", "a dog"], ["snow 2 hits", "a dog 1 hit"]),
        ("group", [7, 3], ["Group 7 2 files", "Group 3 1 file"]),
    ],
)
def test_hits_and_twins_are_shown_in_their_groups(look, column, values, headings):
    found = [("a", values[0], 0.9), ("b", values[1], 0.1), ("c", values[0], 0.5)]
    page = look([{"id": id, "source": None, column: value, "score": score} for id, value, score in found])
    assert (ids(page), page.locator("#cards h2").all_text_contents()) == (["a", "c", "b"], headings)
    page.select_option("#group", str(values[1]))
    assert ids(page) == ["b"] and "score 0.100" in page.text_content(".card")


@pytest.mark.parametrize("column", ["confidence", "data_confidence"])
def test_sorts_by_the_confidence_of_a_field(look, column):
    own = {"confidence": 0.1} if column == "data_confidence" else {}
    fields = {"a": {"x": 0.9, "y": 0.5}, "b": {"x": 0.6, "y": 0.99}}
    page = look(
        [{"data": {"x": 1, "y": 2}, column: each} | row(None, id, **own) for id, each in fields.items()]
    )
    assert ids(page) == ["a", "b"] and page.locator(".card dt").first.text_content() == "x · 90%"
    page.select_option("#order", label="Least confident in x")
    assert ids(page) == ["b", "a"]


def test_a_skipped_step_is_not_asked_and_each_step_has_its_own_truth(look, desk):
    desk.photos(3)
    lines = ["00.jpg,photo 0,photo 1", "01.jpg,photo 1,photo 1", "02.jpg,,", "gone.jpg,photo 0,photo 0"]
    desk.write("photos/m.csv", "\n".join(["image,first,second", *lines]))
    classify = 'task = "classify"\nlabels = ["photo 0", "photo 1"]\nprompt = "What?"\n'
    steps = [
        f'name = "kind"\n{classify}truth-column = "first"',
        f'name = "again"\n{classify}truth-column = "second"\nwhen = "id = \'00.jpg\'"',
        'name = "alt"\ntask = "caption"\nwhen = "id = \'01.jpg\'"',
        'name = "vector"\ntask = "embed"',
    ]
    desk.write("job.toml", "".join(f"[[step]]\n{step}\n" for step in steps))
    assert desk("run", "job.toml", "photos/m.csv", "-o", "out.jsonl").code == 3
    page = look(desk.folder / "out.jsonl")
    totals = ["rows4", "failed1", "worth a look1", "kind: right, of 2100.0%", "again: right, of 10.0%"]
    assert page.locator("#totals div").all_text_contents() == totals
    assert page.locator("#matrix table").count() == 2
    assert page.locator(".histogram").nth(1).locator("button").all_text_contents() == ["photo 01"]
    assert page.locator(".card").filter(has_text="01.jpg").locator("section").all_text_contents()[1:] == [
        "againnot asked",
        "altphoto 1",
    ]
    assert "not asked: vector" not in page.text_content("#status")
    expected = {
        "not asked: alt": ["00.jpg", "02.jpg", "gone.jpg"],
        "wrong": ["00.jpg"],
        "failed": ["gone.jpg"],
    }
    for status, names in expected.items():
        page.select_option("#status", status)
        assert sorted(ids(page)) == names
