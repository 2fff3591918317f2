import datasets
import pytest
from review.samples import FAILED, RED, SIZE, box, export, photo, red_patch, row, save, video


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load(rows):
        told = export(save(tmp_path / "r.jsonl", rows), "imagefolder", tmp_path / "out")
        splits = datasets.load_dataset("imagefolder", data_dir=tmp_path / "out", cache_dir=tmp_path / "cache")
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
