import io
from collections import namedtuple

import pyarrow as pa
import pytest

from vlmbatch.inputs import open_inputs
from vlmbatch.options import InputOptions


class Read(namedtuple("Read", "rows dataset")):
    @property
    def ids(self):
        return [row.id for row in self.rows]

    @property
    def cells(self):
        return [row.cells for row in self.rows]

    @property
    def errors(self):
        return [row.error and row.error.kind for row in self.rows]

    @property
    def types(self):
        return {field.name: field.type for field in self.dataset.schema}


class Trickle(io.BytesIO):
    """A pipe that gives a few bytes at a time."""

    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read1(self, _=-1):
        return super().read1(self.size)


@pytest.fixture(scope="session")
def read():
    """Reads inputs, and checks what must hold for every dataset."""

    def read(*inputs, stdin=None, chunk=2**16, **options):
        pipe = Trickle(stdin, chunk) if isinstance(stdin, bytes) else stdin
        with open_inputs([str(name) for name in inputs], InputOptions(**options), pipe) as dataset:
            rows = list(dataset)
            if not dataset.streamed:
                assert dataset.count() == len(rows)
                assert [row.id for row in dataset] == [row.id for row in rows]
        for field in dataset.schema:
            pa.array([row.cells.get(field.name) for row in rows], field.type)
        for row in rows:
            assert row.id and set(row.cells) <= set(dataset.schema.names)
            f"{row.id}{row.source}{row.origin}{row.scope}{row.extra}{row.error}".encode()
        return Read(rows, dataset)

    return read


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working directory, which is a fresh one."""
    monkeypatch.chdir(tmp_path)

    def write(name, content=b"x"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
