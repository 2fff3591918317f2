"""All the inputs of a run as one stream of rows."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.files import Files, Folder
from vlmbatch.inputs.source import Source
from vlmbatch.inputs.walk import matches
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row


class Dataset:
    def __init__(self, sources: list[Source]) -> None:
        import pyarrow as pa

        self._sources = sources
        self.schema = pa.schema([])
        self.streamed = False
        self.has_video = any(source.has_video for source in sources)
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __iter__(self) -> Iterator[Row]:
        for source in self._sources:
            yield from source.rows()

    @property
    def passed_over(self) -> int:
        return sum(source.passed_over for source in self._sources)

    def count(self) -> int | None:
        return sum(source.count() for source in self._sources)

    def covers(self, path: Path) -> bool:
        return any(source.covers(os.path.realpath(path)) for source in self._sources)


def open_inputs(inputs: Sequence[str], options: InputOptions, stdin: BinaryIO | None = None) -> Dataset:
    sources: list[Source] = []
    for name in inputs or ["."]:
        if os.path.isdir(name):
            source: Source = Folder(name, options.media)
        else:
            source = Files([name] if os.path.exists(name) else matches(name), options.media)
        if not source.count():
            raise VlmbatchError(f"No images found in {name}.")
        sources.append(source)
    return Dataset(sources)
