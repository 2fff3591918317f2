"""Which stored row belongs to an input that was edited, touched, copied or moved."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from vlmbatch.inputs.names import is_url, stamp_of
from vlmbatch.rows import Media
from vlmbatch.store import identity
from vlmbatch.store.index import MOST_BY_CONTENT, RowKey, StoredRow
from vlmbatch.store.journal import RowHeader
from vlmbatch.store.store import Store

_ARCHIVE_ROUNDING = 2 * 10**9  # tar keeps times to the second, and zip and FAT to two
_PROOF_OF_MOVE = 100


class Match:
    """Claims the stored row of one input. A file is read only where its content has to decide."""

    def __init__(self, store: Store, key: RowKey, media: Sequence[Media], content: str | None = None) -> None:
        if content is not None:
            self.content = content
        self._store, self._index, self._key, self._media = store, store.contents.index, key, media
        self.stored: StoredRow | None = None
        self.is_same = False  # whether `stored` was made from the media that the input has now
        self.may_replace = False  # whether an unclaimed row has its id
        same_id = self._index.with_id(key.id)
        if (stored := self._index.with_source(key)) is not None:
            self.stored = self._index.claim(stored)
            self.is_same = stored.head.stamp == key.stamp or self._has_content(stored.head.content)
        else:
            self._claim_moved([one for one in same_id if one.head.prompt == key.prompt])
            self.may_replace = self.stored is None and bool(same_id)

    @cached_property
    def content(self) -> str:
        return identity.content_in_time(self._media, self._key.stamp)

    def renamed(self) -> StoredRow | None:
        """Finds a result for the same content under an id that no longer has it."""
        key, before = self._key, self._store.contents.opened_at
        sizes = identity.sizes_in(key.stamp) + ":"
        as_large = self._index.with_content(sizes, key.prompt, before) if key.stamp else []
        is_hopeless = len(as_large) < MOST_BY_CONTENT and not any(_has_left(one.head) for one in as_large)
        if is_hopeless or not self.content:
            return None
        found = self._index.with_content(self.content, key.prompt, before)
        return next((one for one in found if _has_left(one.head)), None)

    def _claim_moved(self, candidates: list[StoredRow]) -> None:
        key = self._key
        for stored in candidates:
            head = stored.head
            if not key.stamp or identity.sizes_in(head.stamp) != identity.sizes_in(key.stamp):
                continue
            if ":" not in key.stamp:  # for inline data, it is a hash of the content
                self.is_same = is_moved = not is_url(key.source or "") and "manifest" not in head.errors
            elif self._is_renamed_folder(head):
                self.is_same = is_moved = True
            elif content := head.content or self._content_of_original(head):
                self.is_same = is_moved = self._has_content(content)
            else:
                # Without a hash, a time that was only rounded is not trusted: the row runs again.
                is_moved = _looks_moved(head, key)
                self.is_same = is_moved and head.stamp == key.stamp
            if is_moved:
                self.stored = self._index.claim(stored)
                self._store.count_move(head.scope, key.scope)
                return

    def _is_renamed_folder(self, head: RowHeader) -> bool:
        """Once many files have proved to be the same, a `mv` of a million need not read them all."""
        key = self._key
        is_proved = self._store.contents.notes.moves[head.scope, key.scope] >= _PROOF_OF_MOVE
        return is_proved and head.stamp == key.stamp and _looks_moved(head, key)

    def _has_content(self, content: str) -> bool:
        return content.startswith(identity.sizes_in(self._key.stamp) + ":") and content == self.content

    def _content_of_original(self, head: RowHeader) -> str:
        """A row that has no hash is still known while its file is untouched."""
        if len(self._media) != 1 or stamp_of(head.source or "") != head.stamp:
            return ""
        return identity.content_in_time([Media(self._media[0].kind, head.source)], head.stamp)


def drop_replaced(store: Store, scopes: set[str]) -> Iterator[StoredRow]:
    """Drops and gives the absent rows that newer ones replace, once all inputs, of `scopes`, were seen."""
    index = store.contents.index
    moved = _moved_inputs(store, scopes)
    for newer in index.replacing():
        head = newer.head
        for older in index.with_id(head.id):
            # A pipe may be a new input each time.
            is_known = head.scope != "-" or older.head.source == head.source
            if is_known and head.scope in (older.head.scope, moved.get(older.head.scope)):
                yield older
                index.drop(older)
                break
        index.amend(newer, may_replace=0)
    for stored in index.absent():
        head = stored.head
        scope = moved.get(head.scope, head.scope)
        if scope in scopes and head.id.endswith("/") and head.errors == "not_found":
            index.drop(stored)  # a folder that could not be listed then, and now can
        elif scope != head.scope:
            index.amend(stored, scope=scope)
    store.forget_moves()


def _moved_inputs(store: Store, scopes: set[str]) -> dict[str, str]:
    """Maps each folder or manifest that was moved or copied to its new place.

    Two folders may share a file by chance, so more ids must have kept their content than changed it.
    """
    index, moves = store.contents.index, store.contents.notes.moves
    changed: Counter[tuple[str, str]] = Counter()
    for newer in index.replacing() if moves else ():
        changed.update({(older.head.scope, newer.head.scope) for older in index.with_id(newer.head.id)})
    moved: dict[str, str] = {}
    for (old, new), kept in moves.items():
        if (
            os.path.isabs(old)
            and old not in scopes
            and (kept > changed[old, new] or not os.path.lexists(old))
        ):
            moved = {first: new if later == old else later for first, later in moved.items()} | {old: new}
    return moved


def _has_left(head: RowHeader) -> bool:
    if ":" not in head.stamp:
        return head.id.isdigit()  # inline data without an id is known by its position
    return stamp_of(head.source or "") != head.stamp.partition("|")[0]


def _looks_moved(head: RowHeader, key: RowKey) -> bool:
    """Tells, by name and time, the same file in another folder from a twin of the same size."""
    old, new = head.source or "", key.source or ""
    if not os.path.isabs(old) or os.path.basename(old) != os.path.basename(new) or os.path.lexists(old):
        return False
    times = [stamp.partition("|")[0].partition(":")[2] for stamp in (head.stamp, key.stamp)]
    return head.stamp == key.stamp or (all(times) and abs(int(times[0]) - int(times[1])) <= _ARCHIVE_ROUNDING)
