import functools
from contextlib import ExitStack

import mlx.core as mx
import pytest
import tiny
from models.general import unbatched
from models.general.driving import open_session


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """From a tiny model's name to its folder."""

    @functools.cache
    def build(name):
        return (unbatched if name in unbatched.NAMES else tiny).build(name, tmp_path_factory.mktemp(name))

    return build


@pytest.fixture(scope="package")
def general(checkpoint):
    """From a tiny model's name to a session on the general path."""
    with ExitStack() as sessions:
        yield functools.cache(
            lambda name, kernels="tuned": sessions.enter_context(open_session(checkpoint(name), kernels))
        )


@pytest.fixture
def uncompiled():
    """On a CPU, MLX runs a C++ compiler for a second over each fused function that it meets."""
    mx.disable_compile()
    yield
    mx.enable_compile()
