import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlmbatch.errors import VlmbatchError
from vlmbatch.store import open_results, read_status

ROWS = [{"id": "café.jpg", "caption": "a cup", "error_kind": None}, {"id": "b", "error_kind": "decode"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def saved(tmp_path, data):
    (path := tmp_path / "out.jsonl").write_bytes(data)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_stdout_as_a_shell_saves_it_is_read(tmp_path, encoding):
    path = saved(tmp_path, LINES.replace("\n", "\r\n\r\n").encode(encoding))
    results = open_results(path)
    assert (results.steps.steps[0].kind.main, results.settings) == ("caption", None)
    assert list(results.rows()) == [ROWS[0], ROWS[1] | {"caption": None}]
    assert read_status(path).items() >= {"state": "unknown", "rows": 2, "errors": {"decode": 1}}.items()


def test_a_last_line_that_is_cut_off_is_left_out_with_one_warning(tmp_path, caplog):
    path = saved(tmp_path, LINES.encode() + b'{"id": "c')
    with caplog.at_level(logging.WARNING):
        assert list(open_results(path).rows(["id"])) == [{"id": "café.jpg"}, {"id": "b"}]
    assert caplog.messages == [f"{path}, line 3 is cut off, and is left out."]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"id,caption\n", "line 1 is not JSON"),
        (b'{"id": "a"}\noops\n{"id": "b"}\n', "line 2 is not JSON"),
        (b'{"image": "a.jpg"}\n', "line 1 has no id"),
        (b"[" * 100_000 + b"\n", "line 1 is not JSON"),
        (b"PAR1\x15\0\0\0", "Cannot read"),
    ],
    ids=range(5),
)
def test_another_kind_of_file_is_named(tmp_path, data, said):
    with pytest.raises(VlmbatchError, match=said):
        list(open_results(saved(tmp_path, data)).rows())


def test_parquet_that_another_tool_rewrote_is_read_by_its_columns(tmp_path):
    pq.write_table(pa.table({"id": ["a"], "label": ["cat"], "embedding": [[0.5]]}), tmp_path / "results")
    results = open_results(tmp_path / "results")
    assert (results.steps.steps[0].kind.main, list(results.rows(["label"]))) == ("label", [{"label": "cat"}])
