"""A journal that has been read: its notes, an index of its rows, and the output that they make."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.text import unreadable
from vlmbatch.results import formats
from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.index import Index, StoredRow
from vlmbatch.store.journal import JournalNotes, RowBody


class Ledger:
    def __init__(self, file: BinaryIO, path: Path | None = None) -> None:
        """Without `path`, it starts empty."""
        self.file = file
        self.notes = JournalNotes()
        self.index = Index(journal.scan(file, path, self.notes) if path else ())

    def body(self, stored: StoredRow) -> RowBody:
        return journal.read_body(self.file, stored.at, stored.length)

    def rows(self) -> Iterator[tuple[Record, int]]:
        """The output's rows, each with its rough size in bytes."""
        layout = self.notes.layout(self.index.columns())
        for _, stored in self.index.in_order():
            for row in layout.flatten(stored.head.id, stored.head.source, *self.body(stored)):
                yield row, stored.length

    def write(self, file: BinaryIO, parquet: bool) -> pa.Schema:
        schema = self.notes.layout(self.index.columns()).schema
        if parquet:
            about = {"format": journal.FORMAT, "settings": self.notes.settings and self.notes.settings.values}
            formats.write_parquet(file, self.rows(), schema, about)
        else:
            formats.write_jsonl(file, self.rows())
        return schema

    def compacted(self, inputs: int) -> Iterator[bytes]:
        """The lines of a journal that has each row once, in the slot of its position."""
        assert self.notes.settings is not None
        yield journal.note_line(journal.header_note(self.notes.settings))
        yield journal.note_line(journal.fields_note(self.notes.fields))
        for name in self.index.columns():
            yield journal.note_line(journal.columns_note(name, *self.notes.columns[name]))
        for position, (head, at, length) in self.index.in_order(inputs):
            yield journal.row_line(head._replace(slot=position), journal.raw_body(self.file, at, length))
        yield journal.note_line({"output": self.notes.outputs[-1]})


@contextmanager
def read_ledger(output: Path) -> Iterator[Ledger]:
    """For reading only. It takes no lock, so a run may be going."""
    path = journal.path_for(output)
    try:
        file = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError as error:
        cause = f"has no {path.name} beside it; copy that too" if output.exists() else "does not exist"
        raise VlmbatchError(f"{output} {cause}.") from error
    except OSError as error:
        raise unreadable(str(path), error) from error
    with file:
        ledger = Ledger(file, path)
        try:
            yield ledger
        finally:
            ledger.index.close()
