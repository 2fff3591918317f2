import grp
import os
import pwd
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from vlmbatch import cache
from vlmbatch.errors import UsageError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def entry(seed=0):
    words = np.random.default_rng(seed).integers(2**32, size=(50, 501), dtype=np.uint32)
    return {"name": "a", "scales": None, "odd": np.ones(3, np.int8), "words": words}


def days_ago(days):
    return (time.time() - days * 24 * 3600,) * 2


def is_entry(found, seed=0):
    return found.keys() == entry().keys() and all(
        np.array_equal(found[name], one) for name, one in entry(seed).items()
    )


def test_an_entry_is_made_once_and_is_mapped_with_no_open_file():
    before = len(os.listdir("/dev/fd"))
    assert is_entry(cache.cached("weights", "key", entry))
    found = cache.cached("weights", "key", pytest.fail)
    assert is_entry(found) and found["words"].ctypes.data % 64 == 0 and not found["words"].flags.writeable
    assert len(os.listdir("/dev/fd")) == before
    assert cache.read("weights", "another key") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:11],
        lambda content: content[:-1],
        lambda content: content[:9] + b"\xff" + content[10:],
        lambda content: content[:4096] + bytes(4096) + content[8192:],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    ],
)
def test_a_damaged_entry_is_made_again(home, damage):
    cache.write("weights", "key", entry())
    (file,) = (home / "weights").iterdir()
    sound = file.read_bytes()
    file.write_bytes(damage(sound))
    assert is_entry(cache.cached("weights", "key", entry)) and file.read_bytes() == sound


def test_an_entry_under_the_name_of_another_is_not_trusted(home):
    for seed in range(2):
        cache.write("weights", seed, entry(seed))
    one, other = (home / "weights").iterdir()
    one.replace(other)
    assert [cache.read("weights", seed) for seed in range(2)] == [None, None]


def test_a_home_that_cannot_be_written_costs_only_time(home):
    home.write_text("not a folder")
    assert is_entry(cache.cached("weights", "key", entry))


@pytest.mark.parametrize("place", ["", "kernels", "kernels/*"])
@pytest.mark.parametrize("way", ["world", "group", "owner"])
def test_nothing_that_another_user_can_write_is_read(home, monkeypatch, place, way):
    cache.write("kernels", "key", entry())
    path = next(home.glob(place)) if place else home
    if way == "owner":
        if os.geteuid():
            pytest.skip("only root can give a file away")
        os.chown(path, 4321, -1)
    else:
        monkeypatch.setattr(grp, "getgrgid", lambda number: grp.struct_group(("staff", "", number, [])))
        path.chmod(0o757 if way == "world" else 0o775)
    assert cache.read("kernels", "key") is None
    assert is_entry(cache.cached("kernels", "key", lambda: entry(1)), 1)


def test_a_shared_home_is_left_empty_and_the_run_says_so_once(home, caplog):
    home.mkdir()
    home.chmod(0o1777)
    assert not cache.write("kernels", 1, entry()) and not cache.write("weights", 2, entry())
    (message,) = caplog.messages
    assert f"other users can write to {home}; set VLMBATCH_CACHE_HOME" in message and not os.listdir(home)


def test_a_group_of_the_user_alone_may_write(home, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: pwd.struct_passwd(("me", "", 0, 0, "", "", "")))
    monkeypatch.setattr(grp, "getgrgid", lambda number: grp.struct_group(("me", "", number, [])))
    cache.write("kernels", "key", entry())
    home.chmod(0o775)
    assert is_entry(cache.read("kernels", "key"))


def test_writers_of_one_entry_do_not_disturb_each_other_or_a_reader(home):
    held = cache.cached("weights", "key", entry)

    def rewrite(_):
        cache.write("weights", "key", entry())
        return cache.read("weights", "key")

    with ThreadPoolExecutor(8) as pool:
        assert all(map(is_entry, [*pool.map(rewrite, range(40)), held]))
    assert len(list((home / "weights").iterdir())) == 1


def test_the_limit_evicts_what_was_used_longest_ago_but_nothing_of_this_run(home, monkeypatch):
    for seed in range(3):
        cache.write("weights", seed, entry(seed))
        os.utime(max((home / "weights").iterdir(), key=os.path.getmtime), days_ago(9 - seed))
    monkeypatch.setenv("VLMBATCH_CACHE_HOME_GB", "0.00035")
    cache.read("weights", 0)
    assert cache.write("weights", 3, entry(3)) and cache.read("weights", 1) is None
    assert cache.read("weights", 2) and not cache.write("weights", 4, entry(4))
    assert sum(file.stat().st_size for file in (home / "weights").iterdir()) <= 350_000
    monkeypatch.setenv("VLMBATCH_CACHE_HOME_GB", "plenty")
    with pytest.raises(UsageError, match="a number of gigabytes"):
        cache.write("weights", 5, entry())


def test_the_files_of_one_entry_go_together_once_it_is_long_unused(tmp_path):
    (folder := tmp_path / "vectors").mkdir()
    ages = {"a.lock": 179, "a.parquet": 400, ".a.parquet.tmp": 400, "b.lock": 181, "b.parquet.journal": 400}
    for name, days in ages.items():
        (folder / name).touch()
        os.utime(folder / name, days_ago(days))
    staying = cache.drop_unused(folder)
    assert set(staying) == set(folder.iterdir()) == {folder / name for name in list(ages)[:3]}


def test_a_table_keeps_what_is_read_and_drops_what_is_long_unused(home):
    with closing(cache.CacheTable("thumbnails", 1, delay=60)) as table:
        for seed in range(2):
            table.write(seed, entry(seed))
        assert is_entry(table.read(1), 1)
    with closing(sqlite3.connect(home / "thumbnails" / "thumbnails.sqlite")) as database, database:
        database.execute("UPDATE uses SET time = ?", days_ago(181)[:1])
    with closing(cache.CacheTable("thumbnails", 1, limit=10**7)) as table:
        assert is_entry(table.cached(1, pytest.fail), 1) and table.read(0) is None and table.read(1)
    with closing(cache.CacheTable("thumbnails", 2)) as table:
        assert table.read(1) is None


def test_a_table_in_a_shared_home_is_neither_read_nor_written(home, caplog):
    with closing(cache.CacheTable("thumbnails", 1)) as table:
        table.write(0, entry())
    home.chmod(0o1777)
    before = (file := home / "thumbnails" / "thumbnails.sqlite").read_bytes()
    with closing(cache.CacheTable("thumbnails", 1)) as table:
        assert all(is_entry(table.cached(0, lambda: entry(1)), 1) for _ in range(2))
    (message,) = caplog.messages
    assert "other users can write" in message and file.read_bytes() == before


def test_a_table_that_is_damaged_anywhere_gives_nothing_wrong_and_mends_itself(tmp_path):
    def values():
        with closing(cache.CacheTable("t", 1, tmp_path, 10**7, delay=60)) as table:
            return [table.cached(number, lambda number=number: {"n": number})["n"] for number in range(20)]

    values()
    sound, rng = (tmp_path / "t.sqlite").read_bytes(), random.Random(0)
    places = [at for at, byte in enumerate(sound) if byte]
    for at in rng.sample(places, 150):
        (tmp_path / "t.sqlite").write_bytes(sound[:at] + rng.randbytes(4) + sound[at + 4 :])
        assert values() == values() == list(range(20)), at
    (tmp_path / "t.sqlite").write_bytes(b"?" * 5000)
    values()
    with closing(cache.CacheTable("t", 1, tmp_path)) as table:
        assert table.read(19) == {"n": 19}


def test_a_second_process_compiles_nothing():
    pytest.importorskip("llvmlite")
    work = "from vlmbatch.kernels import compiler, elementwise; {}; print(elementwise.activate('silu', {}))"
    first, second = (
        subprocess.check_output([sys.executable, "-c", work.format(change, "compiler.np.arange(3)")])
        for change in ("pass", "del compiler._optimised")
    )
    assert first == second and b"0.731" in first
