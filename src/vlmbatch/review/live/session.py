"""What the page asks for, and its edits. One thread at a time may use a session.

The page holds no truth of its own. Each card is read from the results when it is asked for, and each edit
names the values that it replaces.
"""

import json
import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from cachetools import LRUCache

from vlmbatch import results as results_package
from vlmbatch import review
from vlmbatch.cache import source_digest
from vlmbatch.correct.command import correct_row
from vlmbatch.correct.decide import Conflict
from vlmbatch.correct.targets import TargetRow
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import extension, kind_of, stamp_of
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.options.review import ReviewOptions
from vlmbatch.review.live.controls import controls
from vlmbatch.review.live.index import Choice, RowIndex
from vlmbatch.review.live.indexer import Indexer
from vlmbatch.review.live.publishing import LatePublisher
from vlmbatch.review.live.sources import PART_BITS, Corrections, FileRows, Found, JournalRows, RowSource
from vlmbatch.review.originals import Originals, has_picture
from vlmbatch.review.page.cards import Cards, frame_times
from vlmbatch.review.page.tags import Tagger
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Record
from vlmbatch.store.editing import convert_journal
from vlmbatch.store.journal import path_for
from vlmbatch.store.lock import is_running

log = logging.getLogger("vlmbatch")

_KEPT_FROM_BYTES = 4e6  # the index of a smaller output is made again in a moment
_FIRST_SECONDS = 0.3  # of reading before the first page
_TRUTH_SAMPLE = 5000
_MOST_CARDS = 200


class _RowList(NamedTuple):
    """The rows that a tab is paging through. One that is edited keeps its place, and new ones come last."""

    refs: np.ndarray
    version: int
    added: int


class Gone(Conflict):
    def __init__(self) -> None:
        super().__init__("the results no longer have this row")


class ReviewSession:
    def __init__(self, path: Path, options: ReviewOptions) -> None:
        self._path, self._options = path, options
        size = max((os.path.getsize(one) for one in (path, path_for(path)) if os.path.isfile(one)), default=0)
        name = os.path.realpath(path), options.where, options.truth_column
        self._index = RowIndex(name if size >= _KEPT_FROM_BYTES else None)
        self._publisher = LatePublisher(path)
        self._version, self._is_prepared = 0, False
        self._sizes: LRUCache[tuple[str, str], tuple[int, int] | None] = LRUCache(4096)
        self.fault: str | None = None  # why the rows on screen may be out of date
        self.shown: dict[str, ReviewRow] = {}  # the rows of the last cards, which any thread may look up
        try:
            self._open()
            if isinstance(self._source, JournalRows):
                self._source.check_file()
        except BaseException:
            self._index.close()
            raise

    def close(self) -> None:
        try:
            if isinstance(self._source, JournalRows) and self._source.is_behind():
                self._publisher.finish()
        finally:
            self._publisher.before_edit()
            self.originals.close()
            self._source.close()
            self._index.commit()
            self._index.close()

    def discard_index(self) -> None:
        self._index.discard()

    def work(self) -> bool:
        """Does a little of what no request waits for. Returns whether there is more to do at once."""
        try:
            self._follow()
            if isinstance(source := self._source, JournalRows):
                if self._lists and not (self._is_prepared or source.is_old):  # the first page comes first
                    self._is_prepared = True
                    with suppress(VlmbatchError):  # a journal that is read-only can still be looked at
                        source.prepare()
                if source.is_behind():
                    self._publisher.when_behind()
            has_more = self._indexer.step()
            self.fault = self.fault if self._indexer.has_failed else None
            return has_more
        except VlmbatchError as error:
            self.fault = without_secrets(str(error))
            return False

    def about(self) -> Record:
        self._follow()
        return self._about | {"totals": self._totals(), "state": self.state()}

    def state(self) -> Record:
        """The page asks again for its rows when `version` changes, and loads again when `outline` does."""
        last, is_reading = self._source.last_key, not self._indexer.is_whole
        share = self._index.last_key / last if last else None
        return {
            "version": self._version + self._indexer.version,
            "outline": self._outline,
            "isReading": is_reading and (share or 0) < 1,
            "share": share,
            "isRunning": is_running(self._path),
            "fault": self.fault or self._publisher.fault,
        }

    def rows(self, asked: Record) -> Record:
        """Gives `count` cards from `start` of a tab's `list`, and the card and the place of its `row`."""
        self._follow()
        self._find_replacements([asked["row"]] if asked.get("row") else [])
        choice = Choice(
            [tuple(tag) for tag in asked["tags"]], asked["words"], asked["order"], asked["differ"]
        )
        refs, _, added = self._list(str(asked["list"]), choice)
        start, ref = max(0, int(asked["start"])), self._ref(asked.get("row"))
        wanted = refs[start : start + min(int(asked["count"]), _MOST_CARDS)].tolist()
        cards = self._cards([*wanted, *([] if ref is None else [ref])])
        places = np.flatnonzero(refs == (ref or 0))
        return {
            "rows": [cards.get(one) for one in wanted],
            "row": cards.get(ref or 0),
            "place": int(places[0]) if len(places) else -1,
            "count": len(refs),
            "added": added,
            "totals": self._totals(),
            "state": self.state(),
        }

    def edit(self, asked: Record) -> Record:
        """Saves each of the `edits` that is not refused. Gives the cards of all rows that they touched."""
        self._follow()
        if isinstance(self._source, JournalRows) and self._source.is_old:
            convert_journal(self._path)
            self._follow()
        self._find_replacements([edit["key"] for edit in asked["edits"]])
        self._publisher.before_edit()
        source, refused = self._source, {}
        refs = {edit["key"]: self._ref(edit["key"]) for edit in asked["edits"]}
        with source.editing():
            found = self._read(refs.values())
            targets = {ref: source.target(row) for ref, row in found.items()}
            histories = source.histories(list(found.values()))
            for edit in asked["edits"]:
                try:
                    if (ref := refs[edit["key"]]) is None or ref not in found:
                        raise Gone
                    self._apply(edit, found[ref], targets[ref], histories[ref])
                except VlmbatchError as error:
                    reason = without_secrets(str(error))
                    refused[edit["key"]] = {"reason": reason, "isConflict": isinstance(error, Conflict)}
            edited = [ref for ref, target in targets.items() if target.changed_steps]
            old = (
                source.save([targets[ref] for ref in edited], [found[ref] for ref in edited])
                if edited
                else []
            )
        addresses = self._index.addresses(row.ref for row in old)
        states = {
            f"{addresses[row.ref]:x}": _state((targets.get(row.ref) or source.target(row)).before)
            for row in old
            if row.ref in addresses
        }
        if old:
            self._indexer.renew(list(self._read(row.ref for row in old).values()))
            self._index.commit(self._signature())
            self._version += 1
            if isinstance(source, JournalRows):
                self._publisher.after_edit()
        cards = self._cards({*found, *(row.ref for row in old)}).values()
        answer = {"rows": list(cards), "before": states, "refused": refused}
        return answer | {"totals": self._totals(), "state": self.state()}

    def last_edited(self, _: Record) -> Record:
        """Gives the card of the row with the newest correction, which may be yesterday's."""
        self._follow()
        cards = self._cards(refs := self._source.last_corrected(_MOST_CARDS // 10))
        row = next((cards[ref] for ref in refs if "undo" in cards.get(ref, ())), None)
        return {"row": row, "state": self.state()}

    def row(self, key: str) -> ReviewRow | None:
        if key not in self.shown and (ref := self._ref(key)) is not None:
            self._cards([ref])
        return self.shown.get(key)

    def _open(self, before: RowSource | None = None) -> None:
        """Nothing is changed unless the results can be read."""
        path, options = self._path, self._options
        source = (
            JournalRows(path) if path_for(path).exists() else FileRows(path, self._index.database, before)
        )
        try:
            results = ReviewResults(source, options.moved_to, options.where)
            sample = (row for row, _ in zip(results.shown(source.rows()), range(_TRUTH_SAMPLE), strict=False))
            tagger = Tagger(results, options.truth_column, sample)
        except BaseException:
            source.close()
            raise
        self._source: RowSource = source
        self._results, self._tagger, self._card_maker = results, tagger, Cards(results, tagger, lambda: None)
        self.originals = Originals(results, options.no_remote)
        self._about: Record = self._card_maker.about() | {"where": options.where}
        for about, step in zip(self._about["steps"], results.steps, strict=True):
            is_needed = any(step.name in other.settings.get("needs", ()) for other in results.steps)
            about |= controls(step, source.schema) | {"isNeeded": is_needed}
        self._outline = _digest([self._about["steps"], self._about["pairs"]])
        self._index.start(self._signature())
        self._indexer = Indexer(source, self._index, results, tagger, self._card_maker)
        self._lists: LRUCache[str, _RowList] = LRUCache(6)
        self._known_totals: tuple[int, Record] | None = None
        self._is_prepared = False
        self.shown.clear()
        until = time.monotonic() + (_FIRST_SECONDS if self._index.count < _TRUTH_SAMPLE else 0)
        while self._indexer.step() and time.monotonic() < until:
            pass

    def _signature(self) -> str:
        code = source_digest(*(Path(one.__file__ or "").parent for one in (review, results_package)))
        return _digest([code, self._source.signature, self._tagger.truth_columns])

    def _follow(self) -> None:
        """Takes in what other writers have done."""
        if self._source.is_replaced():
            source, originals, version = self._source, self.originals, self._indexer.version
            self._open(source)
            source.close()
            originals.close()
            self._version += version + 1
        elif self._source.has_news():
            self._indexer.notice()
            self._version += 1

    def _find_replacements(self, keys: Sequence[str]) -> None:
        """A row that a run has just made again would seem gone until the index has it."""
        refs = set(map(self._ref, keys))
        if refs - self._read(refs).keys():
            self._indexer.catch_up()

    def _list(self, name: str, choice: Choice) -> _RowList:
        known, version = self._lists.get(name), self._indexer.version
        if known is None or known.version != version:
            refs = self._index.select(choice, self._source.positions, self._results.group_column)
            if known is not None and len(known.refs):
                # Edited rows may no longer fit the choice. If they left, the next page would skip as many.
                fitting = np.isin(known.refs, refs)
                still_there = list(self._index.addresses(known.refs[~fitting].tolist()))
                kept, new = (
                    known.refs[fitting | np.isin(known.refs, still_there)],
                    refs[~np.isin(refs, known.refs)],
                )
                is_in_order = choice.order == "input" and not choice.differ and fitting.all()
                refs, added = (
                    (refs, 0) if is_in_order else (np.concatenate([kept, new]), known.added + len(new))
                )
            else:
                added = 0
            known = self._lists[name] = _RowList(refs, version, added)
        return known

    def _totals(self) -> Record:
        version = self._version + self._indexer.version
        if self._known_totals is None or self._known_totals[0] != version:
            self._known_totals = version, {"count": self._index.count, "tags": self._index.totals()}
        return self._known_totals[1]

    def _ref(self, key: object) -> int | None:
        with suppress(ValueError, TypeError):
            return next(iter(self._index.refs([int(key, 16) % 2**63]).values()), None)  # type: ignore[call-overload]
        return None

    def _read(self, refs: Iterable[int | None]) -> dict[int, Found]:
        wanted = {ref for ref in refs if ref is not None}
        rows = self._source.read({ref >> PART_BITS for ref in wanted}, {ref % 2**PART_BITS for ref in wanted})
        return {row.ref: row for row in rows if row.ref in wanted}

    def _cards(self, refs: Iterable[int]) -> dict[int, Record]:
        addresses = self._index.addresses(refs)
        found = list(self._read(addresses).values())
        histories = self._source.histories(found)
        return {one.ref: self._card(one, addresses[one.ref], histories[one.ref]) for one in found}

    def _card(self, found: Found, address: int, history: list[Corrections]) -> Record:
        target, (row,) = self._source.target(found), self._results.shown([found.record])
        card = self._card_maker.card(self._tagger.tagged(row), address, self._results.has_changed(row))
        self._card_maker.restore_urls(card, row.with_columns(found.record))
        key, stamp = card["key"], stamp_of(row.path or "")
        self.shown[key] = row
        if len(self.shown) > 2 * _MOST_CARDS:
            del self.shown[next(iter(self.shown))]
        if has_picture(row):
            # The stamp makes a browser ask again for a file that has changed.
            times = dict.fromkeys([*frame_times(self._results, row), *self._frames_without_boxes(row)])
            urls = ((at, f"picture/{key}?of={stamp}{'' if at is None else f'&time={at}'}") for at in times)
            card["pictures"] = list(urls) if stamp or not row.path else "not_found"
        if "changed" in card and self._results.has_changed(row, for_sure=True):
            card["isLocked"] = True
        elif stamp and has_picture(row):
            self._add_sizes(card, row, stamp)
        if playable(row):
            card["player"] = f"video/{key}?of={stamp}"
        if "group" in card:
            card["groupSize"] = self._index.count_of(("group", card["group"]))
        card["picture"] = f"{found.stored.content} {found.part.look}" if found.stored and found.part else ""
        return card | _ways(target.before, history)

    def _add_sizes(self, card: Record, row: ReviewRow, stamp: str) -> None:
        """A row that failed before the model saw it has no size, and boxes are drawn in its pixels."""
        for step, part in zip(self._results.steps, card["parts"], strict=True):
            if step.kind.form == "boxes" and "size" not in part and part.keys() & {"error", "corrected"}:
                if (key := (card["key"], stamp)) not in self._sizes:
                    self._sizes[key] = self.originals.size_of(row)
                part["size"] = self._sizes[key]

    def _frames_without_boxes(self, row: ReviewRow) -> Sequence[float]:
        """A box that the model missed can be drawn on any frame that it saw."""
        return (row.get("frame_times") or ()) if self._results.step("boxes") else ()

    def _apply(self, edit: Record, found: Found, target: TargetRow, history: list[Corrections]) -> None:
        (row,) = self._results.shown([found.record])
        if "from" in edit:
            states = {_state(one): one for one in history}
            if edit["from"] != _state(target.before) or edit["to"] not in states:
                raise Conflict(f"{row['id']} has been changed since, in another tab or by another command")
            target.part.corrections = dict(states[edit["to"]])
            return
        if self._results.has_changed(row, for_sure=True):
            raise VlmbatchError(
                f"the file of {row['id']} changed after the run; run it again, and then edit it"
            )
        if "keep" in edit["values"] and self._results.group_column:
            self._check_keeper(row, edit.get("keeper"))
        correct_row(target, self._source.fields, edit["values"], edit["seen"], edit["picture"])

    def _check_keeper(self, row: ReviewRow, seen: str | None) -> None:
        """People delete all but the keeper."""
        if row.path and not os.path.isfile(row.path):
            raise VlmbatchError(f"{row['id']} is no longer there, so it cannot be the one to keep")
        if seen and not any(one.record["keep"] for one in self._read([self._ref(seen)]).values()):
            raise Conflict(f"another keeper has been chosen for the group of {row['id']} meanwhile")


def playable(row: ReviewRow) -> str | None:
    """Gives the path of the row's video, which is the only kind of file that is served as it is."""
    is_video = row.is_video and has_picture(row) and kind_of(extension(row.file_name), "image") == "video"
    return row.path if is_video and os.path.isfile(row.path or "") else None


def _ways(now: Corrections, history: list[Corrections]) -> Record:
    """Names a row's state, the one before it first arose, and the newest one that arose from it."""
    states = [*map(_state, history), state := _state(now)]
    parents = {one: before for before, one in reversed(list(zip([None, *states], states, strict=False)))}
    later = next((one for one in reversed(states) if parents[one] == state), None)
    ways = {"state": state, "undo": parents[state], "redo": later}
    return {name: one for name, one in ways.items() if one is not None}


def _state(corrections: Corrections) -> str:
    return _digest(corrections) if corrections else ""


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
