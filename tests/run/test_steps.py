"""`vlmbatch run`, and `Model.run`."""

import functools
import http.server
import json
import threading
from pathlib import Path

import echo_model
import pyarrow as pa
import pytest
from PIL import Image

import vlmbatch
from vlmbatch.engine.service import Service
from vlmbatch.media import images
from vlmbatch.results.schema import ResultSchema

ALT = '[[step]]\nname = "alt"\ntask = "caption"\n'
KIND = '[[step]]\nname = "kind"\ntask = "classify"\nlabels = ["photo 0", "photo 1"]\nprompt = "What?"\n'
COLOUR = '[[step]]\nname = "colour"\ntask = "ask"\nquestion = "Is it {hue}?"\n'


@pytest.fixture
def shop(desk):
    desk.photos(2)
    desk.write("m.csv", "sku,image,hue,kind\n001,photos/00.jpg,red,a\n002,photos/01.jpg,blue,b\n")

    def run(*steps, flags=(), out="out.jsonl"):
        desk.write("job.toml", f'inputs = ["m.csv"]\noutput = "{out}"\nid-column = "sku"\n' + "".join(steps))
        return desk("run", "job.toml", *flags)

    return run


@pytest.fixture
def requests(monkeypatch):
    """The requests about a toy photo that the engine is given."""
    seen = []

    def submit(self, request, submit=Service.submit):
        seen.extend([request] if any(one.key.startswith("photo") for one in request.visuals) else [])
        return submit(self, request)

    monkeypatch.setattr(Service, "submit", submit)
    return seen


def test_each_step_writes_its_columns_into_one_table(desk, shop, out):
    done = shop(KIND, ALT, COLOUR, out=out)
    assert (done.code, len(done.loads)) == (0, 1), done.err
    first = desk.rows(out)[0]
    assert (
        first.items()
        >= {"id": "001", "kind": "photo 0", "alt": "photo 0", "colour": "photo 0 Is it red?"}.items()
    )
    assert (
        first.items() >= {"alt_finish_reason": "stop", "input_kind": "a", "hue": "red", "error": None}.items()
    )
    assert first["kind_score"] > 0.99
    assert list(first)[:4] == ["id", "source", "kind", "kind_score"]
    again = shop(KIND, ALT, COLOUR, out=out)
    assert (again.code, again.loads) == (0, [])


def test_steps_on_one_model_share_the_decode_and_the_request(shop, requests, monkeypatch):
    decoded = []
    monkeypatch.setattr(images, "decode_image", lambda *a, f=images.decode_image: decoded.append(1) or f(*a))
    shop(KIND, ALT, COLOUR)
    assert ([len(request.branches) for request in requests], len(decoded)) == ([3, 3], 2)


def test_an_added_step_or_a_changed_cell_runs_only_that_step(desk, shop, requests):
    shop(ALT)
    requests.clear()
    assert shop(ALT, COLOUR, flags=["--limit", 1]).code == 0
    assert shop(ALT, COLOUR).ran == ["002"]
    desk.write("m.csv", Path("m.csv").read_text().replace("blue", "green"))
    assert shop(ALT, COLOUR).ran == ["002"]
    assert [len(request.branches) for request in requests] == [1, 1, 1]
    assert [(row["alt"], row["colour"]) for row in desk.rows("out.jsonl")] == [
        ("photo 0", "photo 0 Is it red?"),
        ("photo 1", "photo 1 Is it green?"),
    ]


def test_a_changed_step_is_refused_by_name_and_a_step_keeps_its_model(desk, shop, monkeypatch):
    shop(ALT, flags=["--limit", 1])
    refused = shop(ALT + "max-tokens = 3\n").err
    assert ("in the step alt, max_tokens was" in refused, "`--redo alt`" in refused) == (True, True)
    assert "the step alt is now left out" in shop(COLOUR).err
    monkeypatch.setenv("ECHO_RELEASE", "2")
    assert [load["model"] for load in shop(ALT).loads] == ["scripted/v1"]


def test_a_steps_failure_leaves_the_others_results(desk, shop, requests):
    failing = '[[step]]\nname = "pair"\ntask = "caption"\nprompt = "And {image2}?"\n'
    assert shop(ALT, failing).code == 3
    row = desk.rows("out.jsonl")[0]
    assert (row["alt"], row["alt_error"], row["pair"], row["pair_error_kind"]) == (
        "photo 0",
        None,
        None,
        "manifest",
    )
    assert row["error"].startswith(f"Step pair: {desk.folder}/m.csv, line 2")
    requests.clear()
    assert (shop(ALT, failing, flags=["--retry-errors"]).ran, requests) == (["001", "002"], [])
    assert desk.rows("out.jsonl")[0] == row


def test_a_request_that_fails_in_the_engine_fails_only_its_step(desk, shop, monkeypatch):
    def embed(self, chunk, embed=echo_model.EchoRunner._embed):
        assert b"Is it" not in bytes(token for token in chunk.prompt.tokens.tolist() if token < 256)
        return embed(self, chunk)

    monkeypatch.setattr(echo_model.EchoRunner, "_embed", embed)
    shop(ALT, COLOUR)
    assert [(row["alt"], row["colour_error_kind"]) for row in desk.rows("out.jsonl")][1] == (
        "photo 1",
        "model",
    )


def test_a_url_is_fetched_once_for_models_that_need_other_sizes(desk, monkeypatch):
    desk.photos(1)
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    sizes = {}
    monkeypatch.setattr(
        echo_model.EchoPrompter, "min_size", lambda self, w, h: (w + sizes.setdefault(self, len(sizes)), h)
    )
    desk.write("job.toml", ALT + '[[step]]\nname = "other"\ntask = "caption"\nmodel = "scripted/other"\n')
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="photos")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        done = desk("run", "job.toml", f"http://127.0.0.1:{server.server_port}/00.jpg")
        server.shutdown()
    row = json.loads(done.out)
    assert (row["alt"], row["other"], asked, len(sizes)) == ("photo 0", "photo 0", ["/00.jpg"], 2)


def test_each_segment_of_a_video_gets_every_step(desk):
    desk.write("clip.mp4", "film")
    for steps in (ALT, ALT + COLOUR.replace("{hue}", "red")):
        desk("run", desk.write("job.toml", "segment = 2\n" + steps), "clip.mp4", "-o", "out.parquet")
    rows = [(row["start"], row["alt"], row["colour"]) for row in desk.rows("out.parquet")]
    assert rows == [(start, "film", "film Is it red?") for start in (0, 2)]


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("", "has no steps"),
        (ALT + ALT, "the step 'alt' has a column alt"),
        (ALT.replace("alt", "id"), "'id' needs another name"),
        (ALT + ALT.replace("alt", "alt_error"), "has a column alt_error"),
        (ALT.replace("caption", "paint"), "step 1 needs a name, and a task"),
        (ALT + "stile = 1", "no setting 'stile' in step alt; did you mean style?"),
        (ALT + "max-tokens = 0", "max-tokens in step alt must be a whole number"),
        (ALT.replace("caption", "classify"), "job.toml, step alt: "),
    ],
)
def test_a_wrong_job_names_the_step_and_the_cause(shop, steps, said):
    refused = shop(steps)
    assert (refused.code, refused.loads) == (2, [])
    assert said in refused.err


def test_a_manifests_column_yields_its_name_only_to_a_column_that_is_there():
    carried = [pa.field(name, pa.string()) for name in ("page", "group", "alt")]
    assert ResultSchema([], carried).schema.names[-3:] == ["page", "group", "alt"]
    assert ResultSchema(carried[::2], carried).schema.names[-3:] == ["input_page", "group", "input_alt"]


def test_keys_at_the_top_hold_for_every_step_that_has_them(desk, shop):
    shop("max-tokens = 3\n", ALT, COLOUR + "max-tokens = 5\n", KIND)
    assert [desk.rows("out.jsonl")[0][name] for name in ("alt", "colour", "kind")] == [
        "pho",
        "photo",
        "photo 0",
    ]


def test_python_continues_the_same_job(desk, shop):
    shop(ALT, KIND, flags=["--limit", 1])
    desk.log.write_text("")
    with vlmbatch.Model() as model:
        results = list(model.run("job.toml"))
        assert desk.events("row") == ["002"]
        assert [(one.steps["alt"].caption, one.steps["kind"].label) for one in results] == [
            (f"photo {number}",) * 2 for number in range(2)
        ]
        assert vlmbatch.to_arrow(results).to_pylist() == desk.rows("out.jsonl")
        (one,) = model.run(
            [{"name": "q", "task": "ask", "questions": ["A?", "B?"]}], Image.open("photos/00.jpg")
        )
    assert [answer.answer for answer in one.steps["q"].answers] == ["photo 0 A?", "photo 0 B?"]


def test_each_value_equals_that_of_its_task_run_alone(tiny_model, pictures):
    brief = {"max_tokens": 6, "logprobs": True}
    steps = {
        "caption": brief,
        "ask": {"questions": ["Is it?", "Where?"], **brief},
        "classify": {"labels": ["a", "b c"]},
        "localize": {"queries": ["cat"]},
        "embed": {},
    }
    with vlmbatch.Model(tiny_model, dtype="float32") as model:
        job = [{"name": f"my_{task}", "task": task, **options} for task, options in steps.items()]
        together = list(model.run(job, pictures[:3]))
        for task, options in steps.items():
            for joint, alone in zip(together, getattr(model, task)(pictures[:3], **options), strict=True):
                own = joint.steps[f"my_{task}"]
                assert alone.ok and (own.caption, own.answers, own.label, own.boxes) == (
                    alone.caption, alone.answers, alone.label, alone.boxes,
                )  # fmt: skip
                assert own.score == pytest.approx(alone.score, abs=1e-5)
                assert own.embedding == pytest.approx(alone.embedding, abs=1e-6)
