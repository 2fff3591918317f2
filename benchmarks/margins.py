"""The tiles, time and text of `ocr --markdown` on scans with wide margins, with blank tiles shared and not.

python -m benchmarks.margins

A scan is a page or a receipt on tinted A4 paper with grain, saved as a JPEG.
"""

import difflib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pypdfium2
from PIL import Image

from benchmarks.common import DATA, print_table, rows
from benchmarks.drafts import MODEL
from benchmarks.timing import timed
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ocr import Ocr

A4, TINT, GRAIN = (1654, 2339), (0.96, 0.95, 0.92), 3


def originals() -> Iterator[tuple[str, Image.Image]]:
    for title, name, page in (("A table", "multicolumn", 2), ("A paragraph", "ocr_test", 0)):
        yield title, pypdfium2.PdfDocument(DATA / "pages" / f"{name}.pdf")[page].render(200 / 72).to_pil()
    receipt = Image.open(DATA / "receipts" / "images" / "070.jpg")
    receipt.thumbnail((630, 1500))  # 8 cm wide
    yield "A receipt", receipt


def scanned(original: Image.Image, path: Path) -> Path:
    sheet = Image.new("RGB", A4, "white")
    sheet.paste(original)
    pixels = np.asarray(sheet) * TINT + np.random.default_rng(0).normal(0, GRAIN, (*A4[::-1], 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=85)
    return path


def main() -> None:
    def line(title: str, file: Path) -> list[str]:
        shared = timed(session, Ocr(markdown=True), rows([file]))
        with mock.patch("vlmbatch.models.families.smolvlm.with_blanks_alike", list):
            apart = timed(session, Ocr(markdown=True), rows([file]))
        agreement = []
        for (record,) in (shared.records, apart.records):
            printed = " ".join(one["text"] for one in record["lines"]).split()
            words = [word for word in record["text"].split() if word.strip("|-#")]
            share = difflib.SequenceMatcher(None, printed, words, autojunk=False).ratio()
            agreement.append(f"{share:.0%} ({record['method']})")
        seconds = f"{shared.stages['vision']:.1f} of {apart.stages['vision']:.1f} s"
        is_equal = shared.records[0]["text"] == apart.records[0]["text"]
        return [title, f"{shared.tiles:.0f} of {apart.tiles:.0f}", seconds, str(is_equal), *agreement]

    with tempfile.TemporaryDirectory() as folder, Session(ModelOptions(MODEL, detail="high")) as session:
        print_table(
            ["Scan", "Tiles", "Time in the tower", "Equal", "Words as the plain reading's", "Without"],
            (line(title, scanned(image, Path(folder, "scan.jpg"))) for title, image in originals()),
        )


if __name__ == "__main__":
    main()
