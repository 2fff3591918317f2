import json
from pathlib import Path

import pytest


def caption(desk, *arguments):
    done = desk("caption", *arguments, "-o", "out.jsonl", "--overwrite")
    assert done.code == 0, done.err
    return settings(desk) | {"caption": desk.rows("out.jsonl")[0]["caption"]}


def settings(desk, name="out.jsonl"):
    return json.loads(desk("status", name, "--json").out)["settings"]


def test_flag_beats_column_beats_environment_beats_config(desk, monkeypatch):
    desk.photos(1)
    desk.write("m.csv", "image,prompt\nphotos/00.jpg,column\n")
    desk.write("c.toml", 'prompt = "config"')
    assert caption(desk, "photos", "--config", "c.toml")["prompt"] == "config"
    assert caption(desk, "m.csv", "--config", "c.toml")["caption"] == "photo 0 column"
    monkeypatch.setenv("VLMBATCH_PROMPT", "the environment")
    monkeypatch.setenv("VLMBATCH_CONFIG", "c.toml")
    assert caption(desk, "photos")["prompt"] == "the environment"
    assert caption(desk, "m.csv")["caption"] == "photo 0 column"
    flagged = caption(desk, "m.csv", "--prompt", "flag")
    assert (flagged["prompt"], flagged["caption"]) == ("flag", "photo 0 flag")


def test_a_higher_layer_also_beats_its_rival(desk, monkeypatch):
    desk.photos(1)
    desk.write("c.toml", 'prompt = "config"\nframes = 3')
    chosen = caption(desk, "photos", "--config", "c.toml", "--style", "tags", "--fps", 2)
    assert [chosen[key] for key in ("prompt", "style", "frames", "fps")] == [None, "tags", None, 2]
    monkeypatch.setenv("VLMBATCH_STYLE", "detailed")
    assert caption(desk, "photos", "--config", "c.toml")["style"] == "detailed"


def test_variables_are_whole_values_and_can_turn_a_switch_off(desk, monkeypatch):
    desk.photos(1)
    desk.write("c.toml", "logprobs = true\nembeddings = true")
    monkeypatch.setenv("VLMBATCH_QUESTION", "What is it?")
    monkeypatch.setenv("VLMBATCH_LOGPROBS", "0")
    monkeypatch.setenv("VLMBATCH_MODEL", "")
    desk("ask", "photos", "-o", "out.jsonl", "--config", "c.toml")
    assert [settings(desk)[key] for key in ("questions", "logprobs", "embeddings")] == [
        ["What is it?"],
        False,
        True,
    ]
    monkeypatch.setenv("VLMBATCH_MAX_TOKENS", "many")
    assert "Error: VLMBATCH_MAX_TOKENS: " in desk("caption", "photos").err


def test_one_file_serves_several_tasks_and_its_paths_start_at_it(desk):
    desk.photos(1, "job/photos")
    desk.write("job/labels.txt", "cat\ndog\n")
    text = 'inputs = "photos"\nmax-tokens = 5\nlabels = "labels.txt"\noutput = "a.jsonl"\n'
    desk.write("job/c.toml", text + '[caption]\nmax_tokens = 7\noutput = "b.jsonl"')
    assert [desk(task, "--config", "job/c.toml").code for task in ("classify", "caption")] == [0, 0]
    assert settings(desk, "job/a.jsonl")["task"] == "classify"
    assert settings(desk, "job/b.jsonl")["max_tokens"] == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_windows_saves_it(desk, encoding):
    desk.photos(1)
    Path("c.toml").write_bytes('[Caption]\r\nPrompt = "café"\r\nMAX_TOKENS = "9"\r\n'.encode(encoding))
    chosen = caption(desk, "photos", "--config", "c.toml")
    assert (chosen["prompt"], chosen["max_tokens"]) == ("café", 9)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max-token = 5", "no setting 'max-token'; did you mean max-tokens?"),
        ("[ask]\nstyle = 'tags'", "no setting 'style' in [ask]"),
        ("[captions]", "[captions] is not a task"),
        ("limit = -1", "c.toml: limit must be"),
        ("limit = 1.5", "c.toml: limit: "),
        ("limit = true", "needs a value"),
        ("dtype = 'fp32'", "float32"),
        ("prompt = ['a', 'b']", "single value"),
        ("top-p = 1\ntop_p = 1", "set twice"),
        ("\nprompt = unquoted", "line 2"),
    ],
)
def test_a_wrong_config_names_the_file_and_the_key(desk, text, said):
    desk.write("c.toml", text)
    refused = desk("caption", "--config", "c.toml")
    assert refused.code == 2
    assert refused.err.startswith("Error: c.toml")
    assert said in refused.err
