import json

import pytest

from vlmbatch import diagnosis
from vlmbatch.models import devices
from vlmbatch.run.sweep import Trial, recommended


def test_bench_times_each_size_and_auto(command, tiny_model, pictures):
    code, out, err = command(
        "bench", pictures[0].parent, "-m", tiny_model, "--sizes", "4,1", "--max-tokens", 3
    )
    *table, verdict = out.splitlines()[1:]
    assert code == 0 and "Timing 12 rows" in err
    assert [line.split()[0] for line in table] == ["1", "4", "auto"]
    assert verdict.startswith("Recommended: --batch-size ")


def test_bench_says_why_it_has_nothing_to_time(command, tiny_model, tmp_path):
    (tmp_path / "empty.jpg").touch()
    code, _, err = command("bench", tmp_path, "-m", tiny_model)
    assert code == 1 and "Every row failed" in err and "empty.jpg" in err
    assert command("bench", tmp_path, "--sizes", "few")[0] == 2


@pytest.mark.parametrize(
    ("rates", "best"),
    [({1: 5, 8: 10, None: 9.8}, None), ({8: 9.9, 32: 10, None: 8}, 8), ({8: 9, 999: 20, None: 8}, 8)],
)
def test_bench_prefers_auto_then_the_smallest_and_never_what_did_not_fit(rates, best):
    assert recommended([Trial(size, rate, 0, size != 999) for size, rate in rates.items()]).size == best


def test_doctor_names_the_kernels_and_what_holds_them_back(command, monkeypatch):
    if not devices.is_tuned("auto"):
        pytest.skip("the tuned kernels are for Linux CPUs")
    code, out, _ = command("doctor")
    assert code == 0 and "kernels: tuned (" in out and "model cache: " in out
    monkeypatch.setenv("VLMBATCH_KERNELS", "mlx")
    monkeypatch.setattr(diagnosis.machine.shutil, "which", lambda program: f"/bin/{program}")
    found = json.loads(command("doctor", "--json")[1])
    assert found["kernels"] == "MLX's own"
    assert "Unset VLMBATCH_KERNELS" in found["advice"][0] and "mlx[cuda]" in found["advice"][1]


def test_doctor_reports_an_mlx_that_does_not_load(command, monkeypatch):
    def fail():
        raise ImportError("libmlx.so: cannot open shared object file")

    monkeypatch.setattr(devices, "has_gpu", fail)
    code, out, _ = command("doctor")
    assert code == 1 and "Fault: " in out and "libmlx.so" in out and "memory: " in out
