import functools

import mlx.core as mx
import pytest
import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a tiny model's name to its folder."""
    return functools.cache(lambda name: tiny.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(autouse=True)
def uncompiled():
    """On a CPU, MLX runs a C++ compiler for a second over each fused function that it meets."""
    if not mx.is_available(mx.gpu):
        mx.disable_compile()
    yield
    mx.enable_compile()
