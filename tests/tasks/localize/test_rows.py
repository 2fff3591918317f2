import pickle

import av
import numpy as np
import pyarrow as pa
import pytest
from tasks.localize.doubles import Eye, photo, row_of, run, shares

from vlmbatch.errors import UsageError
from vlmbatch.rows import Row
from vlmbatch.tasks.localize import Localize

IMAGE = photo((200, 100), red=(0.1, 0.1, 0.4, 0.4), blue=(0.6, 0.6, 0.9, 0.9))
MOVES = [(0.1, 0.1, 0.4, 0.5), None, (0.6, 0.5, 0.9, 0.9)]  # where the thing is in each second


def native():
    return Eye("qwen3_vl", lambda box, _: str([round(1000 * edge) for edge in box or ()]))


def labels(task, **cells):
    return [box["label"] for box in run(task, native(), row_of(IMAGE, **cells))["boxes"]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"query": " red "}, ["red"]),
        ({"Query": "red, or so"}, ["red, or so"]),
        ({"query": ["red", None, "", "blue", "red"]}, ["red", "blue"]),
        ({"query": '["red", "blue"]'}, ["red", "blue"]),
        ({"queries": "['blue', 'red']"}, ["blue", "red"]),
        ({"query": "[red] {one}"}, ["[red] {one}"]),
    ],
)
def test_phrases_come_from_the_query_column(cells, expected):
    assert labels(Localize(), **cells) == expected


def test_a_flag_beats_the_column_which_beats_the_config():
    assert labels(Localize(["blue"]), query="red") == ["blue"]
    assert labels(Localize(["blue"], columns_win=True), query="red") == ["red"]
    assert labels(Localize(["blue"], columns_win=True), query=float("nan")) == ["blue"]


def test_a_phrase_may_name_a_column():
    assert labels(Localize("{colour} car"), Colour="red") == ["red car"]


def test_resume_watches_only_the_cells_that_are_used():
    row = row_of(IMAGE, query="red", colour="blue", note="x")
    assert Localize().used_cells(row) == {"query": ["red"]}
    assert Localize(["cat"]).used_cells(row) == {}
    assert Localize(["{colour}"]).used_cells(row) == {"colour": "blue"}


@pytest.mark.parametrize("cell", [None, " ", [], "[]", {"name": "red"}, [["red"]]])
def test_a_row_without_a_phrase_is_an_error(cell):
    record = run(Localize(), native(), row_of(IMAGE, query=cell))
    assert record["error_kind"] == "manifest"
    assert "`query`" in record["error"]


def test_a_run_without_any_phrase_is_refused():
    Localize().check_columns(["QUERY"])
    Localize(["cat"]).check_columns([])
    with pytest.raises(UsageError, match="-q"):
        Localize().check_columns(["label"])


@pytest.mark.parametrize(
    "options",
    [
        {"queries": [" "]},
        {"queries": [3]},
        {"method": "magic"},
        {"max_tokens": 0},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(UsageError):
        Localize(**options)


@pytest.mark.parametrize("count", [0, 2])
def test_a_row_needs_exactly_one_image(count):
    record = run(Localize(["red"]), native(), Row("pair", media=row_of(IMAGE).media * count))
    assert record["error_kind"] == "unsupported"
    assert f"has {count}" in record["error"]


def test_settings_tell_runs_apart_and_survive_pickling(tmp_path):
    changes = [{}, {"method": "native"}, {"draw": tmp_path}, {"heatmaps": tmp_path}, {"embeddings": True}]
    tasks = [Localize(["cat"]), *(Localize(["dog"], **change) for change in changes)]
    assert len({str(task.settings()) for task in tasks}) == len(tasks)
    assert [pickle.loads(pickle.dumps(task)).settings() for task in tasks] == [
        task.settings() for task in tasks
    ]


@pytest.mark.parametrize("model", [native(), Eye(), Eye(gives_attention=False)])
def test_records_fit_the_declared_columns(model):
    task = Localize(["red"], embeddings=True)
    record = run(task, model, row_of(IMAGE))
    (stored,) = pa.Table.from_pylist([record], pa.schema(task.fields(model))).to_pylist()
    assert list(stored["boxes"][0]) == ["label", "x1", "y1", "x2", "y2", "score", "time"]
    assert stored["boxes"] == record["boxes"]
    assert np.linalg.norm(stored["embedding"]) == pytest.approx(1)


@pytest.mark.parametrize("model", [native(), Eye()])
def test_a_video_gives_boxes_and_drawings_for_each_frame(model, tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 4, width=320, height=180)
        for box in MOVES:
            for _ in range(4):
                container.mux(stream.encode(av.VideoFrame.from_image(photo((320, 180), red=box or []))))
        container.mux(stream.encode())
    task = Localize(["red"], draw=tmp_path / "drawn")
    record = run(task, model, row_of(tmp_path / "clip.mp4", kind="video"), frames=3)
    assert (record["width"], record["height"]) == (320, 180)
    assert sorted(int(box["time"]) for box in record["boxes"]) == [0, 2]
    for index, box in enumerate(record["boxes"]):
        assert shares(record, index) == pytest.approx(MOVES[int(box["time"])], abs=0.05)
    assert len(list((tmp_path / "drawn").iterdir())) == 3
