from importlib.util import find_spec

import pytest


@pytest.fixture(scope="module", autouse=find_spec("llvmlite") is not None)
def two_threads():
    """`make test` gives the other tests one thread, on which no two tasks could clash."""
    from vlmbatch.kernels.threads import pool

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        pool.cache_clear()
        assert pool().size == 2
    yield
    pool.cache_clear()
