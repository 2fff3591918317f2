"""A flag that would have no effect is refused. A default that several tasks share holds where it can."""

import pytest
import tiny

import vlmbatch
from vlmbatch.errors import UsageError

UNUSED = [
    ("caption", "top-p", "0.9", "without --temperature"),
    ("caption", "id-column", "sku", "without a manifest"),
    ("embed", "image-column", "photo", "without a manifest"),
    ("caption", "seed", "3", "without --temperature"),
    ("embed", "seed", "3", "without --temperature"),
    ("caption", "overwrite", None, "without --output"),
    ("caption -o -", "prune", None, "without --output"),
    ("embed", "retry-errors", None, "without --output"),
    ("ask -q Why?", "cache-size", "1GB", "without --cache"),
    ("caption", "ray-workers", "2", "without --ray"),
    ("caption --workers 0", "timeout", "5", "when --workers is 0"),
    ("caption --no-remote", "user-agent", "me", "with --no-remote"),
    ("localize -q cat --method detector --dry-run", "max-tokens", "5", "with --method detector"),
    ("localize -q cat --method relevance --dry-run", "system", "Hi", "with --method relevance"),
    ("localize -q cat --method relevance --dry-run", "logprobs", None, "with --method relevance"),
]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {
        name: str(tiny.build(name, tmp_path_factory.mktemp(name))) for name in ("siglip", "owlvit", "smolvlm")
    }


@pytest.mark.parametrize(("line", "flag", "value", "why"), UNUSED)
def test_only_the_tasks_own_value_is_refused(desk, line, flag, value, why):
    desk.photos(1)
    task, start = line.split()[0], [*line.split(), "photos"]
    setting = f'{flag} = "{value}"' if value else f"{flag} = true"
    desk.log.with_name("own.toml").write_text(f"[{task}]\n{setting}")
    desk.log.with_name("shared.toml").write_text(setting)
    for more in ([f"--{flag}", *filter(None, [value])], ["--config", desk.log.with_name("own.toml")]):
        refused = desk(*start, *more)
        assert (refused.code, refused.loads) == (2, []) and f"--{flag} has no effect {why}" in refused.err
    assert desk(*start, "--config", desk.log.with_name("shared.toml")).code == 0


@pytest.mark.parametrize("line", ["embed --prompt", "classify --labels a,b --prompt", "localize -q"])
def test_an_unknown_name_is_refused_before_the_model_loads(desk, line):
    desk.photos(1)
    refused = desk(*line.split(), "at {plcae}", "photos")
    assert (refused.code, refused.loads) == (2, []) and "{plcae}" in refused.err


def test_an_output_that_recorded_an_unused_top_p_goes_on_without_it(desk, monkeypatch):
    desk.photos(2)
    monkeypatch.setenv("VLMBATCH_TOP_P", "0.9")
    assert desk("caption", "photos", "-o", "out.jsonl", "--limit", 1).code == 0
    monkeypatch.delenv("VLMBATCH_TOP_P")
    assert desk("caption", "photos", "-o", "out.jsonl").code == 0 and len(desk.rows("out.jsonl")) == 2


def test_a_variable_holds_only_where_it_can(desk, monkeypatch):
    desk.photos(1)
    for name, value in {"TOP_P": "0.9", "SEED": "3", "MAX_TOKENS": "9", "PRUNE": "1"}.items():
        monkeypatch.setenv(f"VLMBATCH_{name}", value)
    assert desk("caption", "photos").code == desk("embed", "photos").code == 0


@pytest.mark.parametrize("line", ["classify --labels a,b", "embed"])
def test_tasks_that_write_nothing_have_no_token_limit(desk, line):
    desk.photos(1)
    refused = desk(*line.split(), "photos", "--max-tokens", 5)
    assert refused.code == 2 and "--max-tokens" in refused.err


@pytest.mark.parametrize(
    ("family", "line", "flag"),
    [
        ("siglip", "embed", "--detail high"),
        ("siglip", "classify --labels a,b", "--detail medium"),
        ("owlvit", "localize -q cat", "--detail high"),
        ("owlvit", "localize -q cat", "--max-tokens 5"),
        ("owlvit", "localize -q cat", "--temperature 1"),
        ("smolvlm", "localize -q cat", "--detail high"),
        ("smolvlm", "localize -q cat", "--system Hi"),
    ],
)
def test_what_the_model_cannot_follow_is_refused(
    command, checkpoints, pictures, monkeypatch, family, line, flag
):
    start, (name, value) = [*line.split(), pictures[0], "-m", checkpoints[family]], flag.split()
    code, _, err = command(*start, name, value)
    assert code == 2 and f"{name} has no effect here" in err
    monkeypatch.setenv("VLMBATCH_" + name[2:].upper().replace("-", "_"), value)
    assert command(*start)[0] == 0


def test_a_jobs_flag_needs_one_step_that_follows_it(command, checkpoints, tiny_model, pictures, tmp_path):
    job, step = tmp_path / "job.toml", '[[step]]\nname = "{}"\ntask = "embed"\nmodel = "{}"\n'
    dual, generative = step.format("a", checkpoints["siglip"]), step.format("b", tiny_model)
    for text, flags, code in [
        (dual + generative, ["--detail", "high"], 0),
        ('detail = "high"\n' + dual, [], 0),
        (dual, ["--detail", "high"], 2),
        (generative + dual + 'detail = "high"', [], 2),
        ('[[step]]\ntask = "caption"\nseed = 3', [], 2),
        ('[[step]]\ntask = "classify"\nlabels = "a,b"\nno-remote = true', [], 2),
    ]:
        job.write_text(text)
        found, _, err = command("run", job, pictures[0], *flags)
        assert (found, "has no effect" in err) == (code, bool(code)), err


def test_a_step_gets_its_own_batch_size(desk):
    desk.photos(1)
    steps = [{"name": f"n{size}", "task": "caption", "batch_size": size} for size in (2, 3)]
    with vlmbatch.Model() as model:
        assert next(model.run(steps, "photos")).ok
    assert [load["batch_size"] for load in desk.events("load")] == [2, 3]


def test_python_names_the_keyword(desk):
    desk.photos(1)
    with vlmbatch.Model() as model, pytest.raises(UsageError, match=r"^prune has no effect without output"):
        model.caption("photos", prune=True)
