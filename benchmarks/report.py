"""How long a large report takes to write, to open and to answer, in headless Chromium.

python -m benchmarks.report [--rows 100000]

The results are made up: ten labels with scores, a truth, a sentence and 1% errors. Their files are the
sample photos enlarged to 12 megapixels, so thumbnails cost what a phone's photos would.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

from vlmbatch.review.report import ReportOptions, write_report
from vlmbatch.store.reader import open_results

SAMPLES = Path(__file__).resolve().parents[1] / "sample_data"
WORDS = "a the red small old dog cat house tree street near under with people table water sky field".split()  # noqa: SIM905
LABELS = [f"kind {number}" for number in range(10)]
# Milliseconds from setting a control until the next frame has been drawn.
TIMED = """async ([id, value]) => {
    const control = document.getElementById(id), start = performance.now();
    control.value = value;
    control.dispatchEvent(new Event(id === "page" ? "change" : "input"));
    await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    return performance.now() - start;
}"""
ACTIONS = {
    "first search": ("search", ["red dog"]),
    "later searches": ("search", ["tree", "old house", "img_00099", "zebra", ""]),
    "label filter": ("label", [*LABELS[1:5], ""]),
    "status filter": ("status", ["failed", "wrong", "right", "error: decode", ""]),
    "order": ("order", ["most", "input", "least"]),
    "turning to a page of originals": ("page", ["100", "101", "102", "103", "104"]),
}


def enlarged_photos(folder: Path) -> list[Path]:
    photos = []
    for sample in sorted(SAMPLES.glob("*.jpg")):
        photos.append(folder / sample.name)
        Image.open(sample).convert("RGB").resize((4000, 3000)).save(photos[-1], quality=92)
    return photos


def made_up_rows(count: int, photos: list[Path]) -> Iterator[dict]:
    draw = random.Random(0)
    for number in range(count):
        source = photos[number % len(photos)]
        row = {"id": f"IMG_{number:07}.jpg", "source": str(source)}
        if draw.random() < 0.01:
            yield row | {"error": f"{source}: it is cut short.", "error_kind": "decode"}
            continue
        weights = sorted((draw.expovariate(1) ** 4 for _ in LABELS), reverse=True)
        labels = draw.sample(LABELS, len(LABELS))
        scores = [
            {"label": label, "score": w / sum(weights)} for label, w in zip(labels, weights, strict=True)
        ]
        truth = labels[draw.random() < 0.1]
        yield (
            row
            | scores[0]
            | {"scores": scores, "input_label": truth, "note": " ".join(draw.choices(WORDS, k=20))}
        )


def measure(page: Page, report: Path) -> None:
    start = time.perf_counter()
    page.goto(report.as_uri())
    page.wait_for_selector(".card")
    print(f"open: {time.perf_counter() - start:.2f} s")
    for name, (control, values) in ACTIONS.items():
        times = []
        for value in values:
            page.wait_for_timeout(1000)  # as a person would; the last pictures finish decoding
            times.append(page.evaluate(TIMED, [control, value]))
        print(f"{name}: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms")
    heap = page.context.new_cdp_session(page).send("Runtime.getHeapUsage")["usedSize"]
    print(f"script memory: {heap / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        results, report = Path(folder, "results.jsonl"), Path(folder, "report.html")
        with results.open("w") as file:
            rows = made_up_rows(arguments.rows, enlarged_photos(Path(folder)))
            file.writelines(json.dumps(row) + "\n" for row in rows)
        for options in (ReportOptions(thumbnails=0), ReportOptions()):
            start = time.process_time()
            write_report(open_results(results), report, options)
            seconds, size = time.process_time() - start, report.stat().st_size / 1e6
            print(f"write, {options.thumbnails:,} thumbnails: {seconds:.1f} core-seconds, {size:.0f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: print(f"console: {message.text}"))
        page.on("pageerror", lambda error: print(f"console: {error}"))
        measure(page, report)


if __name__ == "__main__":
    main()
