"""The page as one HTML file, to keep or send. It needs no server, and changes nothing."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

from tqdm import tqdm

from vlmbatch.errors import RowError, UsageError
from vlmbatch.files import replacing
from vlmbatch.inputs.names import extension
from vlmbatch.options.review import ReportOptions
from vlmbatch.results.terminal import counted
from vlmbatch.review.originals import Originals, has_picture
from vlmbatch.review.page import data_blocks, page
from vlmbatch.review.page.cards import MIN_SCORES, Cards
from vlmbatch.review.page.tags import Tag, Tagger, address
from vlmbatch.review.report import thumbnails
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import ReviewRow
from vlmbatch.review.writing import cannot_write, locked
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

_SCORES_IN_PAGE = 2_000_000  # for all rows together
_BROWSER_FORMATS = ("jpg", "jpeg", "jfif", "png", "gif", "bmp", "avif", "webp")


def write_report(result_file: ResultFile, path: Path, options: ReportOptions) -> list[str]:
    """Writes the page, and returns the lines of a summary."""
    results = ReviewResults(result_file, options.moved_to, options.where)
    if path.suffix.lower() not in (".html", ".htm") or (path.exists() and not path.is_file()):
        raise UsageError(f"The report {path} must be a file that ends in .html.")
    if path.exists() and path.samefile(results.path):
        raise UsageError(f"{path} holds the results themselves; name another output with -o.")
    if path.exists() and not _is_replaceable(path):
        raise UsageError(f"{path} exists, and is no report; name another output with -o.")
    folder = path.with_name(f"{path.stem}-thumbnails") if options.all_thumbnails else None
    report, target = _Report(results, options, folder), Path(os.path.realpath(path))  # a link stays a link
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(target, f"Waiting for another report that writes {path}."), replacing(target) as file:
            file.writelines(page("report", report.blocks()))
    except OSError as error:
        raise cannot_write(path, error) from error
    failures, wanted = report.failures, report.wanted
    lines = [f"Wrote {path}: {counted(report.count, 'row')}, {wanted - len(failures):,} with a thumbnail."]
    if failures:
        lines.append(f"No thumbnail for {counted(len(failures), 'row')}. The first: {failures[0]}")
    if not options.moved_to and any(error.kind == "not_found" for error in failures):
        lines.append("If the files have moved, name their new folder with --moved-to.")
    if changed := report.counts["status", "file changed"]:
        lines.append(f"The file of {counted(changed, 'row')} changed after the run; the page says which.")
    if others := len(report.candidates) - wanted:
        lines.append(
            f"For the other {others:,}, the page shows the original file where a browser can; "
            "--all-thumbnails makes one for every row."
        )
    return lines


class _Report:
    """Gives the page's data once, and keeps what the summary says of it."""

    def __init__(self, results: ReviewResults, options: ReportOptions, folder: Path | None) -> None:
        self._results, self._options, self._folder = results, options, folder
        self._tagger = Tagger(results, options.truth_column, results.rows(every=True))
        most = cache(lambda: max(MIN_SCORES, _SCORES_IN_PAGE // sum(1 for _ in results.file.rows(["id"]))))
        self._cards = Cards(results, self._tagger, most)
        self.count = self.wanted = 0
        self.counts: Counter[Tag] = Counter()
        self.candidates: list[thumbnails.ThumbnailCandidate] = []
        self.failures: list[RowError] = []

    def blocks(self) -> Iterator[bytes]:
        yield from data_blocks("rows", self._rows())
        chosen = thumbnails.choose(self.candidates, self._options.thumbnails)
        self.wanted = len(self.candidates) if self._folder else len(chosen)
        with closing(Originals(self._results, self._options.no_remote)) as originals:
            maker = thumbnails.Thumbnails(self._results, originals, chosen, self._folder)
            made = tqdm(maker.make(), "Thumbnails", self.wanted, leave=False, disable=None, delay=1)
            yield from data_blocks("pictures", made)
        maker.remove_unused()
        self.failures = maker.failures
        totals = {"count": self.count, "tags": list(self.counts.items())}
        yield from data_blocks(
            "about", [self._cards.about() | {"totals": totals, "where": self._options.where}]
        )

    def _rows(self) -> Iterator[Record]:
        """A card names its tags by their places among the totals."""
        results, numbers, taken = self._results, dict[Tag, int](), set[int]()
        for row in results.rows():
            tagged, has_changed = self._tagger.tagged(row), results.has_changed(row)
            if (key := address(row, results.group_column)) in taken:
                key = address(row, results.group_column, self.count)
            taken.add(key)
            self.counts.update(tags := [*tagged.tags, *([("status", "file changed")] if has_changed else [])])
            card = self._cards.card(tagged, key, has_changed)
            card["tags"] = [numbers.setdefault(tag, len(numbers)) for tag in tags]
            if original := _original(row, has_boxes=any(view["width"] for view in tagged.views)):
                card["original"] = original
            if has_picture(row):
                candidate = self.count, original == "shown", card.get("confidence")
                self.candidates.append(thumbnails.ThumbnailCandidate(*candidate))
            self.count += 1
            yield card


def _original(row: ReviewRow, has_boxes: bool) -> str | None:
    """Returns `shown` if a browser can show the file as the model saw it, or `linked` if it cannot."""
    path = row.path
    if path is None or path != row.location or not os.path.isabs(path) or not os.path.isfile(path):
        return None
    ending = extension(path)
    # Browsers disagree on a WebP's rotation tag, and the boxes must lie right.
    if ending not in _BROWSER_FORMATS or row.is_video or (ending == "webp" and has_boxes):
        return "linked"
    return "linked" if row.get("error_kind") in ("decode", "too_large", "not_allowed") else "shown"


def _is_replaceable(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(4096)
    return not head or b"<title>vlmbatch report</title>" in head
