"""Steps with `crops`, and `export --to crops`.

A toy photo spells words, the toy detector gives a box around each but `sea`, and so a crop spells one word.
"""

import csv
import json
import re
from pathlib import Path

import av
import echo_model
import numpy as np
import pytest
from cli import toys
from PIL import ExifTags, Image

import vlmbatch
from vlmbatch.engine.requests import Visual
from vlmbatch.media.crops import Cutter
from vlmbatch.media.decoded import Picture
from vlmbatch.models.prompter import PreparedMedia
from vlmbatch.store.reader import open_results

OUT = "out.jsonl"
BIRDS = {"name": "birds", "task": "localize", "query": "bird"}
SPECIES = {"name": "species", "task": "classify", "crops": "birds", "labels": ["gull", "duck", "crow"]}
ALT = {"name": "alt", "task": "caption", "crops": "birds"}
LOOK = {"name": "look", "task": "inspect", "crops": "birds"}


class WordFinder(toys.WordDetector):
    def preprocess_picture(self, picture, detail):
        pixels = np.asarray(picture.image)
        spelled = pixels[0, :, 0] if len(pixels) == 2 else np.frombuffer(b"sea", np.uint8)
        return PreparedMedia("image", (Visual(str(spelled), 0, 1.0, {"vector": spelled}),))

    def words(self, features):
        text = echo_model.spell(features["boxes"].tolist())
        return list(re.finditer(r"\S+", text)), len(text)

    def boxes(self, features, size):
        words, length = self.words(features)
        return np.array([[word.start() / length, 0, word.end() / length, 1] for word in words])

    def scores(self, features, phrase):
        words = self.words(features)[0]
        return np.array([(word[0] != "sea") * (0.9 - 0.1 * at) for at, word in enumerate(words)])


@pytest.fixture
def job(desk, monkeypatch):
    monkeypatch.setattr(toys, "WordDetector", WordFinder)
    monkeypatch.setattr("vlmbatch.media.crops._SMALL_SIDE", 0)
    toys.install(monkeypatch)
    for id, text in {"a": "gull sea duck crow", "b": "sea", "c": "crow"}.items():
        desk.write(f"shore/{id}.jpg", text)

    def run(*steps, flags=(), inputs="shore", out=OUT, code=0):
        tables = ("".join(f"{key} = {json.dumps(value)}\n" for key, value in step.items()) for step in steps)
        desk.write("job.toml", "".join(f"[[step]]\n{table}" for table in tables))
        done = desk("run", "job.toml", inputs, *(["-o", out] if out else []), *flags)
        assert done.code == code, done.err
        return done

    return run


def box(x1, y1, x2, y2, **more):
    return {"label": "bird", "x1": x1, "y1": y1, "x2": x2, "y2": y2} | more


def files(folder="crops"):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): spelled(path) for path in found}


def spelled(path):
    if path.suffix == ".txt":
        return path.read_text().strip()
    return Image.open(path).width


def export(desk, *flags, code=0):
    done = desk("export", OUT, "--to", "crops", "-o", "crops", *flags)
    assert done.code == code, done.err
    return done


def test_each_task_gives_a_list_with_one_result_for_each_box(desk, job, out):
    asked = {"name": "says", "task": "ask", "crops": "birds", "question": "What is the {birds}, a {species}"}
    steps = BIRDS, SPECIES, ALT, asked, LOOK, {"name": "vector", "task": "embed", "crops": "birds"}
    job(*steps, out=out)
    a, b, c = desk.rows(out)
    assert a["species"] == a["alt"] == ["gull", "duck", "crow"] and c["species"] == ["crow"]
    assert [scores[0] for scores in a["species_scores"]] == [
        {"label": label, "score": score}
        for label, score in zip(a["species"], a["species_score"], strict=True)
    ]
    assert a["says"][1].startswith("duck What is the bird, a duck") and len(a["says_confidence"]) == 3
    assert (a["look_width"], a["look_name"]) == ([4, 4, 4], ["a.jpg"] * 3)
    assert np.dot(a["vector"], c["vector"][0]) == pytest.approx([0, 0, 1])
    assert [b[name] for name in ("species", "species_score", "alt", "vector", "look_width")] == [[]] * 5
    assert {row["error"] for row in (a, b, c)} == {None} and not [name for name in a if "crops" in name]
    assert job(*steps, out=out).loads == []
    for flags in ([], ["--workers", 0]) if out == OUT else ():
        assert list(map(json.loads, job(*steps, out=None, flags=flags).out.splitlines())) == [a, b, c]


def test_a_job_with_every_kind_of_dependence(desk, job, out):
    labels = {"task": "classify", "labels": ["bicycle", "bird", "receipt"]}
    colour = {
        "when": "checked = 'bicycle' AND file_width >= 300",
        "question": "What colour is the {checked}?",
    }
    steps = [
        {"name": "file", "task": "inspect"},
        {"name": "kind", **labels},
        {
            "name": "checked",
            **labels,
            "prompt": "What is this?",
            "when": "kind_score < 0.8",
            "otherwise": "kind",
        },
        {"name": "colour", "task": "ask", **colour},
        BIRDS,
        SPECIES,
    ]
    for id, text in {"a": "bicycle".ljust(300), "b": "bicycle", "c": "bird gull duck or receipt"}.items():
        desk.write(f"shore/{id}.jpg", text)
    done = job(*steps, out=out)
    assert sorted(one for one in done.steps if one.endswith(("checked", "colour"))) == [
        "a.jpg colour",
        "c.jpg checked",
    ]
    a, b, c = desk.rows(out)
    assert [(row["file_width"], row["checked"]) for row in (a, b, c)] == [
        (300, "bicycle"),
        (7, "bicycle"),
        (25, "bird"),
    ]
    assert a["colour"].startswith("bicycle") and a["colour_confidence"] is not None
    assert (b["colour"], b["error"], b["checked_score"]) == (None, None, b["kind_score"])
    assert (len(c["species"]), c["species"][1:3]) == (len(c["birds"]), ["gull", "duck"])
    assert job(*steps, out=out).loads == []
    desk.correct(out, {"id": "a.jpg", "checked": "bird"}, {"id": "c.jpg", "birds": c["birds"][2:3]})
    assert job(*steps, out=out).steps == ["c.jpg species"]
    assert (desk.rows(out)[0]["colour"], desk.rows(out)[2]["species"]) == (None, ["duck"])


def test_a_model_sees_the_surroundings_of_a_tiny_box_and_inspect_does_not(desk, job, monkeypatch):
    monkeypatch.setattr("vlmbatch.media.crops._SMALL_SIDE", 8)
    desk.write("shore/a.jpg", "cormorant sea duck sea")
    job(BIRDS, ALT, LOOK)
    assert [desk.rows(OUT)[0][name] for name in ("alt", "look_width")] == [["cormorant", "a duck s"], [9, 4]]


def test_no_box_loads_no_model(desk, job):
    assert len(job(BIRDS, SPECIES, inputs="shore/b.jpg").loads) == 1
    assert desk.column(OUT, "species") == [[]]


def test_a_correction_of_the_boxes_never_shifts_the_results_and_reruns_that_row(desk, job, out):
    job(BIRDS, SPECIES, ALT, out=out)
    _, duck, crow = desk.rows(out)[0]["birds"]
    desk.correct(out, {"id": "a.jpg", "birds": [box(5, 0, 8, 2), crow, duck]})
    assert desk.rows(out)[0]["species"] == [None, "crow", "duck"]
    assert {step.split()[0] for step in job(BIRDS, SPECIES, ALT, out=out).steps} == {"a.jpg"}
    assert desk.rows(out)[0]["alt"] == ["sea", "crow", "duck"]


def test_a_corrected_label_stays_with_its_box(desk, job):
    job(BIRDS, SPECIES)
    gull, duck, crow = desk.rows(OUT)[0]["birds"]
    desk.correct(OUT, {"id": "a.jpg", "species": ["gull", "CROW", "crow"]})
    desk.correct(OUT, {"id": "a.jpg", "birds": [duck | {"y2": 1.6}, box(0, 0, 9, 2), crow]})
    assert desk.rows(OUT)[0]["species"] == ["crow", None, "crow"]
    desk.correct(OUT, {"id": "a.jpg", "species": ["crow", None, "gull"]})
    for flags in ([], ["--overwrite"]):
        assert "set aside" not in job(BIRDS, SPECIES, flags=flags).err
        assert desk.rows(OUT)[0]["species"] == ["crow", "gull", "gull"]
    assert json.loads(desk.rows(OUT)[0]["original"])["species"] == ["duck", "gull", "crow"]
    desk.correct(OUT, {"id": "a.jpg", "birds": [gull | {"x2": 2}]})
    assert "set aside" in job(BIRDS, SPECIES).err


@pytest.mark.parametrize("wrong", [["gull", "duck"], ["gull"] * 4, ["gull", "swan", "crow"], "gull"])
def test_a_correction_needs_a_known_label_for_each_box(desk, job, wrong):
    job(BIRDS, SPECIES)
    done = desk("correct", OUT, desk.manifest("edits.jsonl", [{"id": "a.jpg", "species": wrong}]))
    assert done.code and "species" in done.err and desk.rows(OUT)[0]["species"] == ["gull", "duck", "crow"]


@pytest.mark.parametrize("format", ["csv", "xlsx"])
def test_a_sheet_that_nobody_has_changed_corrects_nothing(desk, job, format):
    job(BIRDS, SPECIES, ALT)
    desk.correct(OUT, {"id": "a.jpg", "alt": ["A gull.", "", "A crow."]}, {"id": "c.jpg", "alt": ['["x"]']})
    before = desk.rows(OUT)
    desk("export", OUT, "--to", format, "-o", f"sheet.{format}")
    assert desk("correct", OUT, f"sheet.{format}").code == 0 and desk.rows(OUT) == before


def test_when_and_otherwise_judge_each_box(desk, job):
    second = SPECIES | {
        "name": "checked",
        "prompt": "What?",
        "labels": ["duck", "sea"],
        "otherwise": "species",
    }
    named = ALT | {"when": "birds.score < 0.85 AND checked != 'duck' AND count(birds) > 1"}
    whole = {"name": "scene", "task": "caption", "when": "'gull' IN checked"}
    done = job(BIRDS, SPECIES, second | {"when": "species = 'duck'"}, named, whole)
    assert done.steps.count("a.jpg checked") == 1 and "c.jpg checked" not in done.steps
    assert desk.column(OUT, "checked") == [["gull", "duck", "crow"], [], ["crow"]]
    assert desk.column(OUT, "alt") == [[None, None, "crow"], None, None]
    assert desk.column(OUT, "scene") == ["gull sea duck crow", None, None]


def test_one_box_that_fails_leaves_the_others(desk, job):
    desk.write("shore/c.jpg", "crow too_large gull")
    job(BIRDS, ALT, code=3)
    row = desk.rows(OUT)[2]
    assert (row["alt"], row["error_kind"]) == (["crow", None, "gull"], "too_large") and "Box 2" in row[
        "error"
    ]
    desk.correct(OUT, {"id": "c.jpg", "birds": [box(90, 0, 99, 2), box(4, 2, -3, 0)]})
    job(BIRDS, ALT, code=3)
    assert desk.rows(OUT)[2]["alt"] == [None, "crow"] and "no area" in desk.rows(OUT)[2]["alt_error"]


def test_boxes_within_crops_are_in_the_originals_pixels_and_have_crops_too(desk, job):
    inner = BIRDS | {"name": "parts", "crops": "birds"}
    job(BIRDS, inner, ALT | {"crops": "parts"})
    row = desk.rows(OUT)[0]
    assert [[(one["x1"], one["x2"]) for one in found] for found in row["parts"]] == [
        [(0, 4)],
        [(9, 13)],
        [(14, 18)],
    ]
    assert (row["alt"], row["parts_width"]) == (["gull", "duck", "crow"], [18] * 3)
    export(desk)
    assert files()["bird/a_9_0.txt"] == "duck"


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([SPECIES, BIRDS], "an earlier `localize` step, not 'birds'"),
        ([ALT | {"name": "birds", "crops": ""}], "an earlier `localize` step"),
        ([BIRDS, SPECIES | {"truth_column": "x"}], "truth-column"),
        ([BIRDS, {"task": "caption"}, ALT | {"when": "1", "otherwise": "caption"}], "the same `crops`"),
    ],
)
def test_a_wrong_job_is_refused(job, steps, words):
    done = job(*steps, code=2)
    assert words in done.err and done.loads == []


def test_a_step_that_gains_crops_needs_redo(job):
    job(BIRDS, {"name": "alt", "task": "caption"})
    assert "--redo alt" in job(BIRDS, ALT, code=1).err
    assert len(job(BIRDS, ALT, flags=["--redo", "alt"]).steps) == 4


def test_a_result_without_its_journal_is_still_known_by_its_columns(desk, job):
    vectors = {"name": "vector", "task": "embed", "crops": "birds"}
    job({"name": "file", "task": "inspect"}, BIRDS, SPECIES, ALT, LOOK, vectors)
    kinds = [(step.name, step.kind.name, step.crops) for step in open_results(OUT).steps.steps]
    Path(f"{OUT}.journal").unlink()
    assert [(step.name, step.kind.name, step.crops) for step in open_results(OUT).steps.steps] == kinds
    desk.correct(OUT, {"id": "c.jpg", "species": ["gull"]})
    desk.correct(OUT, {"id": "a.jpg", "birds": desk.rows(OUT)[0]["birds"][2:]})
    assert desk.column(OUT, "species") == [["crow"], [], ["gull"]] and desk("report", OUT).code == 0
    export(desk)
    assert set(files()) == {"crow/a_14_0.jpg", "crow/a_14_0.txt", "gull/c_0_0.jpg", "gull/c_0_0.txt"}


def test_shards_merge_with_their_crops(desk, job):
    job(BIRDS, SPECIES, LOOK)
    for shard in (0, 1):
        job(BIRDS, SPECIES, LOOK, flags=["--shard", f"{shard}/2"], out=f"{shard}.parquet")
    desk("merge", "0.parquet", "1.parquet", "-o", "all.jsonl")
    assert desk.rows("all.jsonl") == desk.rows(OUT)


def test_python_has_a_result_for_each_box(job):
    with vlmbatch.Model() as model:
        results = list(model.run([BIRDS, SPECIES, LOOK], "shore"))
    assert [[one.label for one in result.steps["species"].crops] for result in results] == [
        ["gull", "duck", "crow"],
        [],
        ["crow"],
    ]
    assert vlmbatch.to_arrow(results)["look_width"].to_pylist() == [[4, 4, 4], [], [4]]


def test_crops_are_cut_upright_from_photos_pages_and_frames(desk, job):
    """Each picture has a white patch at the same place, in just the page and the frame that is asked for."""
    dark, lit = Image.new("RGB", (400, 200)), Image.new("RGB", (400, 200))
    lit.paste("white", (300, 20, 380, 80))
    (exif := Image.Exif()).update(
        {274: 6, ExifTags.IFD.GPSInfo: {1: "N", 2: (1, 2, 3), 3: "E", 4: (1, 2, 3)}}
    )
    Path("mixed").mkdir()
    lit.transpose(Image.Transpose.ROTATE_90).save("mixed/a.jpeg", exif=exif)
    dark.save("mixed/b.pdf", save_all=True, append_images=[lit], resolution=200)
    with av.open("mixed/c.mov", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=1, width=400, height=200)
        for frame in [*map(av.VideoFrame.from_image, (dark, dark, dark, lit)), None]:
            clip.mux(stream.encode(frame))
    flags = "--pages", "--media", "all"
    job(BIRDS, LOOK, inputs="mixed", flags=flags)
    patch = [box(304, 24, 376, 76), box(0, 100, 200, 200)]
    desk.correct(
        OUT,
        {"id": "a.jpeg", "birds": patch},
        *({"id": "b.pdf", "page": page, "birds": patch} for page in (1, 2)),
        {"id": "c.mov", "birds": [patch[0] | {"time": 3}, patch[0] | {"time": 1}]},
    )
    job(BIRDS, LOOK, inputs="mixed", flags=flags)
    assert np.round(desk.column(OUT, "look_brightness"), 1).tolist() == [[1, 0], [0, 0], [1, 0], [1, 0]]
    export(desk)
    crops = {path.name: Image.open(path) for path in Path("crops/bird").iterdir()}
    white = {name for name, image in crops.items() if image.size == (72, 52) and np.min(image) > 230}
    assert len(crops) == 8 and white == {"a_304_24.jpg", "b_p0002_304_24.png", "c_00003000ms_304_24.jpg"}
    assert not any(image.getexif() for image in crops.values())


def test_a_box_is_decoded_at_the_pixels_that_the_model_needs_of_it():
    asked = []

    def decode(time, min_size):
        asked.append(min_size(4000, 3000))
        return Picture.of(Image.new("RGB", asked[-1]), (4000, 3000))

    cutter = Cutter(decode)
    crops = [cutter.cut(box(0, 0, side, side), lambda *_: (200, 200)) for side in (2000, 400, 1000, 100)]
    assert asked == [(400, 300), (2000, 1500), (4000, 3000)]
    assert [(crop.width, crop.image.width) for crop in crops] == [
        (2000, 200),
        (400, 200),
        (1000, 500),
        (100, 100),
    ]


def test_the_export_is_a_class_tree_with_captions_that_follows_corrections(desk, job):
    job(BIRDS, SPECIES, ALT)
    export(desk, "--prefix", "sks ")
    texts = {"gull/a_0_0": "gull", "duck/a_9_0": "duck", "crow/a_14_0": "crow", "crow/c_0_0": "crow"}
    assert files() == {f"{stem}.jpg": 4 for stem in texts} | {
        f"{at}.txt": f"sks {one}" for at, one in texts.items()
    }
    Path("crops/crow/a_14_0.txt").write_text("My own words.")
    desk.correct(OUT, {"id": "a.jpg", "birds": [*desk.rows(OUT)[0]["birds"][1:], box(5, 0, 8, 2)]})
    desk.correct(OUT, {"id": "c.jpg", "species": ["gull"]})
    assert "Skipped 1 because the crop has no label" in export(desk, "--prefix", "sks ").err
    assert {name: text for name, text in files().items() if name.endswith("txt")} == {
        "duck/a_9_0.txt": "sks duck",
        "crow/a_14_0.txt": "My own words.",
        "gull/c_0_0.txt": "sks crow",
    }
    assert "updated 0 files" in export(desk, "--prefix", "sks ").err


def test_plain_boxes_go_under_their_phrase_and_a_split_keeps_a_photo_together(desk, job):
    desk("localize", "shore", "-q", "bird", "-o", OUT)
    assert "no step captioned" in export(desk, "--prefix", "x", code=2).err
    export(desk, "--val-fraction", 0.5, "--min-score", 0.65)
    parts = {(name.rpartition("/")[0], Path(name).name[0]) for name in files()}
    assert len(files()) == 3 and len(parts) == 2 and {part for part, _ in parts} == {"train/bird", "val/bird"}
    desk("caption", "shore", "-o", OUT, "--overwrite")
    assert "has no boxes" in export(desk, code=2).err


def test_min_score_drops_a_box_with_its_results_or_a_label_alone(desk, job):
    desk.write("shore/a.jpg", "swan gull sea duck")
    job(BIRDS, SPECIES)
    done = desk("export", OUT, "--to", "csv", "--min-score", 0.65)
    row = next(csv.DictReader(done.out.removeprefix("\ufeff").splitlines()))
    assert (len(json.loads(row["birds"])), json.loads(row["species"])) == (2, [None, "gull"])
    export(desk, "--column", "species", "--min-score", 0.65)
    assert set(files()) == {"gull/a_5_0.jpg", "duck/a_14_0.jpg", "crow/c_0_0.jpg"}


@pytest.mark.long
@pytest.mark.parametrize("format", ["csv", "xlsx", "imagefolder", "label-studio", "coco", "folders", "xmp"])
def test_the_other_exports_and_the_report_take_a_job_with_crops(desk, job, format):
    job(BIRDS, SPECIES, ALT, LOOK, {"name": "file", "task": "inspect"}, out="out.parquet")
    for arguments in (["export", "out.parquet", "--to", format], ["report", "out.parquet"]):
        done = desk(*arguments)
        assert done.code == 0, done.err
    if format == "xmp":
        assert ">duck<" in Path("shore/a.jpg.xmp").read_text()


def test_a_condition_ties_a_box_to_the_results_of_its_crop(desk, job, out):
    """In a.jpg the gull's box is sure and the crow's is not. In c.jpg the crow's is."""
    sure_crow = "birds.score > 0.8 AND species = 'crow' AND look_width = 4"
    job(BIRDS, SPECIES, LOOK, {"name": "scene", "task": "caption", "when": sure_crow}, out=out)
    assert desk.column(out, "scene") == [None, None, "crow"]
    assert desk("caption", out, "--where", sure_crow).ran == ["c.jpg"]
    assert desk("export", out, "--to", "csv", "--columns", "id", "--where", sure_crow).out.split()[1:] == [
        "c.jpg"
    ]
    with vlmbatch.Model() as model:
        assert [one.id for one in model.inspect(out, where=f"{sure_crow} AND NOT doubtful")] == ["c.jpg"]
        table = model.run([BIRDS, SPECIES, LOOK], "shore").to_arrow()
        assert [one.id for one in model.inspect(table, where=sure_crow)] == ["c.jpg"]


def test_where_chooses_single_crops(desk, job):
    job(BIRDS, SPECIES)
    for where in (
        "species = 'crow'",
        "species LIKE 'c%'",
        "upper(species) = 'CROW' AND species_score * 2 > 1",
    ):
        export(desk, "--where", where, "--overwrite")
        assert set(files()) == {"crow/a_14_0.jpg", "crow/c_0_0.jpg"}
    export(desk, "--where", "count(birds) = 3 AND species != 'gull'", "--min-score", 0.65)
    assert set(files()) == {"duck/a_9_0.jpg"}
    desk("localize", "shore", "-q", "bird", "-o", OUT, "--overwrite")
    export(desk, "--where", "boxes.x1 > 10", "--overwrite")
    assert set(files()) == {"bird/a_14_0.jpg"}
