import json
import signal
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

pytestmark = [pytest.mark.long, pytest.mark.skipif(find_spec("ray") is None, reason="Ray is an extra")]
LOCAL = "--ray", "local", "--ray-workers", 2


@pytest.fixture
def env(desk, monkeypatch):
    """Should a new Ray start its usage reporter after all, this file keeps it from asking the network."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    desk.write("home/ray_bootstrap_config.yaml", "provider: {type: local}\n")
    return {"HOME": str(desk.folder / "home"), "ECHO_SECONDS": "0.03"}


def test_two_workers_with_one_killed_halfway_give_the_output_of_one_process(desk, env):
    ids = desk.photos(80)
    desk.write("photos/11.jpg", "decode")
    desk("caption", "photos", "-o", "single.parquet")
    desk("caption", "photos", "-o", "ray.parquet", "--limit", 5)
    desk.log.write_text("")
    process = desk.start(
        "caption", "photos", "-o", "ray.parquet", *LOCAL, env=env | {"ECHO_DIE_AT": "photo 40"}
    )
    _, err = process.communicate(timeout=240)
    assert process.returncode == 3, err.decode()
    assert Path("ray.parquet").read_bytes() == Path("single.parquet").read_bytes()
    assert Path(f"{desk.log}.died").exists()
    rows = [event for event in map(json.loads, desk.log.read_text().splitlines()) if "row" in event]
    assert {event["row"] for event in rows} == set(ids[5:])
    assert len({event["pid"] for event in rows} - {process.pid}) >= 2


def test_inspect_and_crops_give_the_output_of_one_process(desk, env):
    desk.photos(4)
    steps = [("inspect", ""), ("localize", 'query = "a"\nwhen = "FALSE"'), ("caption", 'crops = "localize"')]
    desk.write("job.toml", "".join(f'[[step]]\ntask = "{task}"\n{more}\n' for task, more in steps))
    for out in ("single.jsonl", "ray.jsonl"):
        desk("run", "job.toml", "photos", "-o", out, "--limit", 1)
        desk.correct(out, {"id": "00.jpg", "localize": [{"label": "a", "x1": 0, "y1": 0, "x2": 2, "y2": 2}]})
    desk("run", "job.toml", "photos", "-o", "single.jsonl")
    process = desk.start("run", "job.toml", "photos", "-o", "ray.jsonl", "--ray", "local", env=env)
    assert process.wait(timeout=240) == 0, process.stderr.read().decode()
    assert desk.rows("ray.jsonl") == desk.rows("single.jsonl")
    assert (desk.rows("ray.jsonl")[0]["caption"], desk.column("ray.jsonl", "inspect_width")) == (
        ["pho"],
        [7] * 4,
    )


def test_sigterm_saves_and_leaves_no_process_behind(desk, env):
    ids = desk.photos(400)
    process = desk.start("caption", "photos", "-o", "out.jsonl", *LOCAL, "--batch-size", 2, env=env)
    desk.wait_until(lambda: len(desk.events("row")) > 20, seconds=240)
    started = psutil.Process(process.pid).children(recursive=True)
    assert not [each for each in started if "dashboard/dashboard.py" in " ".join(each.cmdline())]
    process.send_signal(signal.SIGTERM)
    assert process.wait(timeout=60) == 143
    saved = desk.column("out.jsonl")
    assert saved
    assert sorted(desk("caption", "photos", "-o", "out.jsonl").ran) == sorted(set(ids) - set(saved))
    desk.wait_until(lambda: not any(map(is_alive, started)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class LocalActor:
    """Ray's calling convention, without its processes: four real deaths would take half a minute."""

    def __init__(self, worker):
        self.worker = worker

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *arguments: partial(getattr(self.worker, name), *arguments))


def test_a_row_that_kills_each_worker_fails_alone(desk, env, monkeypatch):
    from vlmbatch.run import ray as executor

    def run(worker, plan, needed, rows, run=executor.Worker.run):
        if "02.jpg" in [row.id for row in rows]:
            raise executor.RayActorError()
        return run(worker, plan, needed, rows)

    placed = SimpleNamespace(remote=lambda *arguments: LocalActor(executor.Worker(*arguments)))
    ray = SimpleNamespace(
        remote=lambda **_: lambda _: SimpleNamespace(options=lambda **_: placed),
        wait=lambda calls, timeout: (calls, []),
        get=lambda call, timeout: call(),
    )
    monkeypatch.setattr(executor, "ray", ray)
    monkeypatch.setattr(executor, "connected", lambda address: nullcontext([{"CPU": 2}]))
    monkeypatch.setattr(executor.Worker, "run", run)
    captions = [None if number == 2 else f"photo {number}" for number, _ in enumerate(desk.photos(20))]
    assert desk("caption", "photos", "-o", "out.jsonl", "--ray", "stand-in").code == 3
    assert desk.column("out.jsonl", "caption") == captions
    assert desk.rows("out.jsonl")[2]["error_kind"] == "out_of_memory"


def test_one_worker_for_each_gpu_or_else_each_node(env):
    from vlmbatch.run.ray_cluster import worker_shapes

    nodes = [{"CPU": 0}, {"CPU": 8}, {"CPU": 9, "GPU": 2}]
    assert worker_shapes(nodes, "auto", None) == [{"num_cpus": 4, "num_gpus": 1}] * 2
    assert worker_shapes(nodes, "auto", 4) == [{"num_cpus": 2, "num_gpus": 0.5}] * 4
    assert worker_shapes(nodes, "cpu", None) == [{"num_cpus": 8}, {"num_cpus": 9}]
    assert worker_shapes([{"CPU": 1}], "auto", 3) == [{"num_cpus": 0.33}] * 3
