"""Reload, Back, focus and video, which browsers do differently, in Chromium and in Firefox."""

import pytest
from review.samples import row, video

VIEW = "['search', 'status', 'order', 'page'].map((id) => document.getElementById(id).value)"
FIRST = "document.querySelector('.card h3').textContent"
FOCUSED = "document.activeElement.matches('.card') && document.activeElement.querySelector('h3').textContent"
IS_OPEN = "document.querySelector('#detail').open"
POSITION = "document.querySelector('#position').textContent"


@pytest.fixture(params=["chromium", pytest.param("firefox", marks=pytest.mark.long)])
def visit(request, report):
    if request.param == "chromium":
        return request.getfixturevalue("review")
    page = request.getfixturevalue("firefox")

    def visit(rows):
        page.goto(report(rows))
        return page

    return visit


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


def choose(page, id, value):
    control = f"Object.assign(document.getElementById('{id}'), {{value: '{value}'}})"
    page.evaluate(f"{control}.dispatchEvent(new Event('input'))")


def test_the_view_survives_a_reload_and_leaving_the_page(visit, tmp_path):
    page = visit(captions(142))
    page.click("#search")
    page.keyboard.type("odd")
    choose(page, "status", "succeeded")
    choose(page, "order", "input")
    page.click("#next")
    expected = [["odd", "succeeded", "input", "2"], "row121"]
    page.reload()
    assert page.evaluate(f"[{VIEW}, {FIRST}]") == expected
    (tmp_path / "other.html").write_text("<!doctype html>")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_function("document.querySelector('.card')")
    assert page.evaluate(f"[{VIEW}, {FIRST}]") == expected


def test_closing_the_large_view_leaves_the_focus_on_the_row_reached(visit):
    page = visit(captions(142))
    choose(page, "order", "input")
    page.click("#row-55")
    for _ in range(5):
        page.keyboard.press("ArrowRight")
    page.click("#next-row")
    assert page.evaluate(POSITION) == "62 of 142"
    page.keyboard.press("Escape")
    page.wait_for_function("!location.hash.includes('row=') && location.hash.includes('page=2')")
    assert page.evaluate(f"[{IS_OPEN}, {FOCUSED}]") == [False, "row61"]
    page.keyboard.press("Enter")
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    page.go_back()
    page.wait_for_function(f"!{IS_OPEN}")
    assert page.evaluate(f"[{FOCUSED}, {VIEW}[3]]") == ["row59", "1"]
    page.wait_for_function("Math.abs(document.activeElement.getBoundingClientRect().top) < innerHeight")


def test_the_open_row_and_its_edit_survive_a_reload(visit):
    page = visit(captions(3))
    page.click("#row-1")
    page.keyboard.type("e, or so")
    page.reload()
    text = "document.querySelector('textarea').value"
    assert page.evaluate(f"[{IS_OPEN}, {POSITION}, {text}]") == [True, "2 of 3", "odd, or so"]
    page.go_back()
    page.wait_for_function(f"document.querySelector('.card') && !{IS_OPEN}")


def test_a_video_plays_its_segment_and_stops_with_the_view(visit, tmp_path):
    page = visit([row(video(tmp_path / "a #1.webm"), caption="A clip.", start=2.0, end=4.0)])
    page.click(".card")
    player = "document.querySelector('video')"
    page.wait_for_function(f"!{player}.hidden && {player}.currentTime === 2")
    page.evaluate(f"(window.player = Object.assign({player}, {{muted: true}})).play()")
    page.wait_for_function("player.currentTime > 2")
    page.click("#close")
    page.wait_for_function("player.paused && !player.isConnected && player.currentTime < 4")
