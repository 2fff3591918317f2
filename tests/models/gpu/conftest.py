import gc
import shutil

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
        monkeypatch.setattr(mx, "device_info", lambda: facts)
        monkeypatch.setattr(mx, "gpu", mx.cpu)
    yield
    shutil.rmtree(cache_home / "checks", ignore_errors=True)
