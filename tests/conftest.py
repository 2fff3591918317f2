import gc
import logging
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vlmbatch.cli.app import run

pytest_plugins = ["desk"]
pytest.register_assert_rewrite("cli.doc_checks")
ROOT = Path(__file__).resolve().parents[1]


def pytest_collection_modifyitems(items):
    """A worker takes whole files. One takes all real weights, first, so each model is set up once."""
    items.sort(key=lambda item: item.get_closest_marker("real_model") is None)
    for item in items:
        is_real = item.get_closest_marker("real_model")
        item.add_marker(
            pytest.mark.xdist_group("real" if is_real else f"{item.path.parent.name}/{item.path.stem}")
        )


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Loading a model collects garbage, which takes half a second if it has to visit all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Keeps tests out of the user's cache folder. Compiled kernels last from run to run, in the checkout."""
    home, kernels = tmp_path_factory.mktemp("cache"), ROOT / ".pytest_cache" / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (home / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLMBATCH_CACHE_HOME", str(home))
        yield home
    shutil.rmtree(home)


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def smolvlm():
    """The real model, loaded once for all tests."""
    from vlmbatch.options import ModelOptions
    from vlmbatch.run.session import Session

    options = ModelOptions("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32", detail="low", device="cpu")
    with Session(options) as session:
        yield session


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return str(tiny.build("smolvlm", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Twelve files, each of another size and look."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number in range(12):
        blocks = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8))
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
