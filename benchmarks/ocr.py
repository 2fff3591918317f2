"""How right and how fast `ocr` is, beside a plain rapidocr script and a PDF's own text.

  receipts  word F1 and wall time, with start-up, of both commands on all cores
  pages     the checks of pages/checks.jsonl, reading order, and the blank and turned pages
  own-text  a PDF with its own text against its scan
  markdown  the table checks

The reader's constants were chosen on the receipts at even places. Those at odd places are held out.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypdfium2

from benchmarks.common import DATA, print_table

PAGES, RECEIPTS = DATA / "pages", DATA / "receipts"
PEER = """
import json, sys
from rapidocr import RapidOCR
engine = RapidOCR()
for path in sys.argv[1:]:
    print(json.dumps({"text": "\\n".join(engine(path).txts or ())}))
"""
COMMANDS = {"vlmbatch ocr": ["-m", "vlmbatch", "ocr"], "rapidocr": ["-c", PEER]}


def read(tool: str, files: list[Path], *flags: str) -> tuple[list[str], float]:
    """Gives each row's text, and the seconds that the whole command took."""
    command, start = [sys.executable, *COMMANDS[tool], *map(str, files), *flags], time.perf_counter()
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    return [json.loads(line)["text"] for line in done.stdout.splitlines()], time.perf_counter() - start


def lines_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.upper())


def f1(text: str, truth: str) -> float:
    found, wanted = Counter(words(text)), Counter(words(truth))
    return 2 * (found & wanted).total() / (found.total() + wanted.total())


def receipts(_: Path) -> None:
    truths = lines_of(RECEIPTS / "truth.jsonl")

    def lines() -> Iterator[list[str]]:
        for tool in COMMANDS:
            texts, seconds = read(tool, [RECEIPTS / "images" / one["file"] for one in truths])
            scores = [f1(text, " ".join(one["lines"])) for text, one in zip(texts, truths, strict=True)]
            halves = (f"{sum(half) / len(half):.3f}" for half in (scores[1::2], scores[::2]))
            yield [tool, *halves, f"{seconds:.1f} s"]

    print_table(["Tool", "Word F1, held out", "The other half", f"{len(truths)} receipts"], lines())


def passes(check: dict[str, Any], text: str) -> bool:
    text = " ".join(text.replace("’", "'").split())
    if check["type"] == "order":
        return 0 <= text.find(check["before"]) < text.rfind(check["after"])
    return (
        check["text"] in text if check.get("case_sensitive", True) else check["text"].lower() in text.lower()
    )


def own_text(page: pypdfium2.PdfPage) -> str:
    return page.get_textpage().get_text_range().replace("\ufffe", "-\n")


def rendered(page: pypdfium2.PdfPage, path: Path) -> Path:
    page.render(200 / 72).to_pil().save(path)
    return path


def pages(folder: Path) -> None:
    checks = [one for one in lines_of(PAGES / "checks.jsonl") if one["type"] != "table"]
    names = sorted({one["pdf"] for one in checks})
    sheets = [pypdfium2.PdfDocument(PAGES / name)[0] for name in names]
    images = [rendered(sheet, folder / f"{number}.png") for number, sheet in enumerate(sheets)]
    texts = {
        "vlmbatch ocr": read("vlmbatch ocr", [PAGES / name for name in names])[0],
        "The text layer": list(map(own_text, sheets)),
        "rapidocr": read("rapidocr", images)[0],
    }
    ours, *others = passed = [
        {one["id"] for one in checks if passes(one, own[names.index(one["pdf"])])} for own in texts.values()
    ]
    print_table(["Text from", f"Of {len(checks)} checks"], zip(texts, map(len, passed), strict=True))
    print("Passed only by another:", sorted(set().union(*others) - ours))

    document = list(pypdfium2.PdfDocument(PAGES / "multicolumn.pdf"))
    images = [rendered(sheet, folder / f"column-{number}.png") for number, sheet in enumerate(document)]
    for number, (sheet, text) in enumerate(zip(document, read("vlmbatch ocr", images)[0], strict=True), 1):
        share = difflib.SequenceMatcher(None, words(own_text(sheet)), words(text), autojunk=False).ratio()
        print(f"multicolumn.pdf, page {number}, as an image: {share:.1%} of its words, in their order")

    turned = ["blank_book_pg1", "ocr_test", "ocr_test_rotated_90", "ocr_test_rotated_180"]
    blank, upright, *rest = read("vlmbatch ocr", [PAGES / f"{name}.pdf" for name in turned])[0]
    print(f"The blank page: {blank!r}. The turned ones equal the upright one: {rest == [upright] * 2}.")


def own_text_speed(folder: Path, copies: int = 8) -> None:
    document = pypdfium2.PdfDocument.new()
    for name, numbers in [("multicolumn", [0, 1]), ("earnings", [0])] * copies:
        document.import_pages(pypdfium2.PdfDocument(PAGES / f"{name}.pdf"), numbers)
    document.save(folder / "own.pdf")
    first, *rest = (page.render(200 / 72).to_pil() for page in document)
    first.save(folder / "scan.pdf", save_all=True, append_images=rest, resolution=200, quality=90)
    own, scan = (read("vlmbatch ocr", [folder / name])[1] for name in ("own.pdf", "scan.pdf"))
    header = [f"{len(document)} pages with their own text", "Their scan", "Ratio"]
    print_table(header, [[f"{own:.2f} s", f"{scan:.1f} s", f"{scan / own:.0f}"]])


def holds(check: dict[str, Any], markdown: str) -> bool:
    """A heading is the first cell of its column or row."""
    for table in re.findall(r"(?m)(?:^\|.*\|$\n?)+", markdown):
        rows = [[cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines()]
        del rows[1]
        for y, x in ((y, x) for y, row in enumerate(rows) for x in range(len(row))):
            around = {"cell": rows[y][x], "top_heading": rows[0][x], "left_heading": rows[y][0]}
            around["up"] = rows[y - 1][x] if y else ""
            if all(check[key] == value for key, value in around.items() if key in check):
                return True
    return False


def markdown(_: Path) -> None:
    checks = [one for one in lines_of(PAGES / "checks.jsonl") if one["type"] == "table"]
    names = sorted({one["pdf"] for one in checks})
    texts, seconds = read("vlmbatch ocr", [PAGES / name for name in names], "--markdown")
    held = sum(holds(one, texts[names.index(one["pdf"])]) for one in checks)
    print(f"{held} of {len(checks)} table checks hold, in {seconds / len(names):.0f} s a page with start-up.")


def main() -> None:
    parts = {"receipts": receipts, "pages": pages, "own-text": own_text_speed, "markdown": markdown}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
