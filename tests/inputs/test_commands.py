"""Inputs as the command line shows them."""

import json

import echo_model
import pyarrow as pa
import pyarrow.parquet as pq


def test_the_summary_names_what_a_folder_leaves_out(desk):
    desk.photos(1), desk.write("photos/a.mp4", "clip"), desk.write("photos/b.pdf", "")
    summary = desk("caption", "photos").err.splitlines()[-1]
    assert summary.endswith("Left out: 1 video (--media all takes it), 1 PDF (--pages takes it).")


def test_accuracy_uses_class_names_and_calls_out_a_truth_that_is_no_label(desk):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table({"image": [echo_model.photo(name, 0) for name in ("cat", "dog")], "label": [0, 1]})
    pq.write_table(table, "bare.parquet")
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(about), "hub.parquet")
    flags = ("--labels", "cat,dog", "--truth-column", "label")
    named = desk("classify", "hub.parquet", *flags).err
    assert "Accuracy: 100.0% (2 of 2)" in named and "not among the labels" not in named
    assert (
        "not among the labels to choose from: '0' (1), '1' (1)"
        in desk("classify", "bare.parquet", *flags).err
    )


def test_a_missing_truth_column_comes_with_the_pointer_to_the_metadata(desk):
    desk.photos(1, "set/train")
    desk.manifest("set/train/metadata.jsonl", [{"file_name": "00.jpg", "label": "cat"}])
    result = desk("classify", "set", "--labels", "cat,dog", "--truth-column", "label")
    assert result.code == 2 and "set/train/metadata.jsonl" in result.err


def test_one_label_needs_no_file(desk):
    desk.photos(1)
    (line,) = desk("classify", "photos", "--labels", "car", "--multi-label").out.splitlines()
    assert [score["label"] for score in json.loads(line)["scores"]] == ["car"]
    assert "One label would always win" in desk("classify", "photos", "--labels", "car").err


def test_nested_columns_give_the_media_and_the_truth(desk):
    desk.write("a.jpg", "dog")
    desk.manifest("tasks.jsonl", [{"id": 1, "data": {"image": "a.jpg", "label": "dog"}}])
    flags = ("--labels", "cat,dog", "--image-column", "data.image", "--truth-column", "data.label")
    assert "Accuracy: 100.0% (1 of 1)" in desk("classify", "tasks.jsonl", *flags).err
