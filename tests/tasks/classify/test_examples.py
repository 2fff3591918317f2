import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from vlmbatch.errors import UsageError
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.classify.examples import read_examples
from vlmbatch.tasks.classify.probe import LinearProbe

COLOURS = ["red", "blue", "lime"]


def photo(colour, seed):
    noise = np.random.default_rng(seed).normal(0, 12, (16, 16, 3))
    return Image.fromarray((noise + ImageColor.getrgb(colour)).clip(0, 255).astype(np.uint8))


def write(folder, count=3, colours=COLOURS):
    """Gives the paths, by colour. The folders' names say nothing about their photos."""
    paths = {}
    for number, colour in enumerate(colours):
        (folder / f"K{number}" / "deeper").mkdir(parents=True)
        paths[colour] = [folder / f"K{number}" / ("deeper" * (n % 2)) / f"{n}.png" for n in range(count)]
        for seed, path in enumerate(paths[colour]):
            photo(colour, seed).save(path)
    return paths


@pytest.fixture
def labelled(dual, run, row):
    def labels(session=dual, column="label", **options):
        records = run(session, Classify(**options), [row(photo(colour, 99)) for colour in COLOURS])
        return [record[column] for record in records]

    return labels


@pytest.mark.parametrize("labels", [None, "k0,k1,k2"])
def test_a_folder_for_each_label(labelled, tmp_path, labels):
    write(tmp_path)
    photo("red", 7).save(tmp_path / "loose.png")
    assert labelled(examples=tmp_path, labels=labels) == (labels or "K0,K1,K2").split(",")


def test_a_generative_model_learns_too(labelled, noise, tmp_path):
    write(tmp_path)
    assert labelled(noise, examples=tmp_path) == ["K0", "K1", "K2"]


def test_a_manifest_with_several_labels_a_row(labelled, tmp_path):
    tags = {"red": "warm, bright", "blue": "", "lime": "bright"}
    lines = [
        f'{path.relative_to(tmp_path)};"{tags[c]}"' for c, own in write(tmp_path).items() for path in own
    ]
    (tmp_path / "m.csv").write_text("\n".join(["\ufeffImage;Label", *lines]))
    found = labelled(column="labels", examples=tmp_path / "m.csv", multi_label=True)
    assert list(map(sorted, found)) == [["bright", "warm"], [], ["bright"]]


def test_of_a_corrected_result_only_the_checked_rows_teach(labelled, tmp_path):
    rows = [
        {"id": str(path), "source": str(path), "label": "wrong" if n else colour, "error_kind": None}
        for colour, own in write(tmp_path).items()
        for n, path in enumerate(own)
    ]
    result = tmp_path / "out.jsonl"
    result.write_text(
        "".join(
            json.dumps(one | {"corrected": one["label"] != "wrong", "original": None}) + "\n" for one in rows
        )
    )
    assert labelled(examples=result) == COLOURS
    result.write_text("".join(json.dumps(one) + "\n" for one in rows))
    with pytest.raises(UsageError, match="only a model's own labels"):
        Classify(examples=result, precision=0.9)


@pytest.mark.parametrize(("changed", "expected"), [("label", ["one"]), ("labels", ["a", "b"])])
def test_of_a_row_with_several_labels_the_corrected_column_counts(tmp_path, changed, expected):
    row = {"id": "1", "source": "/1.jpg", "label": "one", "labels": ["a", "b"], "error_kind": None}
    row |= {"corrected": True, "original": json.dumps({changed: None})}
    (tmp_path / "out.jsonl").write_text(json.dumps(row) + "\n")
    (example,) = read_examples(tmp_path / "out.jsonl", multi_label=True, encoding=None).values()
    assert list(example.labels) == expected


def test_of_a_job_only_the_rows_whose_classify_step_was_corrected_teach(desk, out):
    def labels(path):
        return {one.row.id: list(one.labels) for one in read_examples(Path(path), False, None).values()}

    def correct(**line):
        assert desk("correct", out, desk.manifest("fixes.jsonl", [line])).code == 0

    desk.photos(3)
    step = '[[step]]\nname = "{}"\ntask = "classify"\nlabels = ["photo 0", "photo 1"]\nprompt = "What?"\n'
    job = '[[step]]\nname = "alt"\ntask = "caption"\n' + step.format("kind")
    desk("run", desk.write("job.toml", job), "photos", "-o", out)
    assert len(labels(out)) == 3 and labels(out)["01.jpg"] == ["photo 1"]
    correct(id="00.jpg", alt="A mug.")
    with pytest.raises(UsageError, match="no row with a corrected label in the step kind"):
        labels(out)

    desk("run", desk.write("job.toml", job + step.format("size")), "photos", "-o", out)
    correct(id="01.jpg", size="photo 0")
    assert labels(out) == {"01.jpg": ["photo 0"]}
    correct(id="00.jpg", kind="photo 1")
    with pytest.raises(UsageError, match=f"several steps: kind, size. .* as in '{out}#kind'"):
        labels(out)
    assert labels(f"{out}#kind") == {"00.jpg": ["photo 1"]}
    with pytest.raises(UsageError, match="no result with a classify step named 'alt'"):
        labels(f"{out}#alt")
    done = desk("classify", "photos", "--labels", "photo 0,photo 1", "--examples", f"{out}#size", "--dry-run")
    assert done.code == 0, done.err


def test_a_row_that_resembles_no_example_is_other(labelled, tmp_path):
    write(tmp_path, colours=["red", "blue"])
    assert labelled(examples=tmp_path, other="rest")[:2] == ["K0", "K1"]
    vectors = np.eye(8)[:4] * 0.6 + np.eye(8)[[4, 4, 5, 5]] * 0.8
    probe = LinearProbe(vectors, np.eye(3, dtype=bool)[[0, 0, 1, 1]], None, multi_label=False)
    assert probe.logits(np.eye(8)[4], None)[0] > 0 > probe.logits(np.eye(8)[6], None).max()
    probe = LinearProbe(vectors, np.eye(2, dtype=bool)[[0, 0, 1, 1]], None, multi_label=True)
    leaning = 0.1 * np.eye(8)[4] + 0.995 * np.eye(8)[6]
    assert probe.logits(np.eye(8)[4], None)[0] > 0 > probe.logits(leaning, None).max()


def test_one_correction_changes_its_like_and_leaves_the_words_to_decide_the_rest():
    words, example = np.array([6.0, 2.0, -5.0]), np.eye(4)[0]
    probe = LinearProbe(example[None], np.array([[False, True, False]]), words[None], multi_label=False)
    assert probe.logits(0.95 * example + 0.31 * np.eye(4)[1], words).argmax() == 1
    assert probe.logits(0.5 * example + 0.86 * np.eye(4)[1], words) == pytest.approx(words)


def test_a_damaged_example_is_left_out_and_named(labelled, tmp_path, caplog):
    write(tmp_path, 4)["red"][0].write_bytes(b"not a photo")
    assert labelled(examples=tmp_path) == ["K0", "K1", "K2"]
    assert "Left out 1 example" in caplog.text and "K0/0.png" in caplog.text
    for path in tmp_path.glob("K[12]/**/*.png"):
        path.write_bytes(b"")
    with pytest.raises(UsageError, match="at least two labels"):
        labelled(examples=tmp_path)


def test_examples_outside_the_allowed_paths_are_not_read(labelled, tmp_path):
    write(tmp_path)
    with pytest.raises(UsageError, match="could be read"):
        labelled(examples=tmp_path, allow_paths=[tmp_path / "elsewhere"], other="none of them")


def test_the_settings_follow_the_examples_content_and_labels_but_not_their_place(tmp_path):
    paths = write(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    seen = [Classify(examples=tmp_path / "b").settings()]
    assert Classify(examples=tmp_path / "a").settings() == seen[0]
    for change in (
        lambda: photo("red", 50).save(paths["red"][1]),
        lambda: paths["red"][0].replace(paths["blue"][0]),
    ):
        change()
        settings = Classify(examples=tmp_path / "a").settings()
        assert settings not in seen
        seen.append(settings)


def test_precision_labels_the_rows_above_its_score_or_asks_for_more(dual, run, row, tmp_path, caplog):
    write(tmp_path, 12, ["red", "blue"])
    rows = [row(photo("red", 99)), row(photo("red", 98)), row(photo("blue", 97)), row(photo("purple", 1))]
    records = run(dual, Classify(examples=tmp_path, precision=0.8), rows)
    assert (
        "at least 80% of those labels are right, assuming" in caplog.text and "Of 16 checked" in caplog.text
    )
    assert records[0]["label"] == "K0" or records[1]["label"] == "K0" or records[2]["label"] == "K1"
    assert records[3]["label"] is None and records[3]["scores"]
    assert not any(one["label"] for one in run(dual, Classify(examples=tmp_path, precision=0.95), rows))
    assert re.search(r"Cannot promise 95% .* at least 64 more checked rows", caplog.text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give --labels or --examples"),
        ({"examples": "nowhere"}, "do not exist"),
        ({"examples": "K0/0.png"}, "subfolder for each label"),
        ({"examples": "."}, "One label would always win"),
        ({"examples": ".", "prompt": "Is it?"}, "needs --labels too"),
        ({"labels": "a,b", "other": " "}, "cannot be empty"),
        ({"labels": "a,b", "precision": 0.9}, "needs checked rows"),
        ({"examples": ".", "precision": 1}, "No number of checked rows"),
        ({"examples": ".", "precision": 0.9, "min_score": 0.5}, "not both"),
        ({"examples": ".", "precision": 0.9, "multi_label": True}, "one label a row"),
    ],
)
def test_wrong_options_are_refused_without_a_model(options, message, tmp_path, monkeypatch):
    write(tmp_path, 1, ["red"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        Classify(**options)
