"""A journal that has been read: its notes, an index of its rows, and the output that they make."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.inputs.text import unreadable
from vlmbatch.results import formats
from vlmbatch.results.values import json_line
from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.index import Index, StoredRow
from vlmbatch.store.journal import JournalNotes, RowBody


class JournalContents:
    def __init__(self, file: BinaryIO, path: Path | None = None) -> None:
        """Without `path`, it starts empty."""
        self.file = file
        self.notes = JournalNotes()
        self.index = Index(journal.scan(file, path, self.notes) if path else ())

    def body(self, stored: StoredRow) -> RowBody:
        return journal.read_body(self.file, stored.at, stored.length)

    def rows(self) -> Iterator[tuple[Record, int]]:
        """The output's rows, each with its rough size in bytes."""
        result_schema = self.notes.result_schema(self.index.columns())
        for _, stored in self.index.in_order():
            for row in result_schema.flatten(stored.head.id, stored.head.source, *self.body(stored)):
                yield row, stored.length

    def write(self, file: BinaryIO, parquet: bool) -> pa.Schema:
        schema = self.notes.result_schema(self.index.columns()).schema
        if parquet:
            about = {"format": journal.FORMAT, "settings": self.notes.recorded}
            formats.write_parquet(file, self.rows(), schema, about)
        else:
            file.writelines(json_line(row) for row, _ in self.rows())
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

    def matches_file(self, path: Path) -> bool:
        """Tells whether the file has just these rows. Raises if replacing it could lose someone's work."""
        notes = self.notes
        if not path.exists() or (path.stat().st_size == 0 and not notes.outputs):  # as `mktemp` leaves it
            return False
        if written := files.find_signature(path, notes.outputs):
            return notes.closed and written is notes.outputs[-1]
        if notes.settings is None:
            raise VlmbatchError(
                f"{path} already exists, and has no journal beside it to resume from; "
                f"name another output, or replace it with {option_name('overwrite')}."
            )
        is_torn = self._is_torn_parquet if formats.is_parquet(path) else self._is_torn_jsonl
        if path.stat().st_size == 0 or is_torn(path):
            return False
        raise VlmbatchError(
            f"{path} has been changed since vlmbatch wrote it; move it away to go on from the journal, "
            f"or start afresh with {option_name('overwrite')}."
        )

    def _is_torn_jsonl(self, path: Path) -> bool:
        """Tells whether its whole lines are the journal's own, until one of the two is cut off."""
        expected = (json_line(row) for row, _ in self.rows())
        with open(path, "rb") as file:
            for number, line in enumerate(file):
                wanted = next(expected, None)
                if not line.endswith(b"\n"):
                    return number > 0 or (wanted or b"").startswith(line)
                if line != wanted:
                    return wanted is None and number > 0 and self.notes.is_cut_short
        return True

    def _is_torn_parquet(self, path: Path) -> bool:
        try:
            about = formats.read_footer(path)[1]
        except VlmbatchError:
            with open(path, "rb") as file:
                return file.read(4) == b"PAR1" and bool(self.notes.outputs)
        return self.notes.is_cut_short and about.get("settings") == self.notes.recorded


@contextmanager
def read_journal(output: Path) -> Iterator[JournalContents]:
    """Opens the journal for reading only. It takes no lock, so a run may be going."""
    path = journal.path_for(output)
    try:
        file = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError as error:
        cause = f"has no {path.name} beside it; copy that too" if output.exists() else "does not exist"
        raise VlmbatchError(f"{output} {cause}.") from error
    except OSError as error:
        raise unreadable(str(path), error) from error
    with file, closing((contents := JournalContents(file, path)).index):
        yield contents
