"""The page in a real browser."""

import io

import pytest
from PIL import Image
from review.samples import FAILED, RED, SIZE, box, photo, red_patch, row, video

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


def test_text_stays_text_everywhere(review, tmp_path):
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
    page = review(rows, {"task": MARKUP, "model": MARKUP})
    assert ids(page) == [MARKUP, "x"]
    assert page.locator(".card p.text").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator("#matrix tbody th").text_content() == MARKUP
    page.locator(".card").first.click()
    assert page.locator("#detail a").text_content() == str(path)
    assert (
        page.locator("#detail img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 160
    )
    assert page.locator("b, img[src=x]").count() == 0


def test_shows_errors_videos_and_rows_without_a_picture(review, tmp_path):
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
    page = review(rows, no_remote=True)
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
def test_boxes_lie_on_the_object(review, tmp_path, thumbnails):
    rows = [
        row(photo(tmp_path / name, turn), boxes=[box("patch")], **SIZE)
        for name, turn in (("a.jpg", 6), ("b.png", 3))
    ]
    if thumbnails:
        boxes = [box("patch", time=1.0), box("other", (90, 50, 150, 90), time=3.0)]
        rows.append(
            row(video(tmp_path / "v.mp4"), boxes=boxes, start=0.0, end=4.0, frame_times=[1.0, 3.0], **SIZE)
        )
    page = review(rows, thumbnails=thumbnails)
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


def test_order_filters_search_histogram_and_matrix(review):
    rows = [
        classified("sure", "cat", 0.99, input_label="Cat", place="Café du Nord"),
        classified("mistaken", "cat", 0.7, input_label="dog", place="du Café"),
        classified("doubtful", None, 0.51, input_label="dog"),
        row(None, "failed", input_label="dog", **FAILED),
        classified("unknown", "dog", 0.8),
    ]
    page = review(rows)
    assert ids(page) == ["doubtful", "mistaken", "unknown", "sure", "failed"]
    assert page.locator(".card").nth(1).locator(".bar").all_text_contents() == ["cat70%", "dog30%"]
    assert page.locator("#histogram button").all_text_contents() == ["cat2", "dog1", "(no label)1"]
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
    page.locator("#histogram button").first.click()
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


def test_several_labels_are_counted_one_by_one(review):
    def tagged(id, cat, dog, truth):
        scores = [{"label": "cat", "score": cat}, {"label": "dog", "score": dog}]
        return row(
            None, id, labels=[s["label"] for s in scores if s["score"] > 0.5], scores=scores, tags=truth
        )

    page = review([tagged("a", 0.9, 0.8, "cat; dog"), tagged("b", 0.99, 0.45, "dog")], truth_column="Tags")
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


def test_an_empty_list_of_true_labels_is_a_truth(review):
    pairs = [([], []), (["cat"], []), ([], ["cat"]), (["cat"], ["CAT"]), (["cat"], None)]
    page = review(
        [row(None, str(n), labels=given, input_labels=true) for n, (given, true) in enumerate(pairs)]
    )
    for status, expected in {"right": ["0", "3"], "wrong": ["1", "2"]}.items():
        page.select_option("#status", status)
        assert ids(page) == expected


def test_a_large_report_holds_one_page_of_cards_and_shows_originals(review, tmp_path):
    path = photo(tmp_path / "a #1.jpg")
    rows = [
        row(path, f"row{n}", caption="x", logprobs=[{"token": "x", "logprob": -n / 1000}])
        for n in range(2500)
    ]
    page = review(rows, thumbnails=4)
    assert ids(page) == [f"row{n}" for n in range(2499, 2439, -1)]
    assert [url[:5] for url in pictures(page)] == ["data:"] * 2 + ["file:"] * 58
    page.click("#next")
    assert ids(page)[0] == "row2439"
    page.fill("#page", "99")
    page.press("#page", "Enter")
    assert (len(ids(page)), ids(page)[-1], page.input_value("#page")) == (40, "row0", "42")


def test_thumbnails_in_the_folder_load(review, tmp_path):
    page = review(
        [row(photo(tmp_path / f"{n}.tif"), caption="x") for n in range(2)], thumbnails=1, all_thumbnails=True
    )
    first, second = pictures(page)
    assert first.startswith("data:") and "/my%20report-thumbnails/" in second


def test_results_without_rows(review):
    assert review([]).text_content("#cards") == "There are no rows."
