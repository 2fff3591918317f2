"""All the inputs of a run as one stream of rows."""

import os
import stat
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError, option_name
from vlmbatch.inputs.discover import SourceFinder
from vlmbatch.inputs.files import FileSource, FolderSource, Source
from vlmbatch.inputs.left_out import describe_left_out
from vlmbatch.inputs.manifest import file_mode
from vlmbatch.inputs.names import shown
from vlmbatch.inputs.table import ManifestSource
from vlmbatch.inputs.values import as_text, column_names, holds, merge_fields
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row


class Dataset:
    """The rows of all inputs, in order. It can be iterated again, unless `streamed`.

    `schema` has the carried columns. A row's cells fit it, and lack the columns that its own input lacks.
    `names` has those columns and the fields nested in them, such as `data.title`, and a result's `places`.
    """

    def __init__(
        self, sources: list[Source], notes: list[str], options: InputOptions, stack: ExitStack
    ) -> None:
        self._sources = sources
        self._options = options
        self._stack = stack
        self.notes = notes
        self.streamed = any(source.streamed for source in sources)
        self.has_video = any(source.has_video for source in sources)
        merged = pa.schema(merge_fields(*(pa.schema(source.columns) for source in sources)))
        self._as_text = {
            name
            for source in sources
            for name, kind in source.columns.items()
            if not holds(merged.field(name).type, kind, name not in source.wide_integers)
        }
        self.schema = pa.schema(f.with_type(pa.string()) if f.name in self._as_text else f for f in merged)
        places = (name for source in sources for name in source.places if name != "frame_times")
        self.places = list(dict.fromkeys(places))
        self.names = [*column_names(self.schema), *self.places]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Row]:
        for source in self._sources:
            for row in source.rows():
                row.columns = [*self.names, *source.late_columns] if source.late_columns else self.names
                for name in self._as_text:
                    if name in row.cells:
                        row.cells[name] = as_text(row.cells[name])
                yield row

    @property
    def types(self) -> dict[str, pa.DataType | None]:
        """Of the carried columns. A pipe's are not known, as they may be those of nulls."""
        return {field.name: None if self.streamed else field.type for field in self.schema}

    @property
    def first_manifest(self) -> str | None:
        found = (source.manifest.path for source in self._sources if isinstance(source, ManifestSource))
        return next(found, None)

    @property
    def unlisted(self) -> list[str]:
        """The folders that could not be listed, and each manifest's first unreadable line."""
        return sorted(name for source in self._sources for name in source.unlisted)

    @property
    def is_complete(self) -> bool:
        """Whether an id that no row had is surely absent. This is known once all rows are read."""
        return not self.unlisted

    def left_out(self) -> list[str]:
        """Name the kinds of files that were left out, such as `3 videos (--media all takes them)`."""
        return describe_left_out(
            sum((source.left_out for source in self._sources), Counter[str]()), self._options
        )

    def count(self) -> int | None:
        return None if self.streamed else sum(source.count() for source in self._sources)

    def covers(self, path: Path) -> bool:
        """Tell whether this path is an input, or would be one if it existed."""
        real_path = os.path.realpath(path)
        return any(source.covers(real_path) for source in self._sources)


def open_inputs(
    inputs: Sequence[str], options: InputOptions, stdin: BinaryIO | None = None, *, no_remote: bool = False
) -> Dataset:
    """Scan the manifest files, list the buckets, and wait for a pipe's first row."""
    if list(inputs).count("-") > 1:
        raise UsageError("stdin can be read only once, but - is given twice.")
    if options.root is not None and not os.path.isdir(options.root):
        raise VlmbatchError(f"{option_name('root')} {shown(str(options.root))} is not a folder.")
    stdin = stdin or getattr(sys.stdin, "buffer", None)
    if stdin is not None and stdin.closed:
        stdin = None
    has_data = stdin is not None and not stat.S_ISCHR(file_mode(stdin))  # a terminal or /dev/null has none
    with ExitStack() as stack:
        finder = SourceFinder(options, stack, no_remote)
        sources: list[Source] = []
        for name in map(os.fspath, inputs or ["-" if has_data else "."]):
            sources += finder.stdin(stdin) if name == "-" else finder.sources(name)
        if sources and all(isinstance(source, FolderSource | FileSource) for source in sources):
            options.refuse_unused("root", "image_column", "id_column", why="without a manifest")
        return Dataset(sources, finder.notes, options, stack.pop_all())
