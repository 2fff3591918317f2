import datetime
import json
import pickle
import sys
import types

import jsonschema
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from typer.testing import CliRunner

import vlmbatch
from vlmbatch import Answer, Box, UsageError


def test_classify(model, paths, tmp_path):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    forms = (["cat", "dog"], "dog,cat", tmp_path / "labels.txt", {"cat": "", "dog": ""})
    first, *others = (next(model.classify(paths[0], labels)) for labels in forms)
    assert all(one.scores == pytest.approx(first.scores, abs=1e-4) for one in others)
    assert next(iter(first.scores.items())) == (first.label, first.score)
    assert sum(first.scores.values()) == pytest.approx(1)
    several = next(model.classify(paths[0], "cat,dog", multi_label=True, min_score=1e-9, embeddings=True))
    assert sorted(several.labels) == ["cat", "dog"] and several.embedding.ndim == 1
    assert len(next(model.classify(paths[0], "cat,dog", top_k=1)).scores) == 1


def test_ask_all_or_each(model, paths):
    questions = ["Red?", "How many?"]
    both = [one.answers for one in model.ask(paths[:2], questions, max_tokens=4)]
    assert [[answer.question for answer in row] for row in both] == [questions] * 2
    assert isinstance(both[0][0], Answer) and both[0][0].answer != both[0][1].answer
    each = model.ask(paths[:2], per_input=questions, max_tokens=4)
    assert [one.answers for one in each] == [both[0][:1], both[1][1:]]
    each = model.ask(paths[:2], "Red?", per_input=[np.array(questions), None], max_tokens=4)
    assert [one.answers for one in each] == [both[0], both[1][:1]]


def test_ask_with_a_schema_in_any_form(model, paths, tmp_path):
    class Facts(pydantic.BaseModel):
        indoors: bool

    (tmp_path / "facts.json").write_text(json.dumps(schema := Facts.model_json_schema()))
    for form in (schema, Facts, tmp_path / "facts.json"):
        [result] = model.ask(paths[0], schema=form)
        jsonschema.validate(result.data, schema)
    assert vlmbatch.to_arrow([result])["data"].type == pa.struct([("indoors", pa.bool_())])


def test_embed(model, paths):
    vectors = np.stack([one.embedding for one in model.embed(paths[:2])])
    assert vectors.dtype == np.float32 and np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    column = model.embed([*paths[:2], "gone.png"]).to_arrow()["embedding"]
    assert column.type == pa.list_(pa.float32(), vectors.shape[1]) and column[2].as_py() is None
    assert np.allclose(column.to_pylist()[:2], vectors, atol=1e-5)
    each = [one.embedding for one in model.embed(paths[:1] * 2, pool="last", prompt=["Red?", "Why?"])]
    assert np.allclose(each[1], next(model.embed(paths[0], pool="last", prompt="Why?")).embedding, atol=1e-4)
    assert not np.allclose(*each, atol=1e-3)


def test_localize(model, paths, tmp_path, monkeypatch):
    results = list(model.localize(paths[:2], "cat", draw=tmp_path))
    assert [(one.error, one.width, one.height) for one in results] == [(None, 40, 30)] * 2
    assert len(list(tmp_path.iterdir())) == 2
    each = model.localize(paths[:2], per_input=["cat", None])
    assert [one.error_kind for one in each] == [None, "manifest"]

    box = {"label": "cat", "x1": 1.0, "y1": 2.0, "x2": 3.0, "y2": 4.0, "score": 0.5, "time": None}

    def found(self, sample, model):  # random weights find nothing
        sample.record["boxes"] = [box]
        yield from ()

    monkeypatch.setattr("vlmbatch.tasks.localize.Localize.work", found)
    [result] = model.localize(paths[0], "cat")
    assert result.boxes == [Box("cat", 1, 2, 3, 4, 0.5)]
    assert vlmbatch.to_arrow([result])["boxes"].to_pylist() == [[box]]


@pytest.mark.parametrize(
    ("flags", "call"),
    [
        ("caption --logprobs --max-tokens 3", lambda m, rows: m.caption(rows, logprobs=True, max_tokens=3)),
        ("classify --labels a,b --embeddings", lambda m, rows: m.classify(rows, "a,b", embeddings=True)),
        ("ask -q Red? --max-tokens 3", lambda m, rows: m.ask(rows, "Red?", max_tokens=3)),
    ],
)
def test_the_table_is_the_one_that_the_command_line_writes(
    flags, call, model, checkpoint, paths, clip, tmp_path
):
    from vlmbatch.cli.app import app

    manifest, output = tmp_path / "rows.csv", tmp_path / "out.parquet"
    manifest.write_text(f"path,label\n{paths[0]},cat\ngone.png,dog\n{clip},\n")
    common = ["-m", str(checkpoint), "--dtype", "float32", "--device", "cpu", "-o", str(output)]
    assert CliRunner().invoke(app, [*flags.split(), str(manifest), *common]).exit_code == 3
    written, ours = pq.read_table(output), call(model, manifest).to_arrow()
    assert ours.schema == written.schema
    exact = [name for name in ours.column_names if name not in ("score", "scores", "logprobs", "embedding")]
    assert ours.select(exact).to_pylist() == written.select(exact).to_pylist()


def test_tables_of_nothing_and_of_failures_have_every_column(model, paths):
    whole = model.caption(paths[0], max_tokens=1).to_arrow().schema
    assert model.caption([]).to_arrow().schema == model.caption([None]).to_arrow().schema == whole
    assert vlmbatch.to_arrow([]).column_names == ["id", "source", "error", "error_kind"]


def test_any_cell_is_carried(model, paths):
    day = datetime.date(2020, 1, 2)
    cells = {"day": day, "thing": {1, 2}, "keys": {(1, 2): 3}, "huge": 10**30, 5: np.arange(2)}
    [row] = model.caption({"image": paths[0], **cells}, max_tokens=1).to_arrow().to_pylist()
    assert row["error"] is None
    assert [row[name] for name in ("day", "huge", "5")] == [day, str(10**30), [0, 1]]


def test_results_are_for_one_pass_and_say_so(model, paths):
    results = model.caption(paths, max_tokens=1)
    first = next(results)
    for second_way in (results.to_arrow, results.deltas):
        with pytest.raises(UsageError, match="have been read"):
            second_way()
    mixed = vlmbatch.to_arrow([first, *results, *model.classify(paths[0], "a,b")])
    assert mixed["label"].is_valid().to_pylist() == [False] * 6 + [True]
    results = model.caption(paths, max_tokens=1)
    assert results.to_arrow().num_rows == len(results.to_pandas()) == 6


def test_a_result_prints_briefly_and_pickles(model, paths):
    good, bad = model.embed([{"id": "a", "image": paths[0]}, {"id": "b"}])
    assert repr(good) == f"Result(id='a', embedding=<{good.embedding.size} floats>)"
    assert repr(bad).startswith("Result(id='b', error_kind='manifest', error=")
    assert vlmbatch.to_arrow(pickle.loads(pickle.dumps([good, bad]))) == vlmbatch.to_arrow([good, bad])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.caption([], frames=0), "frames must be"),
        (lambda m: m.caption([], frames=2, fps=1), "frames or fps"),
        (lambda m: m.caption([], segment=float("nan")), "segment must be"),
        (lambda m: m.caption([], media="film"), "media must be one of"),
        (lambda m: m.caption([], max_tokens=2.5), "max_tokens must be"),
        (lambda m: m.caption([], temperature="hot"), "temperature must be"),
        (lambda m: m.caption([], 5), "one value for each"),
        (lambda m: m.ask([], [["a"], ["b"]]), "list of strings"),
        (lambda m: m.ask([], per_input="Red?"), "one value for each"),
        (lambda m: m.classify([], "a,b", min_score=50), "from 0 to 1"),
        (lambda m: m.embed([], prompt="Hi"), "pool='mean'"),
        (lambda m: list(m.classify([{"image": "a.png"}], "a,b", text_column="title")), "title"),
        (lambda m: vlmbatch.Model(dtype="int3"), "dtype must be one of"),
        (lambda m: vlmbatch.Model(batch_size=0), "batch_size must be"),
        (lambda m: vlmbatch.Model((object(), object())), "its processor"),
    ],
)
def test_wrong_usage(model, call, words):
    with pytest.raises(UsageError, match=words):
        call(model)


def test_an_unknown_keyword_is_refused(model):
    with pytest.raises(TypeError, match="max_token'"):
        model.caption([], max_token=3)
    with pytest.raises(TypeError, match="temperature"):
        model.embed([], temperature=1)


def test_a_bar_shows_in_notebooks_and_on_request(model, paths, capsys, monkeypatch):
    def drawn(inputs, **options):
        list(model.embed(inputs, **options))
        return capsys.readouterr().err

    assert drawn(paths) == ""
    assert "7/7" in (bar := drawn([*paths, None], progress=True)) and "failed=1" in bar
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    assert "6/6" in drawn(paths[0].parent)
    assert drawn(paths, progress=False) == drawn(paths[0]) == ""
