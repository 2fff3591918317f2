"""Brings the index up to date with the rows, in steps so short that no request waits long for one."""

import time
from collections.abc import Iterator, Sequence

from vlmbatch.review.live.index import IndexedRow, RowIndex
from vlmbatch.review.live.sources import PART_BITS, Found, RowSource
from vlmbatch.review.page.cards import Cards
from vlmbatch.review.page.tags import Tagger, address
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import ReviewRow

_STEP_BYTES, _ROW_BYTES = 250_000, 600  # of results, and what a row costs besides its own
_COMMIT_SECONDS, _RETRY_SECONDS = 5.0, 30.0
_REST_SECONDS = 5e-5  # for each input, between two looks at all of them: ten times what one takes


class Indexer:
    """A sweep compares each input's digest with the index's. Between sweeps, it reads only the new inputs."""

    def __init__(
        self, source: RowSource, index: RowIndex, results: ReviewResults, tagger: Tagger, cards: Cards
    ) -> None:
        self._source, self._index, self._results, self._tagger = source, index, results, tagger
        self._cards = cards
        self._steps: Iterator[None] | None = None
        self._is_behind, self._has_new_rows, self._sweep_due = True, False, 0.0
        self._committed = time.monotonic()
        self._edited: set[int] = set()  # refs that stay, although they may no longer meet `where`
        self.version = 0  # grows when the index changes, other than by an edit
        self.has_failed = False  # and no sweep has ended since
        self.is_whole = False  # it has reached the last row once

    def notice(self) -> None:
        """Another writer has changed rows."""
        self._is_behind = self._has_new_rows = True

    def step(self) -> bool:
        """Returns whether there is more to do at once."""
        if self._steps is None:
            if self._is_behind and time.monotonic() >= self._sweep_due:
                self._steps, self._is_behind = self._sweep(0), False
            elif self._has_new_rows:
                self._steps = self._sweep(max(1, self._index.last_key) - 1)
            else:
                return False
            self._has_new_rows = False
        try:
            if next(self._steps, True):
                self._steps = None
        except Exception:
            self._steps, self._is_behind, self.has_failed = None, True, True
            self._sweep_due = time.monotonic() + _RETRY_SECONDS
            raise
        if self._steps is None or time.monotonic() > self._committed + _COMMIT_SECONDS:
            self._index.commit()
            self._committed = time.monotonic()
        return self._steps is not None

    def catch_up(self) -> None:
        """Takes in the rows that have been added by now. The first reading is too long to wait for."""
        for _ in range(2 if self.is_whole else 0):  # the sweep under way may have passed them
            while self.step():
                pass

    def renew(self, rows: Sequence[Found]) -> None:
        """Takes rows that were just edited."""
        self._edited.update(row.ref for row in rows)
        for row in rows:
            self._index.remove(row.ref, row.ref)
        self._add(rows)
        self._index.note((row.ref >> PART_BITS, "") for row in rows)

    def _sweep(self, after: int) -> Iterator[None]:
        is_full = not after
        for last, digests in self._source.digests(after):
            known, keys, size = self._index.digests(after, last), list[int](), 0
            if gone := known.keys() - digests.keys():
                self._index.forget(gone)
                self.version += 1
            stale = [key for key, digest in digests.items() if known.get(key) != digest]
            for key in stale:
                keys.append(key)
                size += _ROW_BYTES + int(digests[key].partition(":")[0])
                if size >= _STEP_BYTES or key == stale[-1]:
                    self._replace({key: digests[key] for key in keys})
                    keys, size = [], 0
                    yield None
            after = max(digests, default=after)
            yield None
        self.is_whole, self.has_failed = True, False
        if is_full:
            self._sweep_due = time.monotonic() + after * _REST_SECONDS

    def _replace(self, digests: dict[int, str]) -> None:
        rows = self._source.read(digests)
        self._index.forget(self._index.digests(min(digests) - 1, max(digests)).keys() & digests.keys())
        if where := self._results.where:
            digests |= {row.ref >> PART_BITS: "" for row in rows if row.ref in self._edited}
            rows = [
                row
                for row in rows
                if row.ref in self._edited or where.takes(row.record.get, row.record["id"])
            ]
        self._add(rows)
        self._index.note(digests.items())
        self.version += 1

    def _add(self, rows: Sequence[Found]) -> None:
        index, column = self._index, self._results.group_column
        shown = dict(
            zip((one.ref for one in rows), self._results.shown(one.record for one in rows), strict=True)
        )
        if refused := index.add([self._indexed(ref, row) for ref, row in shown.items()]):
            # A replaced photo gives its address to its new row. Rows that are equal get others.
            holders = {ref >> PART_BITS for ref in index.refs(row.address for row in refused).values()}
            index.forget(holders - {one.ref >> PART_BITS for one in self._source.read(holders)})
            twins = index.add(refused)
            index.add([row._replace(address=address(shown[row.ref], column, row.ref)) for row in twins])

    def _indexed(self, ref: int, row: ReviewRow) -> IndexedRow:
        tagged = self._tagger.tagged(row)
        key = address(row, self._results.group_column)
        return IndexedRow(ref, key, tagged.tags, tagged.confidences, self._cards.text(tagged))
