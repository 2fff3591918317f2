import tracemalloc

import numpy as np

from vlmbatch.kernels.buffers import empty


def test_memory_is_used_again_only_when_its_last_view_is_gone():
    view = empty(300, 1001)[:, 5:].T[::2]
    other = empty(300, 1001)
    assert not np.may_share_memory(view, other)
    address = view.ctypes.data - 5 * 4
    del view
    squatter = np.empty(300 * 1001 * 4 + 64, np.uint8)
    assert empty(300, 1001).ctypes.data == address != squatter.ctypes.data and address % 64 == 0


def test_arrays_of_ever_new_sizes_do_not_pile_up():
    tracemalloc.start()
    try:
        for extra in range(200):
            empty(10**6 + extra)
        assert tracemalloc.get_traced_memory()[0] < 60 * 10**6
    finally:
        tracemalloc.stop()
