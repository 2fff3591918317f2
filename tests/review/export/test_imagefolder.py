import datasets
import pytest
from review.samples import FAILED, RED, SIZE, box, export, photo, red_patch, row, save, scored, video


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load(rows, settings=None, **options):
        results = save(tmp_path / ("r.parquet" if settings else "r.jsonl"), rows, settings)
        told = export(results, "imagefolder", tmp_path / "out", **options)
        splits = datasets.load_dataset("imagefolder", data_dir=tmp_path / "out", cache_dir=tmp_path / "cache")
        if options.get("val_fraction"):
            return splits, told
        assert list(splits) == ["train"]
        return splits["train"], told

    return load


def test_datasets_loads_every_good_row_upright(tmp_path, load):
    ids = [
        "a.jpg",
        "a.png",
        "test/a.jpg",
        "val_1.jpg",
        "my-train.jpg",
        "../up.jpg",
        "a::b[1]*.jpg",
        "猫 %20#.jpg",
        ".x",
        "7",
    ]
    endings = ["jpg", "png", "webp", "tif", "jpg"] * 2
    rows = [
        row(
            photo(tmp_path / f"in/{n}.{endings[n]}", n % 8 + 1),
            id,
            caption=f"<b>{n}",
            file_name="x",
            mask_file_name="y",
            image=n,
        )
        for n, id in enumerate(ids)
    ]
    dataset, told = load(
        [*rows, row(photo(tmp_path / "bad.jpg"), **FAILED), row(None, "text", caption="no image")]
    )
    assert list(dataset["id"]) == ids and list(dataset["caption"]) == [each["caption"] for each in rows]
    assert [red_patch(each["image"]) for each in dataset] == [RED] * len(ids)
    assert dataset.column_names == ["image", "id", "caption", "filename", "mask_filename", "input_image"]
    assert "Skipped 1 because the row failed" in told and "Skipped 1 because the row names no image" in told


def test_video_rows_become_frames_with_their_own_boxes(tmp_path, load):
    clip = row(
        video(tmp_path / "v.mp4"), boxes=[box("patch", time=1.0)], frame_times=[0.2, 1.0], end=4.0, **SIZE
    )
    dataset, told = load([clip])
    assert [(red_patch(each["image"]), len(each["boxes"])) for each in dataset] == [(None, 0), (RED, 1)]
    assert "frames of videos" in told


def test_a_column_that_is_first_filled_after_ten_megabytes_still_loads(tmp_path, load):
    path = photo(tmp_path / "a.jpg")
    rows = [row(path, str(n), caption="x" * 200_000, tags=[]) for n in range(60)]
    dataset, _ = load([*rows, row(path, "late", caption="x", tags=["t"], note="n")])
    late = dataset[list(dataset["id"]).index("late")]
    assert (len(dataset), late["tags"], late["note"]) == (61, ["t"], "n")


def guessed(tmp_path, name, label, **columns):
    return row(photo(tmp_path / f"in/{name}.jpg"), label=label, score=0.6, **columns)


def test_the_users_label_trains_and_the_model_fills_its_gaps(tmp_path, load):
    fixed = {"corrected": True, "original": '{"label": "golf ball"}'}
    rows = [
        guessed(tmp_path, "wrong", "dog", input_label="Golf_Ball") | {"score": 0.1},
        guessed(tmp_path, "gap", "golf ball", input_label=" "),
        guessed(tmp_path, "weak", "dog") | {"score": 0.1},
        guessed(tmp_path, "corrected", "dog", input_label="Golf_Ball", **fixed),
    ]
    dataset, told = load(rows, min_score=0.5)
    assert list(dataset["label"]) == ["Golf_Ball", "Golf_Ball", "dog"]
    assert list(dataset["result_label"]) == ["dog", "golf ball", "dog"]
    assert "input_label" not in dataset.column_names and "Used the model's label for 1" in told


def test_the_runs_truth_column_trains(tmp_path, load):
    rows = [guessed(tmp_path, "a", "dog", species="cat"), guessed(tmp_path, "b", "cat", species="cat")]
    dataset, _ = load(rows, {"truth_column": "species"}, columns="label,result_label")
    assert dataset.remove_columns("image").to_dict() == {
        "label": ["cat", "cat"],
        "result_label": ["dog", "cat"],
    }


def test_several_true_labels_train_as_a_list(tmp_path, load):
    cells = {"a": "cat, dog", "b": None, "c": "[]"}
    rows = [guessed(tmp_path, name, "cat", labels=["cat"], input_labels=cell) for name, cell in cells.items()]
    assert list(load(rows)[0]["labels"]) == [["cat", "dog"], ["cat"], []]


@pytest.mark.parametrize("ours", [{"caption": "A cat."}, {"label": "cat", "scores": scored(cat=1.0)}])
def test_a_label_of_another_kind_keeps_its_name_and_gets_no_guess(tmp_path, load, ours):
    rows = [row(photo(tmp_path / f"in/{n}.jpg"), **ours, input_label=n) for n in (3, None)]
    assert list(load(rows)[0]["label"]) == [3, None]


@pytest.mark.parametrize("has_rare_column", [False, True])
def test_datasets_loads_a_split_that_replaces_an_export_without_one(tmp_path, load, has_rare_column):
    rows = [row(photo(tmp_path / f"in/{n}.jpg"), f"test/{n}.jpg", caption=str(n)) for n in range(30)]
    rows[0] |= {"tags": ["rare"]} if has_rare_column else {}
    export(save(tmp_path / "r.jsonl", rows), "imagefolder", tmp_path / "out")
    splits, _ = load(rows, val_fraction=0.2)
    assert list(splits) == ["train", "validation"] and 2 <= len(splits["validation"]) <= 10
    assert sorted(int(each["caption"]) for split in splits.values() for each in split) == list(range(30))
    assert red_patch(splits["validation"][0]["image"]) == RED
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["train", "validation"]


def test_each_step_of_a_job_trains_on_its_own_truth_column(tmp_path, load):
    guesses = {"kind": "dog", "mood": "calm"}
    rows = [
        row(photo(tmp_path / "in/a.jpg"), **guesses, species="cat", temper="wild"),
        row(photo(tmp_path / "in/b.jpg"), **guesses, species="dog", temper="calm"),
    ]
    steps = {
        "kind": {"task": "classify", "truth_column": "species"},
        "mood": {"task": "classify", "truth_column": "temper"},
    }
    first = load(rows, {"task": "run", "steps": steps})[0][0]
    assert [first[name] for name in ("kind", "mood", "result_kind", "result_mood")] == [
        "cat",
        "wild",
        "dog",
        "calm",
    ]
