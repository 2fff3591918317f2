import json

import pytest

import vlmbatch
from vlmbatch.tasks.templates import message


@pytest.fixture(autouse=True)
def manifest(desk):
    desk.write("cat.jpg", "cat")
    desk.write("m.csv", "image,place,year\ncat.jpg,Oslo,2020\n")


@pytest.mark.parametrize(
    "task",
    [
        ["caption", "--prompt"],
        ["ask", "-q"],
        ["embed", "--pool", "mean", "--prompt"],
        ["classify", "--labels", "a,b", "--prompt"],
    ],
)
def test_an_unknown_name_is_refused_before_the_model_loads(desk, task):
    done = desk(*task, "Taken at {plcae}", "m.csv", "-o", "out.jsonl")
    assert (done.code, done.loads) == (2, []) and "{plcae}" in done.err and "place, year" in done.err


def test_an_unknown_name_is_refused_in_a_job_and_in_python(desk):
    desk.write("job.toml", '[[step]]\nname = "a"\ntask = "caption"\nprompt = "At {year:04}"\n')
    assert desk("run", "job.toml", "m.csv").code == 2
    with vlmbatch.Model() as model:
        with pytest.raises(vlmbatch.UsageError, match="plcae"):
            list(model.caption("m.csv", prompt="At {plcae}"))
        (result,) = model.caption(iter(["cat.jpg"]), prompt="At {plcae}")
        assert result.error_kind == "manifest" and "{plcae}" in result.error


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{place}} is {place}", "{place} is Oslo"),
        ("{{{place}}}", "{Oslo}"),
        ('As {"a": {"b": 1}} or {}', 'As {"a": {"b": 1}} or {}'),
        ('{{"a": {{"b": "{place}"}}}}', '{"a": {"b": "Oslo"}}'),
    ],
)
def test_doubled_braces_and_those_of_json_are_text(desk, template, text):
    assert json.loads(desk("caption", "m.csv", "--prompt", template).out)["caption"] == f"cat {text}"


def test_the_braces_of_a_rows_own_prompt_are_text():
    assert message("{{a}} {b}", []) == ["{{a}} {b}"]


def test_a_key_that_a_json_line_leaves_out_is_an_empty_cell(desk):
    desk.manifest("m.jsonl", [{"image": "cat.jpg", "place": "Oslo"}, {"image": "cat.jpg"}])
    rows = map(json.loads, desk("caption", "m.jsonl", "--prompt", "at {place}!").out.splitlines())
    assert [row["caption"] for row in rows] == ["cat at Oslo!", "cat at !"]
