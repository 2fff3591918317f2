import logging
import signal

import numpy as np
import pytest
import tiny
from PIL import Image

from vlmbatch.cli.app import run
from vlmbatch.options import ModelOptions
from vlmbatch.session import Session


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    return str(tiny.build("smolvlm", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="package")
def session(tiny_model):
    with Session(ModelOptions(tiny_model, dtype="float32", batch_size=4)) as session:
        yield session


@pytest.fixture(scope="package")
def pictures(tmp_path_factory):
    """Twelve files, each of another size and look."""
    folder, dice = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number in range(12):
        blocks = Image.fromarray(dice.integers(0, 256, (3, 3, 3), np.uint8))
        blocks.resize((20 + 9 * number, 130 - 7 * number)).save(folder / f"{number:02}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def command(capfd, monkeypatch):
    """The command line in this process. It gives the exit code, stdout and stderr."""
    log = logging.getLogger("vlmbatch")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield lambda *arguments: (run(list(map(str, arguments))), *capfd.readouterr())
    for number, handler in handlers.items():
        signal.signal(number, handler)
