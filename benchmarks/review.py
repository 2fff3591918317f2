"""How quickly `vlmbatch review` opens, answers and saves, in headless Chromium, and how much memory it takes.

python -m benchmarks.review [--rows 1000000] [--folder DIR]

The output is made up, and written by the store's own code: ten labels with scores, a truth, a sentence of 20
words and 1% errors. Its files are the sample photos enlarged to 12 megapixels. `--folder` keeps it for the
next time. The first start has no index, and the second has the one that the first made. Each time is from the
command, the key or the click to the next drawn frame that shows its result. It needs Linux.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import pyarrow as pa
from playwright.sync_api import Page, sync_playwright

from benchmarks.common import print_table
from benchmarks.report import LABELS, enlarged_photos, made_up_rows
from vlmbatch.inputs.names import stamp_of
from vlmbatch.store.journal import StoredInput, cells_text, dumps, schema_text
from vlmbatch.store.settings import Settings, StepSettings
from vlmbatch.store.store import Store

SCORE = {"label": pa.string(), "score": pa.float64()}
LOOK = "4000x3000@512x384:0123456789abcdef"
# Milliseconds from an action until the answer to its request has been drawn.
TIMED = """async ([action, request]) => {
    const answered = new Promise((done) => {
        const isAnswer = ({ name, startTime }) => name.endsWith(request) && startTime >= start;
        const observer = new PerformanceObserver((list) => list.getEntries().some(isAnswer) && done());
        observer.observe({ type: "resource" });
    });
    const start = performance.now();
    eval(action);
    await answered;
    await new Promise((drawn) => setTimeout(() => requestAnimationFrame(() => setTimeout(drawn))));
    return performance.now() - start;
}"""
CHOICES = {
    "A search": ("search", ["red dog", "img_00999", '"old house" tree', "zebra", "a", ""]),
    "A filter": ("label", [*LABELS[1:4], ""]),
    "A filter by status": ("status", ["failed", "wrong", "worth a look", "succeeded", ""]),
    "Another order": ("order", ["most", "input", "least"]),
}


def write_output(path: Path, count: int) -> None:
    photos = enlarged_photos(path.parent)
    stamps = {str(photo): stamp_of(str(photo)) for photo in photos}
    values = {"task": "classify", "result": "label", "labels": LABELS, "model": "made/up"}
    rows = enumerate(made_up_rows(count, photos), 1)
    with closing(Store(path, Settings({}, {"": StepSettings(values, {}, True)}))) as store:
        store.declare("", pa.schema(SCORE | {"scores": pa.list_(pa.struct(SCORE))}))
        carried = store.columns_number(
            schema_text(pa.schema({"label": pa.string(), "note": pa.string()})), False
        )
        with store.finishing({"count": count}, is_whole=True):
            while chunk := list(islice(rows, 10_000)):
                inputs, results = [], []
                for key, row in chunk:
                    id, source = row.pop("id"), row.pop("source")
                    cells = cells_text(
                        {"label": row.pop("input_label", None), "note": row.pop("note", None)}, None
                    )
                    known = stamps[source], "", cells, carried, 0, row.get("error_kind", ""), f"1:i{key:020x}"
                    inputs.append(StoredInput(key, id, source, str(path.parent), *known))
                    results.append((key, 0, "", LOOK, "", False, dumps(row)))
                    store.keep(key, key)
                store.journal.put(inputs, [], results)
            store.notes.next_key = count + 1


def timed(page: Page, request: str, actions: list[str]) -> str:
    times = []
    for action in actions:
        page.wait_for_timeout(700)  # as a person would; the last pictures finish decoding
        times.append(page.evaluate(TIMED, [action, request]) / 1000)
    return f"{statistics.median(times):.2f} s ({max(times):.2f})"


def edits(page: Page) -> str:
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    pick = "document.querySelector('#row button.bar:not(.given)').click()"
    seconds = timed(page, "edit", [pick] * 7)
    assert page.text_content("#saved") == "✓ Saved"
    page.keyboard.press("Escape")
    return seconds


def visit(page: Page, output: Path) -> Iterator[tuple[str, str]]:
    command = [sys.executable, "-m", "vlmbatch", "review", output, "--no-browser"]
    environment = os.environ | {"VLMBATCH_CACHE_HOME": str(output.parent / "cache")}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            page.goto(server.stdout.readline())
            page.wait_for_selector(".card")
            yield "The first page, from the command", f"{time.perf_counter() - start:.2f} s"
            page.wait_for_timeout(3000)
            yield "An edit, just after the start", edits(page)
            page.wait_for_function("!state.isReading", polling=500, timeout=0)
            yield "All rows are in the index", f"by {time.perf_counter() - start:.0f} s"
            page.wait_for_timeout(3000)
            start = time.perf_counter()
            page.reload()
            page.wait_for_selector(".card")
            yield "A reload", f"{time.perf_counter() - start:.2f} s"
            for name, (id, values) in CHOICES.items():
                actions = [f"set($('{id}'), {{ value: {json.dumps(value)} }}).oninput()" for value in values]
                yield name, timed(page, "rows", actions)
            yield "Another page", timed(page, "rows", ["$('next').click()", "turnPage(9000)", "turnPage(3)"])
            yield "An edit", edits(page)
            actions = ["$('select-all').click(), $('accept').click()", "$('undo').click()"]
            yield "Accepting 60 rows, or undoing that", timed(page, "edit", actions * 2)
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
            yield "The server's most memory", f"{int(peak) * 1024 / 1e6:.0f} MB"
        finally:
            page.goto("about:blank")
            server.kill()  # so that the file is not written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--starts", nargs="*", choices=["first", "second"], default=["first", "second"])
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        output = (asked.folder or Path(scratch)).absolute() / str(asked.rows) / "labels.parquet"
        if not output.exists():
            output.parent.mkdir(parents=True, exist_ok=True)
            write_output(output, asked.rows)
        if "first" in asked.starts:
            shutil.rmtree(output.parent / "cache", ignore_errors=True)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", lambda error: sys.exit(f"The page failed: {error}"))
        columns = [dict(visit(page, output)) for _ in asked.starts]
        lines = ([name, *(column[name] for column in columns)] for name in (columns[0] if columns else ()))
        print_table(["Median (most)", *(f"The {start} start" for start in asked.starts)], lines)
        sizes = [Path(f"{output}.journal"), *output.parent.glob("cache/review/*")]
        journal, *index = (path.stat().st_size / 1e6 for path in sizes)
        print(f"\nThe journal has {journal:.0f} MB, and the index {sum(index):.0f} MB.")


if __name__ == "__main__":
    main()
