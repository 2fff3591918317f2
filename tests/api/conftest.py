import threading
import time

import av
import numpy as np
import pytest
import tiny
from PIL import Image

import vlmbatch


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.build("smolvlm", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def load(checkpoint):
    defaults = {"dtype": "float32", "device": "cpu", "batch_size": 4, "workers": 2}
    return lambda **options: vlmbatch.Model(checkpoint, **defaults | options)


@pytest.fixture(scope="package")
def model(load):
    with load() as model:
        yield model


@pytest.fixture(scope="session")
def pixels():
    """Six pictures, coarse enough to stay different in one small tile."""
    blocks = np.random.default_rng(0).integers(0, 256, (6, 3, 4, 3), np.uint8)
    return list(blocks.repeat(10, 1).repeat(10, 2))


@pytest.fixture(scope="session")
def paths(pixels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, array in enumerate(pixels):
        Image.fromarray(array).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="package")
def captions(model, paths):
    """Each picture's caption of 8 tokens, from a call of its own."""
    texts = [next(model.caption(path, max_tokens=8)).caption for path in paths]
    assert len(set(texts)) == len(texts)
    return texts


@pytest.fixture(scope="session")
def clip(pixels, tmp_path_factory):
    """Three seconds long."""
    path = tmp_path_factory.mktemp("clips") / "clip.mp4"
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", 2, width=40, height=30)
        for array in pixels:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(array, "rgb24")))
        file.mux(stream.encode())
    return path


@pytest.fixture(scope="session")
def soon():
    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.002)

    return wait


class Gate:
    """Stands between the engine's steps, so that a test decides when the model gets on."""

    def __init__(self, model, monkeypatch, soon):
        self.service = next(iter(model._sessions.loaded.values())).service
        self.engine, self._soon = self.service.engine, soon
        self._steps, self._is_open = threading.Semaphore(0), False
        step = self.engine.step

        def gated():
            if not self._is_open:
                self._steps.acquire()
            step()

        monkeypatch.setattr(self.engine, "step", gated)

    @property
    def rows(self):
        """How many the engine has been given, and has not finished."""
        return len(self.service._unfinished)

    def wait_for(self, rows):
        self._soon(lambda: self.rows >= rows)

    def allow(self, steps):
        self._steps.release(steps)

    def open(self):
        self._is_open = True
        self._steps.release()

    def assert_cancelled(self):
        """No row is left, though the engine has had no step in which to finish one."""
        self._soon(lambda: self.rows == 0)
        self.open()
        self._soon(lambda: not self.engine.is_busy)


@pytest.fixture
def hold(monkeypatch, soon):
    gates = []
    yield lambda model: gates.append(Gate(model, monkeypatch, soon)) or gates[-1]
    for gate in gates:
        gate.open()
