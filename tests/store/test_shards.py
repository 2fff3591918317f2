import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from vlmbatch.run.selection import shard_of
from vlmbatch.store.reader import open_results


def run_shards(desk, count, *arguments, ending="jsonl", numbers=None):
    ran = []
    for number in range(count) if numbers is None else numbers:
        ran += desk(
            "caption", *arguments, "--shard", f"{number}/{count}", "-o", f"part-{number}.{ending}"
        ).ran
    return ran


def merge(desk, out="out.jsonl", *more):
    return desk("merge", *sorted(Path().glob("part-*"), reverse=True), "-o", out, *more)


def test_three_merged_shards_equal_one_run_also_after_inputs_are_added(desk, out):
    ids = desk.photos(30)
    desk.write("photos/07.jpg", "decode")
    rows = [{"image": f"photos/{id}", "label": number} for number, id in enumerate(ids)]
    ending = out.partition(".")[2]
    for taken, new in ((rows[::2], 15), ([*rows, rows[0]], 16)):
        desk.manifest("m.jsonl", taken)
        assert len(run_shards(desk, 3, "m.jsonl", ending=ending)) == new
        desk("caption", "m.jsonl", "-o", f"single.{ending}", "--overwrite")
        assert merge(desk, out).code == 0
        assert Path(out).read_bytes() == Path(f"single.{ending}").read_bytes()
    assert desk("caption", "m.jsonl", "-o", out).loads == []


def test_the_rule_for_shards_never_changes():
    assert [shard_of(id, 1000) for id in ("a.jpg", "猫.png", "17")] == [26, 476, 351]


def test_empty_shards_are_accepted(desk):
    ids = desk.photos(2)
    run_shards(desk, 5, "photos", ending="parquet")
    assert pq.read_table("part-0.parquet").num_rows * pq.read_table("part-4.parquet").num_rows == 0
    assert merge(desk).code == 0
    assert desk.column("out.jsonl") == ids
    assert open_results("out.jsonl").settings["model"] == "scripted/v1"


def test_absent_rows_come_last(desk):
    ids = desk.photos(9)
    run_shards(desk, 3, "photos")
    os.remove("photos/00.jpg")
    run_shards(desk, 3, "photos")
    merge(desk)
    assert desk.column("out.jsonl") == [*ids[1:], ids[0]]


def test_missing_shards_are_named(desk):
    desk.photos(12)
    ran = run_shards(desk, 4, "photos", numbers=[0, 2])
    refused = merge(desk)
    assert (refused.code, os.path.exists("out.jsonl")) == (1, False)
    assert "shards 1, 3 of 4 are missing" in refused.err
    assert merge(desk, "out.jsonl", "--force").code == 0
    assert desk.column("out.jsonl") == sorted(ran)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--shard 1/2 --max-errors 0", "shard 1 did not finish"),
        ("--shard 1/2 --limit 11", "shard 1 saw other inputs than shard 0"),
        ("--shard 1/2 --dtype int8", 'dtype was "float32" and is now "int8"'),
        ("--shard 1/3", "is one of 3"),
        ("--shard 0/2", "are both shard 0"),
        ("", "not made with --shard"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(desk, flags, said):
    for id in desk.photos(12):
        desk.write(f"photos/{id}", "decode")
    run_shards(desk, 2, "photos", numbers=[0])
    desk("caption", "photos", "-o", "part-1.jsonl", *flags.split())
    refused = merge(desk)
    assert refused.code == 1
    assert said in refused.err


def test_merge_needs_the_journals_and_replaces_no_other_file(desk):
    desk.photos(4)
    run_shards(desk, 2, "photos")
    assert merge(desk, "part-0.jsonl", "--overwrite").code == 2
    desk.write("theirs.jsonl", "{}\n")
    assert "--overwrite" in merge(desk, "theirs.jsonl").err
    os.remove("part-1.jsonl.journal")
    assert "no part-1.jsonl.journal beside it" in merge(desk).err
