from pathlib import Path

import pytest
import tiny

from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.results.schema import ResultSchema, to_table
from vlmbatch.rows import Media, Row
from vlmbatch.run.session import Session

SAMPLES = Path(__file__).resolve().parents[2] / "sample_data"


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """A tiny model, whose answers are noise that depends on the image and the prompt."""
    folder = tiny.build("smolvlm", tmp_path_factory.mktemp("tiny"))
    with Session(ModelOptions(str(folder), dtype="float32", device="cpu")) as session:
        yield session


@pytest.fixture(scope="session")
def quick_smolvlm():
    """The real model in a CPU's default precision, which measures its lean sooner than float32."""
    with Session(ModelOptions("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")) as session:
        yield session


@pytest.fixture
def row():
    def make(*media, **cells):
        """Each of `media` is the name of a sample photo, a Media or a PIL image."""
        found = [
            Media("image", str(SAMPLES / f"{one}.jpg")) if isinstance(one, str) else one for one in media
        ]
        found = [one if isinstance(one, Media) else Media("image", data=one) for one in found]
        return Row("row", media=tuple(found), cells=cells)

    return make


@pytest.fixture
def run():
    def records(session, task, rows, **media):
        """The rows as they are written, so every value has gone through its Arrow type."""
        options = MediaOptions(**media)
        layout = ResultSchema(task.fields(session.prompter))
        flat = [
            record
            for one in session.run(task, rows, options)
            for record in layout.flatten(one.row.id, one.row.source, one.records, {}, None)
        ]
        return to_table(flat, layout.schema).to_pylist()

    return records


@pytest.fixture(scope="session")
def dual(tmp_path_factory):
    """A tiny dual encoder. Its words mean nothing, but images that look alike get vectors that are alike."""
    folder = tiny.build("siglip", tmp_path_factory.mktemp("tiny"))
    with Session(ModelOptions(str(folder), dtype="float32", device="cpu")) as session:
        yield session
