import shutil

import pytest
from playwright.sync_api import sync_playwright
from review.report.firefox import launch_firefox
from review.samples import save

from vlmbatch.review.report import ReportOptions, write_report
from vlmbatch.store.reader import open_results


@pytest.fixture(scope="module")  # Playwright's event loop must not outlive these tests
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium or Chrome is on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_page(offline=True)


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("firefox", "firefox-esr"))), None)
    if program is None:
        pytest.skip("no Firefox is on the PATH")
    with launch_firefox(program, tmp_path_factory.mktemp("firefox")) as page:
        yield page


@pytest.fixture
def report(tmp_path):
    """Writes the report of some rows, or of a result file, and returns its URL."""

    def report(rows, settings=None, **options):
        name = "r.parquet" if settings else "r.jsonl"
        results = save(tmp_path / name, rows, settings) if isinstance(rows, list) else rows
        write_report(open_results(results), tmp_path / "my report.html", ReportOptions(**options))
        return (tmp_path / "my report.html").as_uri()

    return report


@pytest.fixture
def review(chromium, report):
    """Opens the report of some rows from disk, offline. Any console message or web request fails the test."""
    complaints = []
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(str(error)),
        "dialog": lambda dialog: (complaints.append(dialog.message), dialog.dismiss()),
        "request": lambda sent: (
            sent.url.startswith(("file:", "data:", "blob:")) or complaints.append(sent.url)
        ),
    }
    for event, listener in listeners.items():
        chromium.on(event, listener)
    chromium.set_viewport_size({"width": 1280, "height": 900})

    def review(rows, settings=None, **options):
        chromium.goto(report(rows, settings, **options))
        return chromium

    yield review
    for event, listener in listeners.items():
        chromium.remove_listener(event, listener)
    assert complaints == []
