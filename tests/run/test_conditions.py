"""Steps that use earlier steps: `when`, `otherwise`, `{step}` in a prompt, and `--redo`."""

import json

import pytest

import vlmbatch
from vlmbatch.conditions import Condition

OUT = "out.jsonl"
KIND = {"name": "kind", "task": "classify", "labels": ["cat", "dog"], "prompt": "What?"}
NAME = {
    "name": "name",
    "task": "caption",
    "prompt": "Name the {kind}.",
    "when": "kind = 'cat'",
    "model": "big",
}


@pytest.fixture
def job(desk):
    for id, text in {"a": "cat", "b": "dog", "c": "cat"}.items():
        desk.write(f"pets/{id}.jpg", text)

    def run(*steps, flags=(), inputs="pets", out=OUT):
        tables = ("".join(f"{key} = {json.dumps(value)}\n" for key, value in step.items()) for step in steps)
        desk.write("job.toml", "".join(f"[[step]]\n{table}" for table in tables))
        return desk("run", "job.toml", inputs, *(["-o", out] if out else []), *flags)

    return run


def models(done):
    return [load["model"] for load in done.loads]


def test_a_step_runs_on_just_the_rows_of_its_condition(desk, job, out):
    done = job(KIND, NAME, out=out)
    assert (done.code, sorted(done.steps)) == (
        0,
        ["a.jpg kind", "a.jpg name", "b.jpg kind", "c.jpg kind", "c.jpg name"],
    )
    assert desk.column(out, "name") == ["cat Name the cat.", None, "cat Name the cat."]
    skipped = desk.rows(out)[1]
    assert {value for name, value in skipped.items() if name.startswith(("name", "error"))} == {None}
    assert job(KIND, NAME, out=out).loads == []


@pytest.mark.parametrize("flags", [[], ["--workers", 0]])
def test_stdout_has_the_same_rows_as_a_file(desk, job, flags):
    job(KIND, NAME)
    assert list(map(json.loads, job(KIND, NAME, out=None, flags=flags).out.splitlines())) == desk.rows(OUT)


def test_a_correction_reruns_only_that_rows_later_step(desk, job):
    job(KIND, NAME, {"name": "alt", "task": "caption"})
    desk.correct(OUT, {"id": "b.jpg", "kind": "cat"}, {"id": "c.jpg", "kind": "dog"})
    again = job(KIND, NAME, {"name": "alt", "task": "caption"})
    assert (again.steps, models(again)) == (["b.jpg name"], ["big"])
    assert desk.column(OUT, "name") == ["cat Name the cat.", "dog Name the cat.", None]
    desk.correct(OUT, {"id": "b.jpg", "corrected": False})
    assert job(KIND, NAME, {"name": "alt", "task": "caption"}).loads == []
    assert desk.column(OUT, "name") == ["cat Name the cat.", None, None]


def test_later_steps_see_a_correction_at_once_after_a_star_or_overwrite(desk, job):
    job(KIND, NAME)
    desk.correct(OUT, {"id": "b.jpg", "kind": "cat"})
    desk.star("pets/b.jpg")
    for flags in ([], ["--overwrite"]):
        job(KIND, NAME, flags=flags)
        assert desk.column(OUT, "name")[1] == "dog Name the cat."


def test_a_later_steps_correction_is_set_aside_while_the_step_is_skipped(desk, job):
    plain = NAME | {"prompt": "Name it."}
    job(KIND, plain)
    desk.correct(OUT, {"id": "a.jpg", "name": "Tom"})
    for kind, name in (("dog", None), ("cat", "Tom")):
        desk.correct(OUT, {"id": "a.jpg", "kind": kind})
        done = job(KIND, plain)
        assert (done.steps, desk.column(OUT, "name")[0], "set aside" in done.err) == ([], name, name is None)


def test_a_model_that_no_row_needs_is_not_loaded_and_is_recorded_when_one_does(desk, job, out, monkeypatch):
    later = {"name": "name", "task": "caption", "when": "kind = 'dog' AND id = 'd.jpg'", "revision": "2" * 40}
    assert len(job(KIND, later, out=out).loads) == 1
    assert desk.column(out, "name") == desk.column(out, "name_finish_reason") == [None] * 3
    desk.write("pets/d.jpg", "dog")
    monkeypatch.setenv("ECHO_RELEASE", "2")
    assert len(job(KIND, later, out=out).loads) == 2
    steps = json.loads(desk("status", out, "--json").out)["settings"]["steps"]
    assert [step["model"] for step in steps.values()] == ["scripted/v1", "scripted/v2"]
    assert desk.column(out, "name") == [None, None, None, "dog"]


def test_a_later_model_that_cannot_be_loaded_stops_the_run_and_leaves_its_rows_to_do(desk, job):
    failed = job(KIND, NAME | {"model": "no/such"})
    assert (failed.code, failed.err.splitlines()[-1]) == (1, "Error: There is no model no/such.")
    assert job(KIND, NAME).code == 0
    assert desk.column(OUT, "name") == ["cat Name the cat.", None, "cat Name the cat."]


def test_otherwise_takes_the_other_steps_result_and_its_correction(desk, job):
    checked = KIND | {
        "name": "checked",
        "labels": ["dog", "wolf"],
        "when": "kind = 'dog'",
        "otherwise": "kind",
    }
    last = {"name": "last", "task": "ask", "question": "A {checked}?"}
    assert "a.jpg checked" not in job(KIND, checked, last).steps
    rows = desk.rows(OUT)
    assert [row["last"] for row in rows] == ["cat A cat?", "dog A dog?", "cat A cat?"]
    assert rows[0]["checked_scores"] == rows[0]["kind_scores"]
    assert rows[1]["checked_scores"][1]["label"] == "wolf"
    desk.correct(OUT, {"id": "a.jpg", "kind": None})
    assert desk.column(OUT, "checked")[0] is None
    assert (job(KIND, checked, last).steps, desk.column(OUT, "last")[0]) == ([], None)


def test_a_changed_condition_runs_only_the_rows_that_it_adds(desk, job):
    job(KIND, NAME)
    assert job(KIND, NAME | {"when": "kind = 'dog'"}).steps == ["b.jpg name"]
    assert desk.column(OUT, "name") == [None, "dog Name the dog.", None]
    assert job(KIND, NAME).loads == []
    assert desk.column(OUT, "name") == ["cat Name the cat.", None, "cat Name the cat."]


def test_redo_runs_a_changed_step_and_the_steps_whose_input_it_changes(desk, job, out):
    alt = {"name": "alt", "task": "caption"}
    job(KIND, NAME, alt, out=out)
    desk.correct(out, {"id": "a.jpg", "alt": "Mine."})
    changed = KIND | {"labels": ["cat", "dog", "owl"]}
    assert job(changed, NAME, alt, out=out).code == 1
    assert sorted(job(changed, NAME, alt, out=out, flags=["--redo", "kind"]).steps) == [
        f"{id}.jpg kind" for id in "abc"
    ]
    assert [len(scores) for scores in desk.column(out, "kind_scores")] == [3] * 3
    assert job(changed, NAME, alt, out=out).loads == []
    assert job(changed, alt, out=out, flags=["--redo", "name"]).loads == []
    assert ("name" in desk.rows(out)[0], desk.column(out, "alt")[0]) == (False, "Mine.")
    assert "names no step 'kin'" in job(changed, alt, out=out, flags=["--redo", "kin"]).err


def test_a_redo_that_stops_early_keeps_every_row_and_goes_on_without_the_flag(desk, job):
    job({"name": "x", "task": "caption"})
    boxes = {"name": "x", "task": "embed"}
    job(boxes, flags=["--redo", "x", "--limit", 1])
    assert [value is None for value in desk.column(OUT, "x")] == [False, True, True]
    assert sorted(job(boxes).steps) == ["b.jpg x", "c.jpg x"]


def test_a_step_waits_for_one_that_failed(desk, job):
    desk.write("pets/b.jpg", "fetch")
    assert job(KIND, {"name": "name", "task": "caption", "prompt": "The {kind}."}).code == 3
    row = desk.rows(OUT)[1]
    assert (row["error_kind"], row["name"], row["name_error"]) == ("fetch", None, None)


def test_a_condition_sees_the_manifest_and_its_cells_stay_text(desk, job):
    desk.write("m.csv", "image,Unit Price,kind\npets/a.jpg,9,x\npets/b.jpg,10,') OR 1 --\npets/c.jpg,,x\n")
    step = {"name": "alt", "task": "caption", "when": '"unit price" > 9.5 AND input_kind != kind'}
    assert job(KIND, step, inputs="m.csv").code == 0
    assert desk.column(OUT, "alt") == [None, "dog", None]
    desk.write("m.csv", "image,Unit Price,kind\npets/a.jpg,100,x\npets/b.jpg,10,dog\npets/c.jpg,,x\n")
    assert job(KIND, step, inputs="m.csv").steps == ["pets/a.jpg alt"]
    assert desk.column(OUT, "alt") == ["cat", None, None]


def test_a_prompts_name_stays_the_manifests_column(desk, job):
    desk.write("m.csv", "image,kind\npets/a.jpg,tabby\n")
    assert "{kind} is the input's column" in job(KIND, NAME, inputs="m.csv").err
    assert desk.column(OUT, "name") == ["cat Name the tabby."]


def test_an_earlier_result_is_text_in_a_prompt(desk, job):
    desk.write("pets/a.jpg", "{image2} {id}")
    job(
        {"name": "prompt", "task": "caption"},
        {"name": "b", "task": "caption", "prompt": "Is {prompt}"},
        {"name": "c", "task": "caption"},
    )
    assert (desk.column(OUT, "b")[0], desk.column(OUT, "c")[0]) == (
        "{image2} {id} Is {image2} {id}",
        "{image2} {id}",
    )


def test_each_segment_is_judged_alone(desk, job):
    desk.write("films/a.mp4", "cat")
    job(KIND, NAME | {"when": "start > 0"}, inputs="films/a.mp4", flags=["--segment", 2])
    assert desk.column(OUT, "name") == [None, "cat Name the cat."]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ({"when": "kind_scor < 1"}, "`when` names kind_scor, which is no column"),
        ({"when": '"kind_scor" < 1'}, "there are kind, kind_score"),
        ({"when": "kind = cat"}, "Text goes in single quotes"),
        ({"when": "name IS NULL"}, "`when` names name"),
        ({"when": "kind ="}, "is not an SQL condition"),
        ({"when": "1); DROP TABLE x; --"}, "is not an SQL condition"),
        ({"when": "kind.score > 1"}, "kind.score"),
        ({"prompt": "The {knid}."}, "The prompt names {knid}"),
        ({"otherwise": "knd"}, "must name an earlier step"),
        ({"otherwise": "kind", "when": None, "prompt": "Hi"}, "no effect without `when`"),
        (
            {"task": "localize", "query": "x", "prompt": None, "otherwise": "kind"},
            "needs results of one type",
        ),
    ],
)
def test_a_wrong_step_is_refused_before_any_work(desk, job, step, said):
    refused = job(KIND, {key: value for key, value in (NAME | step).items() if value is not None})
    assert (refused.code, refused.loads, list(desk.folder.glob("*out*"))) == (2, [], [])
    assert refused.err.startswith("Error: Step name: ") and said in refused.err


@pytest.mark.parametrize(
    ("text", "value", "holds"),
    [
        ("x > 9", "10", True),
        ("x > 10", " 9.5", False),
        ("x = '10'", "10", True),
        ("x LIKE '00%' AND x != 7", "007", True),
        ("x IS NULL", " ", True),
        ("x IS NULL", float("nan"), True),
        ("x", True, True),
        ("NOT x", None, False),
        ("json_extract(x, '$.a') = 2", {"a": 2}, True),
        ("json_array_length(x) > 1 -- a comment", ["a", "b"], True),
        ("x = 'say \"hi\"'", 'say "hi"', True),
    ],
)
def test_a_condition_reads_cells_as_people_mean_them(text, value, holds):
    assert Condition(text).holds([value]) is holds


def test_a_condition_that_fails_on_one_row_fails_only_its_step_there(desk, job):
    desk.write("m.csv", "image,notes\npets/a.jpg,[1]\npets/b.jpg,oops\n")
    assert job(KIND, NAME | {"when": "json_array_length(notes)"}, inputs="m.csv").code == 3
    assert [(row["kind"], row["name_error_kind"]) for row in desk.rows(OUT)] == [
        ("cat", None),
        ("dog", "manifest"),
    ]


def test_python_has_conditions_corrections_and_redo(desk, job):
    with vlmbatch.Model() as model:
        list(model.run([KIND, NAME], "pets", output=OUT))
        desk.correct(OUT, {"id": "b.jpg", "kind": "cat"})
        _, b, _ = model.run([KIND, NAME | {"prompt": "A {kind}?"}], "pets", output=OUT, redo="name")
    assert (b.corrected, b.original, b.steps["name"].caption) == (True, {"kind": "dog"}, "dog A cat?")
    assert (b.steps["kind"].label, b.steps["kind"].original, b.steps["name"].corrected) == (
        "cat",
        {"label": "dog"},
        False,
    )


def test_shards_that_loaded_different_models_merge(desk, job):
    step = NAME | {"when": "id = 'a.jpg'"}
    for number in range(3):
        job(KIND, step, out=f"part-{number}.jsonl", flags=["--shard", f"{number}/3"])
    assert desk("merge", *desk.folder.glob("part-*"), "-o", OUT).code == 0
    assert desk.column(OUT, "name") == ["cat Name the cat.", None, None]
    assert job(KIND, step).loads == []


@pytest.mark.parametrize("is_together", [True, False])
@pytest.mark.parametrize("id, kind, other", [("a.jpg", "dog", "cat"), ("b.jpg", "cat", "dog")])
def test_a_later_steps_correction_goes_with_the_earlier_one_that_was_seen(
    desk, job, is_together, id, kind, other
):
    def shown():
        assert job(KIND, NAME).code == 0
        return next(row["name"] for row in desk.rows(OUT) if row["id"] == id)

    shown()
    if not is_together:
        desk.correct(OUT, {"id": id, "kind": kind})
    desk.correct(OUT, {"id": id, "name": "Tom"} | ({"kind": kind} if is_together else {}))
    assert shown() == shown() == "Tom"
    desk.correct(OUT, {"id": id, "kind": other})
    assert shown() != "Tom"
    assert desk.column(f"{OUT}.set-aside.jsonl", "name") == ["Tom"]


def test_a_copy_from_before_a_redo_has_no_edits(desk, job):
    job(KIND, NAME)
    desk.manifest("copy.jsonl", desk.rows(OUT))
    job(KIND, NAME | {"prompt": "Call it."}, flags=["--redo", "name"])
    done = desk("correct", OUT, "copy.jsonl", "--force")
    assert (done.code, desk.column(OUT, "name")) == (0, ["cat Call it.", None, "cat Call it."])


@pytest.mark.parametrize("is_redo", [True, False])
def test_a_step_that_is_due_while_files_are_out_of_reach_runs_once_they_are_back(desk, job, is_redo):
    desk.manifest("in.jsonl", [{"image": "pets/a.jpg"}, {"image": "pets/b.jpg"}])
    job(KIND, *[NAME] * is_redo, inputs="in.jsonl")
    (desk.folder / "pets").rename("away")
    done = job(KIND, NAME, inputs="in.jsonl", flags=["--redo", "name"] * is_redo)
    assert done.code == 3
    assert "1 waiting for files that are out of reach" in done.err
    assert desk.column(OUT, "kind") == ["cat", "dog"]
    (desk.folder / "away").rename("pets")
    assert job(KIND, NAME, inputs="in.jsonl").steps == ["pets/a.jpg name"]


@pytest.mark.parametrize("more", [{}, {"otherwise": "alt"}])
def test_a_copy_from_when_a_step_was_skipped_has_only_the_edits_made_in_it(desk, job, more):
    alt = {"name": "alt", "task": "caption"}
    job(KIND, alt, NAME | more)
    rows = desk.rows(OUT)
    job(KIND, alt, NAME | more | {"when": "TRUE"})
    rows[0]["name"] = None
    assert desk("correct", OUT, desk.manifest("copy.jsonl", rows), "--force").code == 0
    assert desk.column(OUT, "name") == [None, "dog Name the dog.", "cat Name the cat."]


def test_a_row_whose_only_result_is_stale_while_its_file_is_out_of_reach_stays(desk, job):
    def run(note):
        desk.manifest("in.jsonl", [{"image": "pets/a.jpg", "note": note}])
        done = job({"name": "alt", "task": "caption", "prompt": "{note}"}, inputs="in.jsonl")
        return done.code, desk.column(OUT, "alt")

    run("old")
    (desk.folder / "pets").rename("away")
    assert run("new") == run("new") == (3, [None])
    (desk.folder / "away").rename("pets")
    assert run("new") == (0, ["cat new"])


def test_a_row_with_a_failed_step_keeps_its_others_while_its_file_is_out_of_reach(desk, job):
    desk.manifest("in.jsonl", [{"image": "pets/a.jpg"}])
    steps = KIND, NAME | {"when": "json_extract(kind, '$.field')"}
    assert job(*steps, inputs="in.jsonl").code == 3
    before = desk.rows(OUT)
    (desk.folder / "pets").rename("away")
    job(*steps, inputs="in.jsonl")
    assert desk.rows(OUT) == before


@pytest.mark.parametrize("when", ["page = 1", '"end" > 1'])
def test_a_condition_on_pages_or_segments_that_the_run_lacks_is_refused(job, when):
    done = job(KIND, NAME | {"when": when})
    assert (done.code, done.steps) == (2, [])
    assert "which is no column" in done.err


def test_a_correction_of_one_step_does_not_shield_an_unrelated_one_from_a_changed_cell(desk, job):
    step = {"name": "ask", "task": "caption", "prompt": "Is it {hue}?"}
    job(KIND, step, inputs=desk.write("m.csv", "id,image,hue\na,pets/a.jpg,red\n"))
    assert "Run the job again" not in desk.correct(OUT, {"id": "a", "kind": "dog", "ask": "Yes."}).err
    job(KIND, step, inputs=desk.write("m.csv", "id,image,hue\na,pets/a.jpg,blue\n"))
    assert (desk.column(OUT, "kind"), desk.column(OUT, "ask")) == (["dog"], ["cat Is it blue?"])
