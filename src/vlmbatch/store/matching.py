"""Which stored input belongs to one that was edited, touched, copied or moved."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from vlmbatch.inputs.names import is_url, stamp_of
from vlmbatch.rows import Media
from vlmbatch.store import identity
from vlmbatch.store.index import MOST_BY_CONTENT, RowKey
from vlmbatch.store.journal import PAGE, PLACE_MARK, StoredInput
from vlmbatch.store.store import Slot, Store

_ARCHIVE_ROUNDING = 2 * 10**9  # tar keeps times to the second, and zip and FAT to two
_PROOF_OF_MOVE = 100


class Match:
    """Claims the stored input for one of a run. A file is read only where its content has to decide."""

    def __init__(
        self, store: Store, key: RowKey, cells: str, media: Sequence[Media], content: str | None = None
    ) -> None:
        if content is not None:
            self.content = content
        self._store, self._index, self._key, self._media = store, store.index, key, media
        self.stored = self._index.claim_next(key)
        self.is_same = (
            self.stored is not None
        )  # whether `stored` was made from the media that the input has now
        self._may_replace = False  # whether an unclaimed input has its id
        if self.stored is None and self._index.unclaimed:
            self._search(cells)

    def slot(self, position: int) -> Slot:
        """Gives the input its place in the output."""
        may_replace = self.stored.may_replace if self.stored else self._may_replace
        return self._store.place(position, self.stored, self.is_same, may_replace)

    @cached_property
    def content(self) -> str:
        return identity.content_in_time(self._media, self._key.stamp)

    def renamed(self) -> StoredInput | None:
        """Finds results for the same content under an id that no longer has it."""
        key = self._key
        if not (key.stamp and len(self._index.old_order)):
            return None
        as_large = self._index.with_content(identity.sizes_in(key.stamp) + ":", key.prompt)
        if (len(as_large) < MOST_BY_CONTENT and not any(map(_has_left, as_large))) or not self.content:
            return None
        return next(filter(_has_left, self._index.with_content(self.content, key.prompt)), None)

    def _search(self, cells: str) -> None:
        key, same_id = self._key, self._index.with_id(self._key.id)
        if (same_id or key.prompt) and (stored := self._index.with_source(key, cells)) is not None:
            self.stored = self._index.claim(stored)
            self.is_same = stored.stamp == key.stamp or self._has_content(stored.content)
        else:
            self._claim_moved([one for one in same_id if one.prompt == key.prompt])
            self._may_replace = bool(same_id)

    def _claim_moved(self, candidates: list[StoredInput]) -> None:
        key = self._key
        for stored in candidates:
            if not key.stamp or identity.sizes_in(stored.stamp) != identity.sizes_in(key.stamp):
                continue
            if ":" not in key.stamp:  # for inline data, it is a hash of the content
                self.is_same = is_moved = not is_url(key.source or "") and "manifest" not in stored.errors
            elif self._is_renamed_folder(stored):
                self.is_same = is_moved = True
            elif content := stored.content or self._content_of_original(stored):
                self.is_same = is_moved = self._has_content(content)
            else:
                # Without a hash, a time that was only rounded is not trusted: the row runs again.
                is_moved = _looks_moved(stored, key)
                self.is_same = is_moved and stored.stamp == key.stamp
            if is_moved:
                self.stored = self._index.claim(stored)
                if stored.scope != key.scope:
                    moves = self._store.notes.moves.setdefault(stored.scope, {})
                    moves[key.scope] = moves.get(key.scope, 0) + 1
                return

    def _is_renamed_folder(self, stored: StoredInput) -> bool:
        """Once many files have proved to be the same, a `mv` of a million need not read them all."""
        key = self._key
        is_proved = self._store.notes.moves.get(stored.scope, {}).get(key.scope, 0) >= _PROOF_OF_MOVE
        return is_proved and stored.stamp == key.stamp and _looks_moved(stored, key)

    def _has_content(self, content: str) -> bool:
        return content.startswith(identity.sizes_in(self._key.stamp) + ":") and content == self.content

    def _content_of_original(self, stored: StoredInput) -> str:
        """An input that has no hash is still known while its file is untouched."""
        if len(self._media) != 1 or stamp_of(stored.source or "") != stored.stamp:
            return ""
        return identity.content_in_time([Media(self._media[0].kind, stored.source)], stored.stamp)


class UnclaimedInputs:
    """Tells, with no query and no file read, that no stored input can be a row's.

    With `follows_renames`, one of its size that is no longer under its own name may be.
    """

    def __init__(self, store: Store, follows_renames: bool) -> None:
        ids, self._sizes = array("q"), set[str]()
        for stored in _paged(store, store.index.absent().tolist()):
            ids.append(hash(stored.id))
            if follows_renames and stored.content and _has_left(stored):
                self._sizes.add(identity.sizes_in(stored.stamp))
        self._ids = np.sort(ids)

    def may_have(self, id: str, stamp: str) -> bool:
        at = self._ids.searchsorted(wanted := hash(id))
        return (
            bool(at < len(self._ids) and self._ids[at] == wanted) or identity.sizes_in(stamp) in self._sizes
        )


def drop_replaced(store: Store, scopes: set[str]) -> None:
    """Drops the absent inputs that newer ones replace, once all inputs, of `scopes`, were seen."""
    index, journal, moved = store.index, store.journal, _moved_inputs(store, scopes)
    for newer in _replacing(store):
        for older in index.with_id(newer.id):
            # A pipe may be a new input each time.
            is_known = newer.scope != "-" or older.source == newer.source
            is_known &= older.prompt.partition(PLACE_MARK)[2] == newer.prompt.partition(PLACE_MARK)[2]
            if is_known and newer.scope in (older.scope, moved.get(older.scope)):
                store.drop(older.key)
                break
        store.amend(newer._replace(may_replace=False))
    for stored in _paged(store, index.absent().tolist()):
        scope = moved.get(stored.scope, stored.scope)
        if scope in scopes and stored.id.endswith("/") and stored.errors == "not_found":
            store.drop(stored.key)  # a folder that could not be listed then, and now can
        elif scope != stored.scope:
            store.amend(stored._replace(scope=scope))
    journal.drop("is_retired")
    store.notes.moves.clear()


def _moved_inputs(store: Store, scopes: set[str]) -> dict[str, str]:
    """Maps each folder or manifest that was moved or copied to its new place.

    Two folders may share a file by chance, so more ids must have kept their content than changed it.
    """
    moves = [(old, new, rows) for old, counts in store.notes.moves.items() for new, rows in counts.items()]
    changed: Counter[tuple[str, str]] = Counter()
    for newer in _replacing(store) if moves else ():
        changed.update({(older.scope, newer.scope) for older in store.index.with_id(newer.id)})
    moved: dict[str, str] = {}
    for old, new, kept in moves:
        if (
            os.path.isabs(old)
            and old not in scopes
            and (kept > changed[old, new] or not os.path.lexists(old))
        ):
            moved = {first: new if later == old else later for first, later in moved.items()} | {old: new}
    return moved


def _replacing(store: Store) -> Iterator[StoredInput]:
    """Gives the present inputs that may replace an absent one."""
    keys = store.journal.query(
        "SELECT key FROM inputs WHERE may_replace AND NOT (is_retired OR is_unclaimed(key))"
    )
    return _paged(store, [key for (key,) in keys])


def _paged(store: Store, keys: list[int]) -> Iterator[StoredInput]:
    for start in range(0, len(keys), PAGE):
        yield from store.journal.inputs(keys[start : start + PAGE])


def _has_left(stored: StoredInput) -> bool:
    return identity.has_left(stored.id, stored.source, stored.stamp)


def _looks_moved(stored: StoredInput, key: RowKey) -> bool:
    """Tells, by name and time, the same file in another folder from a twin of the same size."""
    old, new = stored.source or "", key.source or ""
    if not os.path.isabs(old) or os.path.basename(old) != os.path.basename(new) or os.path.lexists(old):
        return False
    times = [stamp.partition("|")[0].partition(":")[2] for stamp in (stored.stamp, key.stamp)]
    return stored.stamp == key.stamp or (
        all(times) and abs(int(times[0]) - int(times[1])) <= _ARCHIVE_ROUNDING
    )
