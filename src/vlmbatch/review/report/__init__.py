"""One HTML file for reviewing results, with no server. Its script shows the rows, held as JSON, as text."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import IO

from tqdm import tqdm

from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.files import replacing
from vlmbatch.options.review import ReportOptions
from vlmbatch.results.terminal import counted
from vlmbatch.results.values import json_line
from vlmbatch.review.originals import Originals
from vlmbatch.review.report import thumbnails
from vlmbatch.review.report.cards import LabelNumbers, card_of
from vlmbatch.review.rows import find_column, no_such_column, read_rows
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

log = logging.getLogger("vlmbatch")
_SCRIPTS = ("data.js", "cards.js", "charts.js", "page.js")
_BLOCK = 1000  # items in one JSON block; browsers limit the length of a string


def write_report(results: ResultFile, path: Path, options: ReportOptions) -> list[str]:
    """Writes the page, and returns the lines of a summary."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"The report {path} must be a file that ends in .html.")
    if path.exists() and path.samefile(results.path):
        raise UsageError(f"{path} holds the results themselves; name another output with -o.")
    truth_column = _truth_column(results, options.truth_column)
    folder = path.with_name(f"{path.stem}-thumbnails") if options.all_thumbnails else None
    head, _, tail = _asset("page.html").partition("<!-- data -->")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file, closing(Originals(results, options.no_remote)) as originals:
            file.write(head.replace("/* style */", _asset("page.css")).encode())
            cards = _Cards(results, truth_column)
            _write_blocks(file, "rows", cards)
            chosen = thumbnails.choose(cards.candidates, options.thumbnails)
            maker = thumbnails.Thumbnails(originals, chosen, folder)
            wanted = len(cards.candidates) if folder else len(chosen)
            made = tqdm(maker.make(results), "Thumbnails", wanted, leave=False, disable=None, delay=1)
            _write_blocks(file, "pictures", made)
            _write_blocks(file, "about", [cards.about(is_asked_for=options.truth_column is not None)])
            file.write(tail.replace("/* script */", "\n".join(map(_asset, _SCRIPTS))).encode())
        maker.remove_unused()
    except OSError as error:
        raise VlmbatchError(f"Cannot write {path}: {error.strerror or describe(error)}.") from error
    failures = maker.failures
    lines = [f"Wrote {path}: {counted(cards.count, 'row')}, {wanted - len(failures):,} with a thumbnail."]
    if failures:
        lines.append(f"No thumbnail for {counted(len(failures), 'row')}. The first: {failures[0]}")
    if others := len(cards.candidates) - wanted:
        lines.append(
            f"For the other {others:,}, the page shows the original file where a browser can; "
            "--all-thumbnails makes one for every row."
        )
    return lines


class _Cards:
    """Iterates the cards once, and keeps what the rest of the page needs to know of them."""

    def __init__(self, results: ResultFile, truth_column: str | None) -> None:
        self._results = results
        self._truth_column = truth_column
        self._labels = LabelNumbers()
        self._truths: set[int] = set()
        self.count = 0
        self.candidates: list[tuple[int, bool, float | None]] = []

    def __iter__(self) -> Iterator[Record]:
        for row in read_rows(self._results):
            card = card_of(row, self._labels, self._truth_column)
            self._truths.update(card.get("truth", ()))
            if thumbnails.has_picture(row):
                self.candidates.append((self.count, card.get("original") == "shown", card.get("confidence")))
            self.count += 1
            yield card

    def about(self, is_asked_for: bool) -> Record:
        results, truth_column = self._results, self._truth_column
        canonical = self._labels.canonical()
        if truth_column and not any(canonical[truth] in self._labels.predicted for truth in self._truths):
            log.warning(f"The column {truth_column} holds none of the labels, so it cannot be the truth.")
            truth_column = truth_column if is_asked_for else None
        names = results.schema.names
        return {
            "name": results.path.name,
            "task": results.task,
            "settings": results.settings,
            "labels": list(self._labels.numbers),
            "canonical": canonical,
            "labelled": any(name in names for name in ("label", "labels", "boxes")),
            "multiLabel": "labels" in names or "boxes" in names,
            "localized": "boxes" in names,
            "truthColumn": truth_column,
        }


def _truth_column(results: ResultFile, asked: str | None) -> str | None:
    is_classified = "label" in results.schema.names or "labels" in results.schema.names
    if asked is None:
        names = ((results.settings or {}).get("truth_column"), "input_label", "input_labels")
        found = (find_column(results, name, prefer_input=True) for name in names if name and is_classified)
        return next(filter(None, found), None)
    if not is_classified:
        raise UsageError(f"{results.path} has no labels; --truth-column needs the results of `classify`.")
    if (column := find_column(results, asked, prefer_input=True)) is None:
        raise no_such_column(results, asked)
    return column


def _write_blocks(file: IO[bytes], kind: str, items: Iterable[object]) -> None:
    items = iter(items)
    while block := list(islice(items, _BLOCK)):
        # With no `<` in it, no caption can end the element or start a comment.
        data = json_line({"items": block}).replace(b"<", b"\\u003c")
        file.write(b'<script type="application/json" class="%s">%s</script>\n' % (kind.encode(), data))


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")
