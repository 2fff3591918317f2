"""Detailed captions, typed answers and Markdown against the peers. `comparison.py` has the method."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pypdfium2
from PIL import Image

from benchmarks import comparison, drafts
from benchmarks.common import ASK_MODEL, CAPTION_MODEL, DATA, photos
from benchmarks.comparison import Comparison, Contestant, choices, comparison_arguments, report
from vlmbatch import machine
from vlmbatch.models import devices
from vlmbatch.models.documents import DOCTAGS
from vlmbatch.tasks.ocr.markdown import from_doctags
from vlmbatch.tasks.styles import STYLES

FIELDS = {
    "title": {"type": "string", "maxLength": 80},
    "setting": {"enum": ["indoors", "outdoors"]},
    "main_colour": {"enum": ["red", "green", "blue", "yellow", "brown", "white", "grey", "black"]},
    "people_count": {"type": "integer", "minimum": 0, "maximum": 99},
    **{f"has_{thing}": {"type": "boolean"} for thing in ("animals", "vehicles", "food", "furniture")},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
# Eight pages, of which the first two are scans, and one to warm up on.
PDFS = "buildingnotes ocr_test earnings mathfuncs multicolumn openstax_caculus_pg_273 mathfuncs_colswitch"
_PAGE_EDGE, _TILE, _PAGE_TOKENS = 2048, 512, 2048


def contestants(calibration: list[str], sizes: tuple[int, ...], **setup: str) -> list[Contestant]:
    batches, language = choices(batch=sizes), {"cache": ("f32", "f16", "u8"), "precision": ("f32", "bf16")}
    open_vino = comparison.open_vino(calibration, batches, streams={1, machine.cores()}, **language)
    entries = [
        comparison.defaults(),
        *([] if devices.has_gpu() else [replace(open_vino, trial_batch=sizes[-1])]),
        comparison.llama_cpp(batches),
        comparison.hugging_face(batches, resize_once=not setup),
    ]
    return [replace(entry, setup=entry.setup | setup) for entry in entries]


def on_photos(
    settings: argparse.Namespace, model: str, prompt: str, max_tokens: int, **job: Any
) -> list[Contestant]:
    settings.model, settings.max_tokens = model, max_tokens
    race = Comparison(settings, photos(settings.photos, settings.count + 1), [prompt], **job)
    return race.run(contestants(photos(settings.photos, sys.maxsize), (8, 16, 32)))


def detailed(settings: argparse.Namespace) -> list[Contestant]:
    style = STYLES["detailed"]
    return on_photos(settings, CAPTION_MODEL, style.prompt.format("this image"), style.max_tokens)


def typed(settings: argparse.Namespace) -> list[Contestant]:
    done = on_photos(settings, ASK_MODEL, "Describe this photo for a catalogue.", 128, schema=SCHEMA)
    for entry in done:  # the tools space their JSON differently
        entry.texts = [" ".join(re.findall(r"\w+", text)) for text in entry.texts]
    return done


def pages(folder: Path) -> Iterator[str]:
    """Saves each page as a picture for the peers, with a PDF of the same name for vlmbatch."""
    for name in PDFS.split():
        source = pypdfium2.PdfDocument(DATA / "pages" / f"{name}.pdf")
        for number, page in enumerate(source):
            alone, picture = pypdfium2.PdfDocument.new(), folder / f"{name}-{number}.bmp"
            alone.import_pages(source, [number])
            alone.save(picture.with_suffix(".pdf"))
            page.render(_PAGE_EDGE / max(page.get_size())).to_pil().convert("RGB").save(picture)
            yield str(picture)


def tiles(page: str) -> Iterator[str]:
    for number in range(8):
        left, top, file = number % 4 * _TILE, number // 4 * _TILE, f"{page}-{number}.bmp"
        Image.open(page).crop((left, top, left + _TILE, top + _TILE)).save(file)
        yield file


def markdown(settings: argparse.Namespace) -> list[Contestant]:
    if not DATA.exists():
        sys.exit("The pages are in the public test data, which is absent.")
    settings.model, settings.max_tokens = drafts.MODEL, _PAGE_TOKENS
    with tempfile.TemporaryDirectory() as folder:
        files = list(pages(Path(folder)))
        entries = contestants(list(tiles(files[-1])), (2, 4, 8), detail="high", task="markdown")
        done = Comparison(settings, files, [DOCTAGS.prompt]).run(entries)
    for entry in done:
        entry.texts = entry.texts if entry.module == "ours" else list(map(from_doctags, entry.texts))
    return done


WORKS = {work.__name__: work for work in (detailed, typed, markdown)}


def main() -> None:
    parser = comparison_arguments(__doc__, count=32)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    settings = parser.parse_args()
    for name in settings.works:
        print(f"\n{name}")
        report(WORKS[name](settings))


if __name__ == "__main__":
    main()
