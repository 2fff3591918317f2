"""Random histories of edits and runs, against a plain model of the resume rules."""

import itertools
import os
from collections import Counter
from pathlib import Path

import echo_model
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vlmbatch.cli.run import run_job
from vlmbatch.run.job import Job
from vlmbatch.tasks.caption import Caption

SEEDED = settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
FILES = ["0.jpg", "1.jpg", "2.jpg"]
ROW = st.fixed_dictionaries(
    {
        "id": st.sampled_from("abcde"),
        "image": st.sampled_from(FILES),
        "prompt": st.sampled_from(["p", "q"]),
        "note": st.sampled_from(["x", "y"]),
    }
)
FORMATS = st.sampled_from(["jsonl", "parquet"])
counter = itertools.count(1)


def histories(unique_by):
    rows = st.lists(ROW, min_size=1, max_size=6, unique_by=unique_by)
    night = st.tuples(
        rows, st.sets(st.sampled_from(FILES), max_size=1), st.none() | st.integers(0, 3), st.booleans()
    )
    return st.lists(night, min_size=2, max_size=4)


def change(files):
    for name in files:
        Path(name).write_bytes(echo_model.photo(f"v{(version := next(counter))}"))
        os.utime(name, ns=(version, version))


def caption(desk, output, **more):
    desk.log.write_text("")
    assert run_job(Job.of(Caption(), {"inputs": "m.jsonl", "output": output, **more})) == 0
    return desk.events("row"), [(row["id"], row["caption"], row["note"]) for row in desk.rows(output)]


def right(row):
    return row["id"], f"v{os.stat(row['image']).st_mtime_ns} {row['prompt']}", row["note"]


@SEEDED
@given(histories(unique_by=lambda row: row["id"]), FORMATS)
def test_only_new_work_is_done_and_absent_rows_keep_their_order(desk, history, format):
    change(FILES)
    output, held = Path(f"{next(counter)}.{format}"), {}
    for rows, changed, _, prune in history:
        change(changed)
        desk.manifest("m.jsonl", rows)
        present = {row["id"]: right(row) for row in rows}
        ran, found = caption(desk, output, prune=prune)
        assert ran == [id for id, row in present.items() if id not in held or held[id][1] != row[1]]
        held = present | {id: row for id, row in held.items() if id not in present and not prune}
        assert found == list(held.values())


@SEEDED
@given(histories(unique_by=None), FORMATS)
def test_with_repeated_ids_and_limits_every_input_has_its_row_and_no_id_is_lost(desk, history, format):
    change(FILES)
    output, before = Path(f"{next(counter)}.{format}"), []
    for rows, changed, limit, prune in history:
        change(changed)
        desk.manifest("m.jsonl", rows)
        present = [right(row) for row in rows[:limit]]
        ran, found = caption(desk, output, limit=limit, prune=prune)
        assert found[: len(present)] == present
        assert len(ran) == (Counter(row[:2] for row in present) - Counter(row[:2] for row in before)).total()
        if prune and present and (limit is None or limit > len(rows)):
            assert found == present
        else:
            assert Counter(row[0] for row in found) >= Counter(row[0] for row in before)
        assert caption(desk, output, limit=limit) == ([], found)
        before = found
