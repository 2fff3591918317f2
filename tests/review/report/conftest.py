import shutil

import pytest
from playwright.sync_api import sync_playwright
from review.samples import save

from vlmbatch.review.report import ReportOptions, write_report
from vlmbatch.store.reader import open_results


@pytest.fixture(scope="module")  # Playwright's event loop must not outlive these tests
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium or Chrome is on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def review(browser, tmp_path):
    """Opens the report of some rows from disk, offline. Any console message or web request fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    page, complaints = context.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or complaints.append(request.url),
    )

    def review(rows, settings=None, name="r.jsonl", **options):
        results = save(tmp_path / ("r.parquet" if settings else name), rows, settings)
        write_report(open_results(results), tmp_path / "my report.html", ReportOptions(**options))
        page.goto((tmp_path / "my report.html").as_uri())
        return page

    yield review
    context.close()
    assert complaints == []
