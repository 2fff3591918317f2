import logging
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from toy_model import ROOMY, ToyRunner, request, run

from vlmbatch.cache import CacheTable
from vlmbatch.engine.requests import Generate

WRITER = """
import itertools, sys, numpy as np
from pathlib import Path
from vlmbatch.cache import CacheTable
cache = CacheTable("features", "m", Path(sys.argv[1]), 2_000_000)
for n in itertools.count():
    cache.write(str(n % 90), {"tokens": np.full(9000, n % 90)})
    if n == 60:
        print(flush=True)
"""


def encode(folder, images, model="m"):
    runner = ToyRunner()
    with closing(CacheTable("features", model, folder, 10**6)) as disk:
        return run(
            [request([Generate(9)], image=image) for image in images], runner=runner, disk=disk
        ), runner.encoded


def test_a_second_run_skips_the_tower_but_another_model_does_not(tmp_path):
    first, _ = encode(tmp_path, [1, 2])
    second, encoded = encode(tmp_path, [1, 2, 3])
    assert second[:2] == first and encoded == ["image 3"]
    assert encode(tmp_path, [1], "another")[1] == ["image 1"]


def test_the_size_cap_drops_what_was_used_longest_ago(tmp_path):
    with closing(CacheTable("features", "m", tmp_path, 500_000)) as cache:
        for number in range(30):
            cache.write(str(number), {"tokens": np.zeros(10_000)})
            assert cache.read("0")
        assert cache.read("29") and not cache.read("1")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 500_000


@pytest.mark.parametrize("place", [0, 0.3, 0.6, 0.9])
def test_damage_costs_time_and_changes_no_result(tmp_path, place):
    first, _ = encode(tmp_path, range(40))
    [file] = tmp_path.iterdir()
    content = bytearray(file.read_bytes())
    start = int(len(content) * place)
    content[start : start + 3000] = b"\x07" * 3000
    file.write_bytes(content)
    assert encode(tmp_path, range(40))[0] == first


def test_concurrent_runs_that_are_killed_leave_it_sound(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) for _ in range(2)
    ]
    for writer in writers:
        assert writer.stdout.readline()
    for writer in writers:
        writer.kill()
        writer.communicate()
    with closing(CacheTable("features", "m", tmp_path, 2_000_000)) as cache:
        found = {number: arrays for number in range(90) if (arrays := cache.read(str(number)))}
    assert found and all((arrays["tokens"] == number).all() for number, arrays in found.items())


@pytest.mark.parametrize("trouble", ["no folder", "read-only", "locked", "locked later"])
def test_a_cache_that_cannot_be_used_is_reported_once_and_stops_nothing(
    tmp_path, monkeypatch, caplog, trouble
):
    monkeypatch.setattr("vlmbatch.cache._LOCK_SECONDS", 0.05)
    monkeypatch.setattr(logging.getLogger("vlmbatch"), "propagate", True)
    wanted, _ = encode(tmp_path / "sound", range(30))
    encode(folder := tmp_path / "cache", [0])
    with closing(sqlite3.connect(next(folder.iterdir()))) as other, ExitStack() as stack:
        statements, connect = [], sqlite3.connect

        def spied(path, **settings):
            mode = "ro" if trouble == "read-only" else "rwc"  # permissions would not bind root
            database = connect(f"file:{path}?mode={mode}", uri=True, **settings)
            database.set_trace_callback(statements.append)
            return database

        monkeypatch.setattr(sqlite3, "connect", spied)
        if trouble == "locked":
            other.execute("BEGIN EXCLUSIVE")
        place = next(folder.iterdir()) if trouble == "no folder" else folder
        disk = stack.enter_context(closing(CacheTable("features", "m", place, 10**6)))
        if trouble == "locked later":
            assert disk.read("image 0")
            statements.clear()
            other.execute("BEGIN EXCLUSIVE")
        runner = ToyRunner()
        assert (
            run([request([Generate(9)], image=image) for image in range(30)], ROOMY, runner, disk) == wanted
        )
    assert len(caplog.messages) == 1 and "goes on without it" in caplog.messages[0]
    if trouble == "read-only":
        assert "image 0" not in runner.encoded
    else:
        assert len(statements) < 10, "each row would wait for the lock"


def test_cached_rows_share_a_step_however_few_tiles_it_may_encode(tmp_path):
    first, _ = encode(tmp_path, range(4))
    runner, requests = ToyRunner(), [request([Generate(9)], image=image) for image in range(7)]
    with closing(CacheTable("features", "m", tmp_path, 10**6)) as disk:
        assert run(requests, replace(ROOMY, step_tiles=1), runner, disk)[:4] == first
    assert [sum(length > 1 for length in step) for step in runner.steps[:3]] == [5, 1, 1]


def test_memory_keeps_the_recent_features_that_fit_and_passes_over_larger_ones():
    def encoded(feature_bytes):
        runner, plan = ToyRunner(), replace(ROOMY, rows=1, feature_bytes=feature_bytes)
        run([request([Generate(2)], image=image) for image in (1, 2, 1, 3, 1, 2)], plan, runner)
        return [int(key.split()[1]) for key in runner.encoded]

    (one,) = ToyRunner().encode(request([Generate(2)], image=1).visuals)
    size = sum(array.nbytes for array in one.values())
    assert encoded(2 * size) == [1, 2, 3, 2] and encoded(size - 1) == [1, 2, 1, 3, 1, 2]
