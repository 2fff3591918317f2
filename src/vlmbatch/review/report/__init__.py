"""One HTML file for reviewing results, with no server. Its script shows the rows, held as JSON, as text."""

import os
from collections.abc import Iterable
from contextlib import closing
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import IO

from tqdm import tqdm

from vlmbatch.errors import UsageError
from vlmbatch.files import replacing
from vlmbatch.options.review import ReportOptions
from vlmbatch.results.terminal import counted
from vlmbatch.results.values import json_line
from vlmbatch.review.originals import Originals
from vlmbatch.review.report import thumbnails
from vlmbatch.review.report.cards import Cards
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.writing import cannot_write, locked
from vlmbatch.store.reader import ResultFile

_SCRIPTS = (
    "data.js",
    "edits.js",
    "elements.js",
    "pictures.js",
    "cards.js",
    "editor.js",
    "charts.js",
    "page.js",
)
_BLOCK = 1000  # items in one JSON block; browsers limit the length of a string


def write_report(result_file: ResultFile, path: Path, options: ReportOptions) -> list[str]:
    """Writes the page, and returns the lines of a summary."""
    results = ReviewResults(result_file, options.moved_to, options.where)
    if path.suffix.lower() not in (".html", ".htm") or (path.exists() and not path.is_file()):
        raise UsageError(f"The report {path} must be a file that ends in .html.")
    if path.exists() and path.samefile(results.path):
        raise UsageError(f"{path} holds the results themselves; name another output with -o.")
    if path.exists() and not _is_replaceable(path):
        raise UsageError(f"{path} exists, and is no report; name another output with -o.")
    cards = Cards(results, options.truth_column)
    folder = path.with_name(f"{path.stem}-thumbnails") if options.all_thumbnails else None
    head, _, tail = _asset("page.html").partition("<!-- data -->")
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            locked(target, f"Waiting for another report that writes {path}."),
            replacing(target) as file,
            closing(Originals(results, options.no_remote)) as originals,
        ):
            file.write(head.replace("/* style */", _asset("page.css")).encode())
            _write_blocks(file, "rows", cards)
            chosen = thumbnails.choose(cards.candidates, options.thumbnails)
            maker = thumbnails.Thumbnails(results, originals, chosen, folder)
            wanted = len(cards.candidates) if folder else len(chosen)
            made = tqdm(maker.make(), "Thumbnails", wanted, leave=False, disable=None, delay=1)
            _write_blocks(file, "pictures", made)
            _write_blocks(file, "about", [cards.about()])
            file.write(tail.replace("/* script */", "\n".join(map(_asset, _SCRIPTS))).encode())
            maker.remove_unused()
    except OSError as error:
        raise cannot_write(path, error) from error
    failures = maker.failures
    lines = [f"Wrote {path}: {counted(cards.count, 'row')}, {wanted - len(failures):,} with a thumbnail."]
    if failures:
        lines.append(f"No thumbnail for {counted(len(failures), 'row')}. The first: {failures[0]}")
    if not options.moved_to and any(error.kind == "not_found" for error in failures):
        lines.append("If the files have moved, name their new folder with --moved-to.")
    if cards.changed:
        lines.append(
            f"The file of {counted(cards.changed, 'row')} changed after the run; the page says which."
        )
    if others := len(cards.candidates) - wanted:
        lines.append(
            f"For the other {others:,}, the page shows the original file where a browser can; "
            "--all-thumbnails makes one for every row."
        )
    return lines


def _is_replaceable(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(4096)
    return not head or b"<title>vlmbatch report</title>" in head


def _write_blocks(file: IO[bytes], kind: str, items: Iterable[object]) -> None:
    items = iter(items)
    while block := list(islice(items, _BLOCK)):
        # With no `<` in it, no caption can end the element or start a comment.
        data = json_line({"items": block}).replace(b"<", b"\\u003c")
        file.write(b'<script type="application/json" class="%s">%s</script>\n' % (kind.encode(), data))


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")
