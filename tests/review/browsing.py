"""What the tests of the pages do in a tab of either browser."""

import json

CARDS = "[...document.querySelectorAll('.card h3')].map((each) => each.textContent)"


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def until(page, expression, expected):
    page.wait_for_function(f"JSON.stringify({expression}) === JSON.stringify({json.dumps(expected)})")


def saved(page):
    """Waits until the page has an answer to every edit, and gives what it says of them."""
    status = "document.getElementById('saved').textContent"
    page.wait_for_function(f"{status} !== 'Saving…'")
    return page.evaluate(status)


def card(id):
    return f'.card[aria-label="{id}"]'


def choose(page, id, value):
    control = f"Object.assign(document.getElementById('{id}'), {{value: {json.dumps(value)}}})"
    page.evaluate(f"{control}.dispatchEvent(new Event('input'))")


def drag(page, start, end, width=160):
    """Takes two points of the open row's picture, in its own pixels."""
    frame = page.evaluate("document.querySelector('#row .frame').getBoundingClientRect()")
    for (x, y), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(frame["x"] + x * frame["width"] / width, frame["y"] + y * frame["width"] / width)
        action()
