"""One export: its options, and a count of the rows that it skipped or could not write."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from vlmbatch.options.review import ExportOptions
from vlmbatch.results.terminal import printable
from vlmbatch.review.originals import Originals
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

_MAX_EXAMPLES = 3


class ExportJob:
    def __init__(self, results: ResultFile, format: str, options: ExportOptions) -> None:
        self.results = results
        self.options = options
        self.originals = Originals(results, options.no_remote)
        self.output = options.output or results.path.with_name(f"{results.path.stem}-{format}")
        self.headline = ""
        self.failures = 0  # rows that should have been exported, but could not be read or written
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], list[str]] = defaultdict(list)

    def note(self, verb: str, reason: str, example: str, count: int = 1) -> None:
        self._counts[verb, reason] += count
        if len(examples := self._examples[verb, reason]) <= _MAX_EXAMPLES:
            examples.append(str(example) if len(examples) < _MAX_EXAMPLES else "...")

    def skip(self, reason: str, example: str, count: int = 1) -> None:
        self.note("Skipped", reason, example, count)

    def fail(self, row: Record, cause: object) -> None:
        self.failures += 1
        self.note("Could not export", "of errors", f"{row['id']} ({cause})")

    def succeeded(self, rows: Iterable[Record]) -> Iterator[Record]:
        """Yields the rows without an error, and counts the others."""
        for row in rows:
            if row.get("error") is None:
                yield row
            else:
                self.skip("the row failed in the run", row["id"])

    def lines(self) -> Iterator[str]:
        yield self.headline
        for (verb, reason), count in self._counts.items():
            yield f"{verb} {count:,} because {reason}: {printable('; '.join(self._examples[verb, reason]))}"
