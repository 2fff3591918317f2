"""All the inputs of a run as one stream of rows."""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs.discover import Finder
from vlmbatch.inputs.files import Reach
from vlmbatch.inputs.formats import open_manifest
from vlmbatch.inputs.manifest import file_mode, from_stdin
from vlmbatch.inputs.names import shown
from vlmbatch.inputs.source import Notes, Source
from vlmbatch.inputs.table import ManifestSource
from vlmbatch.inputs.values import as_text, common_type
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row


class Dataset:
    """The rows of all inputs, in order. It can be iterated again, unless `streamed`.

    `schema` has the carried columns. A row's cells fit it, and lack the columns that its own input lacks.
    """

    def __init__(self, sources: list[Source], notes: list[str], stack: ExitStack) -> None:
        self._sources = sources
        self._stack = stack
        self.notes = notes
        self.streamed = any(source.streamed for source in sources)
        self.has_video = any(source.has_video for source in sources)
        self.schema, self._clashing = _unify(sources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Row]:
        for source in self._sources:
            clashing = [name for name in self._clashing if name in source.columns()]
            for row in source.rows():
                for name in clashing:
                    if name in row.cells:
                        row.cells[name] = as_text(row.cells[name])
                yield row

    @property
    def passed_over(self) -> int:
        return sum(source.passed_over for source in self._sources)

    def count(self) -> int | None:
        return None if self.streamed else sum(source.count() for source in self._sources)

    def covers(self, path: Path) -> bool:
        """Whether this path is an input, or would be one if it existed."""
        real_path = os.path.realpath(path)
        return any(source.covers(real_path) for source in self._sources)


def open_inputs(inputs: Sequence[str], options: InputOptions, stdin: BinaryIO | None = None) -> Dataset:
    """Manifest files are scanned here, and a pipe is waited for until its first row."""
    if list(inputs).count("-") > 1:
        raise UsageError("stdin can be read only once, but - is given twice.")
    if options.root is not None and not os.path.isdir(options.root):
        raise VlmbatchError(f"--root {shown(str(options.root))} is not a folder.")
    if stdin is None:
        stdin = getattr(sys.stdin, "buffer", None)
    notes = Notes()
    with ExitStack() as stack:
        finder = Finder(options, notes, stack)
        sources: list[Source] = []
        for name in map(os.fspath, inputs or ["-" if _carries_data(stdin) else "."]):
            sources += _open_stdin(stdin, options, notes, stack) if name == "-" else finder.sources(name)
        for source in sources:
            if isinstance(source, ManifestSource) and not source.streamed and not source.count():
                hint = "; to read the current folder, name it: ." if source.manifest.scope == "-" else "."
                notes.add(f"{source.manifest.name} is empty, so there is nothing to do for it{hint}")
        return Dataset(sources, notes, stack.pop_all())


def _carries_data(stdin: BinaryIO | None) -> bool:
    """A terminal does not, and nor does /dev/null."""
    return stdin is not None and not stdin.closed and not stat.S_ISCHR(file_mode(stdin))


def _open_stdin(
    stdin: BinaryIO | None, options: InputOptions, notes: Notes, stack: ExitStack
) -> list[Source]:
    if stdin is None or stdin.closed:
        raise VlmbatchError("stdin is closed; name a folder or a manifest.")

    def is_stdin(path: str) -> bool:
        with suppress(OSError):
            return stat.S_ISREG(file_mode(stdin)) and os.path.samestat(
                os.stat(path), os.fstat(stdin.fileno())
            )
        return False

    return [open_manifest(from_stdin(stdin, options.root), options, notes, stack), Reach(is_stdin)]


def _unify(sources: list[Source]) -> tuple[pa.Schema, list[str]]:
    """The schema over all inputs, and the columns that had to become text for it."""
    seen: dict[str, list[pa.DataType]] = {}
    for source in sources:
        for name, kind in source.columns().items():
            seen.setdefault(name, []).append(kind)
    wide = {name for source in sources for name in source.wide_integers}
    types = {name: common_type(kinds, name not in wide) for name, kinds in seen.items()}
    schema = pa.schema([(name, pa.string() if kind is None else kind) for name, kind in types.items()])
    return schema, [name for name, kind in types.items() if kind is None]
