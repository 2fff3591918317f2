"""Writing the page: a fixed shell, and the rows as JSON, which its script only ever shows as text."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import IO

from tqdm import tqdm

from vlmbatch.errors import RowError, UsageError, VlmbatchError, describe
from vlmbatch.files import replacing
from vlmbatch.results.values import json_line
from vlmbatch.review.export.columns import find_column, light_rows, no_such_column
from vlmbatch.review.export.job import counted
from vlmbatch.review.export.originals import Originals
from vlmbatch.review.report import thumbnails
from vlmbatch.review.report.cards import Labels, card_of
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

log = logging.getLogger("vlmbatch")
_SCRIPTS = ("data.js", "cards.js", "charts.js", "page.js")
_BLOCK = 1000  # items in one JSON block; browsers limit the length of a string


@dataclass(frozen=True, slots=True)
class ReportOptions:
    truth_column: str | None = None
    thumbnails: int = 1000
    all_thumbnails: bool = False
    no_remote: bool = False


def write_report(results: ResultFile, path: Path, options: ReportOptions) -> list[str]:
    """Returns what to tell the user."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"The report {path} must be a file that ends in .html.")
    if path.exists() and path.samefile(results.path):
        raise UsageError(f"{path} holds the results themselves; name another output with -o.")
    truth_column = _truth_column(results, options.truth_column)
    folder = path.with_name(f"{path.stem}-thumbnails") if options.all_thumbnails else None
    head, _, tail = _asset("page.html").partition("<!-- data -->")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file, Originals(results, options.no_remote) as originals:
            file.write(head.replace("/* style */", _asset("page.css")).encode())
            cards = _Cards(results, truth_column)
            _write_blocks(file, "rows", cards)
            chosen = thumbnails.choose(cards.candidates, options.thumbnails)
            maker = thumbnails.Thumbnails(originals, chosen, folder)
            wanted = len(cards.candidates) if folder else len(chosen)
            made = tqdm(maker.make(results), "Thumbnails", wanted, leave=False, disable=None, delay=1)
            failures: list[str] = []
            _write_blocks(file, "pictures", (_picture(number, frames, failures) for number, frames in made))
            _write_blocks(file, "about", [cards.about(is_asked_for=options.truth_column is not None)])
            file.write(tail.replace("/* script */", "\n".join(map(_asset, _SCRIPTS))).encode())
        maker.remove_unused()
    except OSError as error:
        raise VlmbatchError(f"Cannot write {path}: {error.strerror or describe(error)}.") from error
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
        self._labels = Labels()
        self._truths: set[int] = set()
        self.count = 0
        self.candidates: list[tuple[int, bool, float | None]] = []

    def __iter__(self) -> Iterator[Record]:
        for row in light_rows(self._results):
            card = card_of(row, self._labels, self._truth_column)
            self._truths.update(card.get("truth", ()))
            if thumbnails.has_picture(row):
                self.candidates.append((self.count, card.get("original") == "shown", card.get("confidence")))
            self.count += 1
            yield card

    def about(self, is_asked_for: bool) -> Record:
        results, truth_column = self._results, self._truth_column
        if truth_column and not self._labels.is_the_models(self._truths):
            log.warning(
                f"No value of the column {truth_column} is one of the labels, so it cannot be the truth."
            )
            truth_column = truth_column if is_asked_for else None
        names = results.schema.names
        return {
            "name": results.path.name,
            "task": results.task,
            "settings": results.settings,
            "labels": self._labels.names(),
            "meanings": self._labels.meanings(),
            "labelled": any(name in names for name in ("label", "labels", "boxes")),
            "multiLabel": "labels" in names or "boxes" in names,
            "localized": "boxes" in names,
            "truthColumn": truth_column,
        }


def _truth_column(results: ResultFile, asked: str | None) -> str | None:
    is_classified = "label" in results.schema.names or "labels" in results.schema.names
    if asked is None:
        names = ((results.settings or {}).get("truth_column"), "input_label", "input_labels")
        found = (find_column(results, name, carried_first=True) for name in names if name and is_classified)
        return next(filter(None, found), None)
    if not is_classified:
        raise UsageError(
            f"--truth-column needs the results of `vlmbatch classify`, and {results.path} has no labels."
        )
    if (column := find_column(results, asked, carried_first=True)) is None:
        raise no_such_column(results, asked)
    return column


def _picture(number: int, frames: thumbnails.Frames | RowError, failures: list[str]) -> tuple[int, object]:
    if isinstance(frames, RowError):
        failures.append(frames.message)
        return number, frames.kind
    return number, frames


def _write_blocks(file: IO[bytes], kind: str, items: Iterable[object]) -> None:
    items = iter(items)
    while block := list(islice(items, _BLOCK)):
        # With no `<` in it, no caption can end the element or start a comment.
        data = json_line({"items": block}).replace(b"<", b"\\u003c")
        file.write(b'<script type="application/json" class="%s">%s</script>\n' % (kind.encode(), data))


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")
