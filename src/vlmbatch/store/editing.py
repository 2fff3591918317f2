"""Saves corrections to an output, also while a run is writing it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from vlmbatch.errors import VlmbatchError
from vlmbatch.store import corrections
from vlmbatch.store.journal import Journal, NotADatabase, path_for
from vlmbatch.store.lock import OutputBusy, OutputLock
from vlmbatch.store.migrate import open_journal
from vlmbatch.store.publish import Publisher
from vlmbatch.store.store import writing

log = logging.getLogger("vlmbatch")


class _NothingToSave(Exception):
    pass


def save_corrections(
    output: Path, find: Callable[[Journal], Sequence[corrections.Change]], is_edited: bool = False
) -> None:
    """Saves all that `find` gives, or nothing. No other process changes the journal while it looks.

    `is_edited` says that the output itself may hold edits, and is then to be kept under another name.
    """

    def change(journal: Journal) -> None:
        if not journal.format or journal.notes.settings is None or not journal.has_rows():
            raise VlmbatchError(f"{output} has no rows to correct.")
        if not (changes := find(journal)) and not is_edited:
            raise _NothingToSave
        corrections.add(journal, changes)

    with writing(output), suppress(_NothingToSave):
        if _publish(output, change, is_edited):
            return
        try:
            journal = Journal(output, path_for(output))
        except NotADatabase:  # an older release is running
            raise OutputBusy(output) from None
        with closing(journal), journal.transaction():
            journal.read_notes()
            change(journal)
        if not _publish(output, lambda _: None, is_edited):  # in case the run has ended meanwhile
            log.info(f"A run is writing {output}, and will publish the corrections there.")


def _publish(output: Path, change: Callable[[Journal], None], is_edited: bool) -> bool:
    """Returns False if another process holds the output's lock."""
    with ExitStack() as stack:
        try:
            stack.callback((lock := OutputLock(output)).release)
            journal = stack.enter_context(closing(open_journal(output)))
        except OutputBusy:
            return False
        publisher = Publisher(journal, is_edited)
        if not is_edited:
            publisher.is_current()
        publisher.publish(lambda: change(journal))
        publisher.release(lock)
    return True
