import json

import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from review.samples import FAILED, RED, SIZE, box, export, files_in, photo, red_patch, row, save, video

from vlmbatch.errors import UsageError


def found(path, *labels, **columns):
    """Each label has an object of its own."""
    boxes = [box(label, (20 + 40 * n, 10, 60 + 40 * n, 40)) for n, label in enumerate(labels)]
    return row(path, **{"boxes": boxes, **SIZE, **columns})


def class_names(folder):
    return yaml.safe_load((folder / "data.yaml").read_text())["names"]


@pytest.fixture
def turned(tmp_path):
    paths = [photo(tmp_path / f"{n}.{ending}", n) for n in range(1, 9) for ending in ("jpg", "png", "webp")]
    paths += [photo(tmp_path / "t.tif", 6), photo(tmp_path / "really-png.jpg", format="PNG")]
    return save(tmp_path / "r.parquet", [found(path, "patch") for path in paths])


def test_coco_boxes_lie_on_the_object_for_a_reader_that_ignores_exif(tmp_path, turned):
    export(turned, "coco", tmp_path / "out")
    coco = COCO(tmp_path / "out/annotations.json")
    assert len(coco.imgs) == 26
    for entry in coco.imgs.values():
        image = Image.open(tmp_path / "out/images" / entry["file_name"])
        (annotation,) = coco.imgToAnns[entry["id"]]
        x, y, width, height = annotation["bbox"]
        assert red_patch(image) == (x, y, x + width, y + height) == RED
        assert image.size == (entry["width"], entry["height"]) and 274 not in image.getexif()
    assert (tmp_path / "out/images/1.jpg").read_bytes() == (tmp_path / "1.jpg").read_bytes()
    assert (tmp_path / "out/images/really-png.png").exists()


def test_yolo_boxes_lie_on_the_object(tmp_path, turned):
    export(turned, "yolo", tmp_path / "out")
    images = list((tmp_path / "out/images").glob("*/*"))
    assert len(images) == 26
    for path in images:
        label = tmp_path / "out/labels" / path.parent.name / f"{path.stem}.txt"
        assert label.read_text() == "0 0.250000 0.250000 0.250000 0.300000\n"
        assert red_patch(Image.open(path)) == RED


def test_pycocotools_evaluates_the_export(tmp_path):
    rows = [
        row(
            photo(tmp_path / "a.jpg"),
            boxes=[box("猫", score=0.9), box("dog", (100, 50, 170, 90), 0.5)],
            **SIZE,
        ),
        found(photo(tmp_path / "nothing.jpg")),
        row(photo(tmp_path / "failed.jpg"), **FAILED),
    ]
    export(save(tmp_path / "r.jsonl", rows), "coco", tmp_path / "boxes.json")
    coco = COCO(tmp_path / "boxes.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.jpg", "nothing.jpg"]
    assert (tmp_path / "boxes-images/a.jpg").exists()
    boxes = {coco.cats[each["category_id"]]["name"]: each["bbox"] for each in coco.anns.values()}
    assert boxes == {"猫": [20, 10, 40, 30], "dog": [100, 50, 60, 40]}
    evaluation = COCOeval(coco, coco.loadRes([dict(each) for each in coco.anns.values()]), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_coco_holds_captions(tmp_path):
    export(save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="A patch.")]), "coco")
    assert COCO(tmp_path / "r-coco/annotations.json").imgToAnns[1][0]["caption"] == "A patch."


def test_yolo_tells_nothing_found_from_failed_and_merges_rows_of_one_image(tmp_path):
    twice, half = photo(tmp_path / "twice.jpg"), photo(tmp_path / "half.jpg")
    rows = [
        found(twice, "cat"),
        found(half, "cat"),
        found(photo(tmp_path / "nothing.jpg")),
        row(photo(tmp_path / "failed.jpg"), **FAILED),
        found(twice, "cat", "dog", id="again"),
        row(half, "other", **FAILED),
        found(photo(tmp_path / "resized.jpg"), "cat", width=320),
    ]
    told = export(save(tmp_path / "r.jsonl", rows), "yolo", tmp_path / "out", val_fraction=0)
    labels = tmp_path / "out/labels/train"
    assert files_in(labels) == ["nothing.txt", "twice.txt"]
    assert files_in(tmp_path / "out/images") == ["train/nothing.jpg", "train/twice.jpg"]
    assert (labels / "nothing.txt").read_text() == ""
    assert [line[0] for line in (labels / "twice.txt").read_text().splitlines()] == ["0", "1"]
    assert "Skipped 2 because the row failed" in told and "another row about the same image" in told
    assert "was 320x100 in the run, and is now 160x100" in told


def test_a_video_gives_its_sampled_frames_all_in_one_split(tmp_path, site):
    folder, url, asked = site
    video(folder / "clip.mp4")
    clip = {"source": f"{url}/clip.mp4", "id": "clip.mp4", **SIZE}
    rows = [
        clip | {"boxes": [box("patch", time=1.0)], "start": 0.0, "end": 2.0, "frame_times": [0.8, 1.0]},
        clip | {"boxes": [], "start": 2.0, "end": 3.0, "frame_times": [2.4]},
        clip | {"start": 3.0, "end": 4.0, **FAILED},
        found(photo(tmp_path / "a.jpg")),
    ]
    export(save(tmp_path / "r.jsonl", rows), "yolo", tmp_path / "out", val_fraction=0.5)
    frames = sorted((tmp_path / "out/images").glob("*/clip*"))
    assert [path.name for path in frames] == [f"clip_0000{ms}ms.jpg" for ms in ("0800", "1000", "2400")]
    assert [red_patch(Image.open(path)) for path in frames] == [None, RED, None]
    labels = sorted((tmp_path / "out/labels").glob("*/clip*"))
    assert [bool(path.read_text()) for path in labels] == [False, True, False]
    assert len({path.parent for path in frames}) == 1 and asked == ["/clip.mp4"]


def test_class_ids_survive_row_order_absent_phrases_and_new_ones(tmp_path):
    a, b, out = photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg"), tmp_path / "out"
    odd = 'no: "x" #\\ 🐈\n!'
    results = save(tmp_path / "r.parquet", [found(a, "zebra"), found(b, odd)], {"queries": ["cat", "zebra"]})
    export(results, "yolo", out)
    assert class_names(out) == {0: "cat", 1: odd, 2: "zebra"}
    results = save(tmp_path / "r.jsonl", [found(a, "ant", "Zebra")])
    export(results, "yolo", out, overwrite=True)
    assert class_names(out) == {0: "cat", 1: odd, 2: "zebra", 3: "ant"}
    assert files_in(out / "labels") == ["train/a.txt"]
    assert [line[0] for line in (out / "labels/train/a.txt").read_text().splitlines()] == ["3", "2"]


@pytest.mark.parametrize(
    "text",
    [
        "a man,person\nA woman, person\n\ncar\n",
        "\ufeffMy classes\r\nPhrase;Class\r\na man;person\r\na woman;person\r\ncar;car\r\n",
        "a man: person\na woman: person\ncar: car",
        "# Saved: today\nsep=,\nclass,phrase,note\nperson,a man,sure; seen\nPERSON,a woman,\ncar\n",
        '```csv\na man,person\nman: old,person\n"a\nwoman",\uff50erson\ncar,car\n```',
        json.dumps({"a man": "person", "a woman": "person", "car": "car"}),
        "// mine\n" + json.dumps({"a man": " person ", "a woman": "Person", "car": "car"}),
    ],
)
def test_a_class_map_joins_phrases_and_fixes_ids(tmp_path, text):
    (tmp_path / "map").write_text(text)
    results = save(tmp_path / "r.jsonl", [found(photo(tmp_path / "a.jpg"), "bus", "a woman", "a man")])
    export(results, "yolo", tmp_path / "out", class_map=tmp_path / "map")
    assert class_names(tmp_path / "out") == {0: "person", 1: "car", 2: "bus"}
    assert [line[0] for line in (tmp_path / "out/labels/train/a.txt").read_text().splitlines()] == [
        "2",
        "0",
        "0",
    ]
    assert json.loads((tmp_path / "out/class-map.json").read_text())["a man"] == "person"


@pytest.mark.parametrize(
    "text",
    ["a,b,c", "phrase,class\nbig, red,car", "cat,pet\nCat,animal", '{"cat": 1}', "{", "", "phrase,class"],
)
def test_a_faulty_class_map_is_named(tmp_path, text):
    (tmp_path / "map").write_text(text)
    results = save(tmp_path / "r.jsonl", [found(photo(tmp_path / "a.jpg"), "cat")])
    with pytest.raises(UsageError, match=str(tmp_path / "map")):
        export(results, "yolo", class_map=tmp_path / "map")


def test_the_split_follows_the_seed_and_new_rows_move_no_old_one(tmp_path):
    rows = [found(photo(tmp_path / f"{n}.jpg"), "cat") for n in range(100)]

    def val(rows, seed):
        export(save(tmp_path / "r.jsonl", rows), "yolo", tmp_path / "out", seed=seed, overwrite=True)
        assert len(files_in(tmp_path / "out/images")) == len(rows)
        return set(files_in(tmp_path / "out/images/val"))

    whole = val(rows, 0)
    assert 10 <= len(whole) <= 30 and val(rows[::-1], 0) == whole != val(rows, 1)
    assert val(rows[:50], 0) == whole & {each["id"] for each in rows[:50]}
    assert len(val(rows[:2], 0)) == 1


def labels_in(folder, format):
    """The labels of the boxes, in an export of one image."""
    if format == "yolo":
        (labels,) = folder.glob("labels/*/*.txt")
        return [class_names(folder)[int(line.split()[0])] for line in labels.read_text().splitlines()]
    if format == "coco":
        coco = COCO(folder / "annotations.json")
        return [coco.cats[each["category_id"]]["name"] for each in coco.anns.values()]
    if format == "imagefolder":
        return [each["label"] for each in json.loads((folder / "metadata.jsonl").read_text())["boxes"]]
    (task,) = json.loads((folder / "tasks.json").read_text())
    return [each["value"]["rectanglelabels"][0] for each in task["predictions"][0]["result"]]


@pytest.mark.parametrize("format", ["coco", "yolo", "imagefolder", "label-studio"])
def test_an_object_that_several_phrases_found_has_one_class(tmp_path, format):
    boxes = [
        box("truck", (10, 10, 70, 50), 0.3),
        box("car", (11, 12, 71, 51), 0.5),
        box("bus", (10, 10, 70, 50), 0.1),
        box("driver", (20, 15, 45, 45), 0.2),  # inside the car
        box("bus", (90, 10, 150, 50), 0.4),
        box("van", (90, 11, 150, 50)),  # as a person added it
    ]
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), boxes=boxes, **SIZE)])
    told = export(results, format, tmp_path / "out")
    assert labels_in(tmp_path / "out", format) == ["car", "driver", "van"]
    assert "Dropped 3 because another phrase fits" in told


def test_phrases_of_one_class_give_one_box_and_so_do_rows_about_one_image(tmp_path):
    path = photo(tmp_path / "a.jpg")
    boxes = [box("cat", (10, 10, 70, 50), 0.3), box("kitten", (12, 10, 70, 52), 0.4)]
    results = save(tmp_path / "r.jsonl", [row(path, each["label"], boxes=[each], **SIZE) for each in boxes])
    (tmp_path / "map").write_text("cat,pet\nkitten,pet\n")
    export(results, "yolo", tmp_path / "out", class_map=tmp_path / "map")
    assert labels_in(tmp_path / "out", "yolo") == ["pet"]


@pytest.mark.parametrize("format", ["coco", "yolo", "imagefolder"])
def test_an_image_whose_boxes_were_cut_off_does_not_train_unless_asked_to(tmp_path, format):
    rows = [found(photo(tmp_path / f"{why}.jpg"), "cat", finish_reason=why) for why in ("stop", "length")]
    results, out = save(tmp_path / "r.jsonl", rows), tmp_path / "out"
    assert "Skipped 1 because the text was cut off" in export(results, format, out)
    assert [path.name for path in out.rglob("*.jpg")] == ["stop.jpg"]
    export(results, format, out, include_unfinished=True)
    assert len(list(out.rglob("*.jpg"))) == 2


def test_coco_splits_as_yolo_does_and_leaves_no_list_of_the_earlier_split(tmp_path):
    results = save(tmp_path / "r.jsonl", [found(photo(tmp_path / f"{n}.jpg"), "cat") for n in range(20)])
    out = tmp_path / "r-coco"
    export(results, "yolo"), export(results, "coco"), export(results, "coco", val_fraction=0.2)
    assert sorted(path.name for path in out.glob("*.json")) == [
        "annotations-train.json",
        "annotations-val.json",
    ]
    for part in ("train", "val"):
        coco = COCO(out / f"annotations-{part}.json")
        names = sorted(image["file_name"] for image in coco.imgs.values())
        assert names == files_in(tmp_path / "r-yolo/images" / part) and len(coco.anns) == len(names) > 0


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_refuses_results_without_boxes(tmp_path, format):
    with pytest.raises(UsageError, match="boxes"):
        export(save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), label="cat")]), format)
    assert files_in(tmp_path) == ["a.jpg", "r.jsonl"]
