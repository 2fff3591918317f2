import contextlib
import functools
import shutil
import socket
import threading
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from review.firefox import launch_firefox
from review.samples import save

from vlmbatch.options.review import ReportOptions, ReviewOptions
from vlmbatch.review.live.server import ReviewServer
from vlmbatch.review.live.session import ReviewSession
from vlmbatch.review.report import write_report
from vlmbatch.store.reader import open_results


@pytest.fixture(scope="module")  # Playwright's event loop must not outlive these tests
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium or Chrome is on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        # Each tab has a window of its own, as one in the background draws only a frame a second.
        yield functools.cache(lambda number: browser.new_page())


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("firefox", "firefox-esr"))), None)
    if program is None:
        pytest.skip("no Firefox is on the PATH")
    with launch_firefox(program, tmp_path_factory.mktemp("firefox")) as page:
        yield page


@pytest.fixture
def tab(chromium):
    """Opens a URL in a numbered tab. A fault of the script, or a request to elsewhere, fails the test."""
    complaints, used = [], []
    own = ("file:", "data:", "http://127.0.0.1:")
    listeners = {
        "console": lambda message: (
            "Failed to load resource" in message.text or complaints.append(message.text)
        ),
        "pageerror": lambda error: complaints.append(error.stack),
        "dialog": lambda dialog: (
            dialog.type == "beforeunload" or complaints.append(dialog.message),
            dialog.accept(),
        ),
        "request": lambda sent: sent.url.startswith(own) or complaints.append(sent.url),
    }

    def tab(url, number=0):
        page = chromium(number)
        if page not in used:
            used.append(page)
            page.set_viewport_size({"width": 1280, "height": 900})
            for event, listener in listeners.items():
                page.on(event, listener)
        page.goto(url)
        page.wait_for_selector("#cards > *")
        return page

    yield tab
    for page in used:
        page.unroute_all()  # the next test gets the same tab
        page.goto("about:blank")
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert complaints == []


@pytest.fixture
def results_of(tmp_path):
    """Takes a result file, or rows to save as one."""

    def results_of(rows, settings=None):
        name = "r.parquet" if settings else "r.jsonl"
        return save(tmp_path / name, rows, settings) if isinstance(rows, list) else Path(rows).absolute()

    return results_of


@pytest.fixture
def report(tmp_path, results_of):
    """Writes a report, and returns its URL."""

    def report(rows, settings=None, **options):
        path = tmp_path / "my report.html"
        write_report(open_results(results_of(rows, settings)), path, ReportOptions(**options))
        return path.as_uri()

    return report


@contextlib.contextmanager
def serving(path, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = ReviewServer(ReviewSession(path, ReviewOptions(**options)), listener.getsockname()[1])
        (thread := threading.Thread(target=server.run, args=[listener])).start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()
            server.close()


@pytest.fixture
def serve(results_of):
    """Starts the review server in this process, in the place of any before it, and returns its address."""
    with contextlib.ExitStack() as stack:

        def serve(rows, settings=None, **options):
            stack.close()
            serve.server = stack.enter_context(serving(results_of(rows, settings), **options))
            return serve.server.gate.address

        serve.stop = stack.close
        yield serve


@pytest.fixture
def look(tab, report):
    """Opens a report from disk."""
    return lambda *results, **options: tab(report(*results, **options))


@pytest.fixture
def review(serve, tab):
    return lambda *results, **options: tab(serve(*results, **options))
