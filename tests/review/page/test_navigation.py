"""Reload, Back, focus, video and the main ways to edit, in Chromium and in Firefox."""

import pytest
from review.browsing import CARDS, card, choose, drag, press, saved, until
from review.samples import RED, SIZE, box, export, journaled, photo, row, scored, video

from vlmbatch.store import open_results

VIEW = "['search', 'status', 'order', 'page'].map((id) => document.getElementById(id).value)"
FIRST = f"{CARDS}[0]"
FOCUSED = "document.activeElement.matches('.card') && document.activeElement.ariaLabel"
IS_IN_SIGHT = "Math.abs(document.activeElement.getBoundingClientRect().top - innerHeight / 2) < innerHeight"
IS_OPEN = "document.querySelector('#detail').open"
POSITION = "document.querySelector('#position').textContent"
TITLE = "document.querySelector('#row h3')?.textContent"
long = pytest.mark.long
each_page = pytest.mark.parametrize("page_of", ["report", pytest.param("serve", marks=long)])


@pytest.fixture(params=["chromium", pytest.param("firefox", marks=long)])
def visit(request):
    """Opens a URL in each browser."""
    if request.param == "chromium":
        yield request.getfixturevalue("tab")
        return
    page = request.getfixturevalue("firefox")

    def visit(url):
        page.goto("about:blank")
        page.goto(url)
        page.wait_for_function("document.querySelector('#cards > *')")
        return page

    yield visit
    page.goto("about:blank")


@pytest.fixture
def url(request, page_of):
    return request.getfixturevalue(page_of)


def captions(count):
    return [
        row(
            None,
            f"row{n}",
            caption="odd" if n % 2 else "even",
            logprobs=[{"token": "x", "logprob": -n / 999}],
        )
        for n in range(count)
    ]


def in_input_order(page):
    choose(page, "order", "input")
    until(page, FIRST, "row0")


@each_page
def test_the_view_survives_a_reload_and_leaving_the_page(url, visit):
    page = visit(url(captions(142)))
    page.click("#search")
    page.keyboard.type("odd")
    choose(page, "status", "succeeded")
    choose(page, "order", "input")
    until(page, FIRST, "row1")
    page.click("#next")
    expected = [["odd", "succeeded", "input", "2"], "row121"]
    until(page, f"[{VIEW}, {FIRST}]", expected)
    page.reload()
    until(page, f"[{VIEW}, {FIRST}]", expected)
    page.goto("about:blank")
    page.go_back()
    until(page, f"document.querySelector('.card') && [{VIEW}, {FIRST}]", expected)


@each_page
def test_closing_the_large_view_keeps_the_place_and_the_focus(url, visit):
    page = visit(url(captions(142)))
    in_input_order(page)
    page.click(card("row55"))
    press(page, *["ArrowRight"] * 5)
    page.click("#next-row")
    until(page, POSITION, "62 of 142")
    press(page, "Escape")
    page.wait_for_function("!location.hash.includes('row=') && location.hash.includes('page=2')")
    assert page.evaluate(f"[{IS_OPEN}, {FOCUSED}]") == [False, "row61"]
    press(page, "Enter", "ArrowLeft", "ArrowLeft")
    until(page, POSITION, "60 of 142")
    page.go_back()
    until(page, f"[{IS_OPEN}, {FOCUSED}, {VIEW}[3], {IS_IN_SIGHT}]", [False, "row59", "1", True])
    page.go_forward()
    until(page, f"[{IS_OPEN}, {TITLE}]", [True, "row59"])
    press(page, *["ArrowLeft"] * 20)
    until(page, TITLE, "row39")
    page.go_back()
    until(page, f"[{IS_OPEN}, {FOCUSED}, {IS_IN_SIGHT}]", [False, "row39", True])
    press(page, "ArrowRight")
    page.wait_for_function("history.state.focus === focusedRow().key && history.state.scroll === scrollY")
    scrolled = page.evaluate("scrollY")
    page.reload()
    until(page, f"[{IS_OPEN}, {FOCUSED}, scrollY]", [False, "row40", scrolled])
    assert scrolled > 0


@each_page
def test_back_undoes_a_click_in_the_matrix(url, visit):
    page = visit(url([row(None, id, label="cat", input_label=id) for id in ("cat", "dog")]))
    page.click("#matrix button.bad")
    until(page, CARDS, ["dog"])
    page.go_back()
    until(page, CARDS, ["cat", "dog"])


@each_page
def test_a_rows_address_is_its_own(url, visit):
    page = visit(url(captions(3)))
    page.click(card("row1"))
    until(page, TITLE, "row1")
    fragment = page.evaluate("location.hash")
    page.goto("about:blank")
    page = visit(
        url([row(None, "new", caption="x", logprobs=[{"token": "x", "logprob": -9}]), *captions(3)])
        + fragment
    )
    until(page, TITLE, "row1")
    page.goto("about:blank")
    page = visit(url(captions(3)[::2]) + fragment)
    until(page, f"[{IS_OPEN}, document.querySelector('#lost').hidden]", [False, False])


@each_page
def test_a_video_plays_its_segment_and_stops_with_the_view(url, visit, tmp_path):
    page = visit(url([row(video(tmp_path / "a #1.webm"), caption="A clip.", start=2.0, end=4.0)]))
    page.click(".card")
    player = "document.querySelector('video')"
    page.wait_for_function(f"!{player}.hidden && {player}.currentTime === 2")
    # At this rate, the segment outlasts any wait for the click.
    page.evaluate(f"(window.player = Object.assign({player}, {{muted: true, playbackRate: 1 / 16}})).play()")
    page.wait_for_function("player.currentTime > 2")
    page.click("#close")
    page.wait_for_function("player.paused && !player.isConnected && player.currentTime < 4")


def column(path, name):
    return [each[name] for each in open_results(path).rows()]


def test_the_keyboard_alone_edits_accepts_and_undoes(serve, visit, desk):
    desk.photos(3)
    desk("caption", "photos", "-o", "out.jsonl")
    page = visit(serve("out.jsonl"))
    while not page.evaluate(FOCUSED):
        press(page, "Tab")
    press(page, "Enter", "e")
    page.keyboard.type(" <b>rests</b>")
    press(page, "Escape", "ArrowRight", "r", "e", "x", "Escape", "u")
    assert saved(page) == "✓ Undone: 02.jpg"
    assert desk.column("out.jsonl", "caption") == ["photo 0 <b>rests</b>", "photo 1", "photo 2"]
    assert desk.column("out.jsonl", "corrected") == [True, True, False]
    press(page, "Shift+U")
    saved(page)
    press(page, "e", "y")
    saved(page)
    press(page, "z")
    page.reload()  # before the text has been sent
    until(page, "document.querySelector('textarea')?.value", "photo 2xyz")
    assert desk.column("out.jsonl", "caption")[2] == "photo 2xyz"


@long
def test_the_right_arrow_after_typing_a_label_goes_to_the_next_row(serve, visit, tmp_path):
    rows = [row(None, id, label="bird", scores=scored(bird=0.5, cat=0.2, cow=0.2, dog=0.1)) for id in "ab"]
    out = journaled(
        tmp_path / "r.jsonl",
        rows,
        plain={"task": "classify", "result": "label", "labels": ["bird", "cat", "cow", "dog"]},
    )
    page = visit(serve(out))
    page.click(card("a"))
    press(page, "e", "c", "o", "ArrowRight")
    until(page, TITLE, "b")
    saved(page)
    assert column(out, "label") == ["cow", "bird"]
    press(page, "4", "Escape")
    saved(page)
    assert column(out, "label") == ["cow", "dog"]
    press(page, "Control+z", "Control+z")
    saved(page)
    assert (column(out, "label"), column(out, "corrected")) == (["bird", "bird"], [False, False])


@pytest.mark.parametrize("turn", [6, *(pytest.param(turn, marks=long) for turn in (5,))])
def test_a_box_drawn_on_a_turned_photo_reaches_the_yolo_export_within_a_pixel(serve, visit, tmp_path, turn):
    rows = [row(photo(tmp_path / "a.jpg", turn), boxes=[], **SIZE)]
    out = journaled(
        tmp_path / "r.parquet", rows, plain={"task": "localize", "result": "boxes", "queries": ["patch"]}
    )
    page = visit(serve(out))
    page.click(".card")
    # The corners are found in the picture that the page shows.
    corners = page.evaluate(
        """(async () => {
            const image = document.querySelector("#row img");
            await image.decode();
            const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
            canvas.drawImage(image, 0, 0);
            const { data, width } = canvas.getImageData(0, 0, image.naturalWidth, image.naturalHeight);
            const red = [...Array(data.length / 4).keys()].filter((at) => data[4 * at] > data[4 * at + 2]);
            const [xs, ys] = [red.map((at) => at % width), red.map((at) => Math.floor(at / width))];
            return [[Math.max(...xs) + 1, Math.max(...ys) + 1], [Math.min(...xs), Math.min(...ys)], width];
        })()"""
    )
    drag(page, *corners)
    assert saved(page) == "✓ Saved"
    export(out, "yolo", tmp_path / "yolo", val_fraction=0)
    number, x, y, width, height = map(float, (tmp_path / "yolo/labels/train/a.txt").read_text().split())
    exported = [160 * (x - width / 2), 100 * (y - height / 2), 160 * (x + width / 2), 100 * (y + height / 2)]
    assert number == 0 and exported == pytest.approx(RED, abs=1)


@long
def test_boxes_are_moved_resized_relabelled_and_deleted(serve, visit, tmp_path):
    boxes = [box("cat", (20, 10, 60, 40), 0.9), box("cat", (100, 50, 150, 90), 0.2)]
    rows = [row(photo(tmp_path / "a.jpg"), boxes=boxes, **SIZE)]
    out = journaled(
        tmp_path / "r.jsonl", rows, plain={"task": "localize", "result": "boxes", "queries": ["cat", "dog"]}
    )
    page = visit(serve(out))

    def stored():
        saved(page)
        return [
            (one["label"], *(round(one[edge]) for edge in ("x1", "y1", "x2", "y2")))
            for one in column(out, "boxes")[0]
        ]

    page.click(".card")
    drag(page, (40, 25), (50, 30))
    drag(page, (70, 45), (80, 60))
    assert stored() == [("cat", 30, 15, 80, 60), ("cat", 100, 50, 150, 90)]
    press(page, "ArrowRight", "Shift+ArrowDown", "Enter")
    page.keyboard.type("Dog")
    press(page, "Enter", "Escape", "n", "ArrowLeft")
    assert stored() == [("dog", 32, 15, 82, 61), ("cat", 100, 50, 150, 90), ("dog", 54, 35, 102, 65)]
    press(page, "Delete", "Delete")
    assert stored() == [("dog", 32, 15, 82, 61)]
    press(page, "u", "u")
    assert len(stored()) == 3
    until(page, "document.querySelectorAll('#row .box').length", 3)
