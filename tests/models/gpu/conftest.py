import gc
import shutil
from types import SimpleNamespace

import mlx.core as mx
import pytest
from models.families.conftest import checkpoint, uncompiled  # noqa: F401

from vlmbatch.models import devices


@pytest.fixture
def gpu(monkeypatch, cache_home):
    """Uses the GPU, or without one has MLX's CPU backend pose as a Mac's. No verdict is remembered yet."""
    shutil.rmtree(cache_home / "checks", ignore_errors=True)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    if not devices.has_gpu():
        facts = {"device_name": "Apple M2", "max_recommended_working_set_size": 11_453_251_584}
        monkeypatch.setattr(devices, "has_gpu", lambda: True)
        monkeypatch.setattr(mx, "device_info", lambda _: facts)
        monkeypatch.setattr(mx, "gpu", mx.cpu)
    yield
    shutil.rmtree(cache_home / "checks", ignore_errors=True)


@pytest.fixture
def two_devices(gpu, monkeypatch):
    """Tracks the process's one `default` device by name, while all the work stays on the real one."""
    state, facts = SimpleNamespace(default="gpu"), mx.device_info(mx.gpu)
    for name in ("cpu", "gpu"):
        monkeypatch.setattr(mx, name, name)
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: state.default)
    monkeypatch.setattr(mx, "set_default_device", lambda device: setattr(state, "default", device))
    monkeypatch.setattr(mx, "device_info", lambda one=None: facts if (one or state.default) == "gpu" else {})
    monkeypatch.setattr(mx, "stream", lambda _: pytest.fail("It would move every thread's work."))
    return state
