import numpy as np
import pytest

pytest.importorskip("llvmlite")

from vlmbatch.kernels import kernel as kernels
from vlmbatch.kernels.language import I32, I64
from vlmbatch.kernels.target import host
from vlmbatch.kernels.threads import _KernelThreads


@kernels.kernel
def count_runs(code):
    """Notes how often each task ran and on which thread. A task first sleeps for so many microseconds."""
    runs, threads, sleeps = code.pointer(I64), code.pointer(I64), code.pointer(I32)
    with code.when(sleeps[code.task] > 0):
        code.call("usleep", I32, sleeps[code.task])
    code.ir.atomic_rmw("add", (runs + code.task).raw, I64(1), "seq_cst")
    threads[code.task] = code.call("pthread_self", I64)


def launcher(monkeypatch, size):
    pool = _KernelThreads(size)
    monkeypatch.setattr(kernels, "pool", lambda: pool)

    def launch(sleeps):
        runs, threads = np.zeros((2, len(sleeps) + 1), np.int64)
        count_runs(host())(len(sleeps), runs, threads, np.int32(sleeps))
        assert runs.tolist() == [1] * len(sleeps) + [0]
        return threads[:-1]

    return launch


@pytest.mark.parametrize("size", [1, 2, 5])
def test_every_task_runs_once_before_the_launch_returns(monkeypatch, size):
    launch, random = launcher(monkeypatch, size), np.random.default_rng(size)
    for tasks in [*range(12), *random.integers(200, size=100)]:
        assert len(set(launch((random.random(tasks) < 0.02) * 50))) <= size


def test_threads_keep_to_consecutive_tasks_and_relieve_a_slow_one(monkeypatch):
    threads = launcher(monkeypatch, 2)([20_000] * 20 + [0] * 20)
    assert np.count_nonzero(np.diff(threads)) <= 2
    assert threads[0] != threads[19]
