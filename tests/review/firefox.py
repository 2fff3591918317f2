"""Drives a stock Firefox over WebDriver BiDi, with the few methods of Playwright's page that the tests use.

Playwright itself needs its own build of Firefox.
"""

import contextlib
import itertools
import json
import re
import subprocess
import time

from websockets.sync.client import connect

_KEYS = {
    "Tab": "\ue004",
    "Enter": "\ue007",
    "Escape": "\ue00c",
    "ArrowLeft": "\ue012",
    "ArrowRight": "\ue014",
    "ArrowDown": "\ue015",
    "Backspace": "\ue003",
    "Delete": "\ue017",
    "Shift": "\ue008",
    "Control": "\ue009",
}


@contextlib.contextmanager
def launch_firefox(program, profile):
    command = [program, "--headless", "--offline", "--profile", profile, "--remote-debugging-port", "0"]
    with open(profile / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            address = _wait(lambda: re.search(r"ws://\S+\d(?=\s)", (profile / "log").read_text()), 60)[0]
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:
                yield FirefoxPage(socket)
        finally:
            process.terminate()


class FirefoxPage:
    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]
        self.keyboard = self.mouse = self

    def goto(self, url):
        self._load("browsingContext.navigate", url=url)

    def reload(self):
        self._load("browsingContext.reload")

    def go_back(self):
        self._send("browsingContext.traverseHistory", context=self._context, delta=-1)

    def go_forward(self):
        self._send("browsingContext.traverseHistory", context=self._context, delta=1)

    def evaluate(self, expression):
        answer = self._send(
            "script.evaluate",
            expression=f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def wait_for_function(self, expression):
        def is_true():
            with contextlib.suppress(AssertionError):  # the page may be between two documents
                return self.evaluate(f"Boolean({expression})")

        _wait(is_true, 30)

    def click(self, selector):
        element = f"document.querySelector({json.dumps(selector)})"
        self.wait_for_function(element)
        box = self.evaluate(
            f"({element}.scrollIntoView({{block: 'center'}}), {element}.getBoundingClientRect())"
        )
        self.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        self.down()
        self.up()

    def move(self, x, y):
        self._perform("pointer", [{"type": "pointerMove", "x": round(x), "y": round(y)}])

    def down(self):
        self._perform("pointer", [{"type": "pointerDown", "button": 0}])

    def up(self):
        self._perform("pointer", [{"type": "pointerUp", "button": 0}])

    def press(self, keys):
        held = [_KEYS.get(key, key) for key in keys.split("+")]
        downs, ups = ([{"type": each, "value": key} for key in held] for each in ("keyDown", "keyUp"))
        self._perform("key", downs + ups[::-1])

    def type(self, text):
        for letter in text:
            self.press(letter)

    def _load(self, method, **params):
        """Firefox answers too soon if the old page happens to call `history.replaceState` meanwhile."""
        self.evaluate("document.isOld = true")
        self._send(method, context=self._context, wait="complete", **params)
        self.wait_for_function("!document.isOld && document.readyState === 'complete'")

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._context, actions=[source])

    def _send(self, method, **params):
        id = next(self._ids)
        self._socket.send(json.dumps({"id": id, "method": method, "params": params}))
        while (answer := json.loads(self._socket.recv(60))).get("id") != id:
            pass
        assert answer["type"] == "success", answer
        return answer["result"]


def _wait(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "Firefox did not get there in time"
        time.sleep(0.05)
    return value
