"""`output=`: the command line's resume, from Python."""

import asyncio
import datetime
import os
import signal
import subprocess
import sys
from pathlib import Path

import echo_model
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vlmbatch

IN_A_PROCESS = """
import sys, echo_model, vlmbatch
echo_model.install()
list(vlmbatch.Model(batch_size=1, workers=0).caption("photos", output=sys.argv[1]))
"""


@pytest.fixture
def echo(desk):
    with vlmbatch.Model() as model:
        yield model


def ran(desk, results):
    """The results, and the ids of the rows that the model saw for them."""
    desk.log.write_text("")
    return list(results), desk.events("row")


def picture(text):
    return np.array([list(text.encode()), [0] * len(text)], np.uint8)


def test_the_command_line_finishes_a_python_run_that_was_killed(desk, out):
    ids = desk.photos(10)
    env = os.environ | {"ECHO_DIE_AT": "photo 5"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(echo_model.__file__).parent), *sys.path])
    assert subprocess.run([sys.executable, "-c", IN_A_PROCESS, out], env=env).returncode == -signal.SIGKILL
    assert desk("caption", "photos", "-o", out).ran == ids[5:]
    assert desk.column(out, "caption") == [f"photo {number}" for number in range(10)]


@pytest.mark.parametrize(
    ("task", "arguments", "flags"),
    [
        ("caption", {"embeddings": True}, "--embeddings"),
        ("classify", {"labels": ["a", "b"], "system": "x"}, "--labels b,a --system x"),
        ("ask", {"questions": "Why?", "logprobs": True}, "-q Why? --logprobs"),
        ("localize", {"queries": "cat", "method": "relevance"}, "-q cat --method relevance"),
        ("embed", {}, ""),
    ],
)
def test_either_front_continues_the_others_file(desk, echo, out, task, arguments, flags):
    desk.photos(4)
    desk.write("m.csv", "image,sku\n" + "".join(f"photos/0{number}.jpg,00{number}\n" for number in range(4)))
    call = lambda **more: getattr(echo, task)("m.csv", **arguments, **more)  # noqa: E731
    desk(task, "m.csv", *flags.split(), "-o", out, "--limit", 2)
    results, new = ran(desk, call(output=out))
    assert new == ["photos/02.jpg", "photos/03.jpg"]
    assert [(one.index, one.ok, one.columns["sku"]) for one in results] == [
        (n, True, f"00{n}") for n in range(4)
    ]
    assert vlmbatch.to_arrow(results) == call().to_arrow() == call(output=out).to_arrow()
    assert desk(task, "m.csv", *flags.split(), "-o", out).err.startswith("Nothing to do: 4 already finished")
    desk(task, "m.csv", *flags.split(), "-o", f"alone-{out}")
    assert desk.rows(out) == desk.rows(f"alone-{out}")


def test_images_in_memory_are_known_by_their_content(desk, echo, out):
    list(echo.caption([picture("cat"), Image.fromarray(picture("dog")), echo_model.photo("owl")], output=out))
    again = [picture("cat"), Image.fromarray(picture("fox")), echo_model.photo("owl"), picture("bee")]
    results, new = ran(desk, echo.caption(again, output=out))
    assert new == ["2", "4"]
    assert [one.caption for one in results] == desk.column(out, "caption") == ["cat", "fox", "owl", "bee"]


def test_a_rows_own_prompt_and_columns_are_kept(desk, echo):
    day = datetime.date(2024, 5, 1)
    rows = [{"image": picture("cat"), "n": 1, "day": day}, {"image": picture("dog"), "n": 0.5, "odd": {1, 2}}]
    list(echo.caption(rows, ["A?", "B?"], output="out.parquet"))
    assert ran(desk, echo.caption(rows, ["A?", "C?"], output="out.parquet"))[1] == ["2"]
    table = pq.read_table("out.parquet").select(["caption", "n", "day", "prompt"])
    assert [tuple(row.values()) for row in table.to_pylist()] == [
        ("cat A?", 1, day, "A?"),
        ("dog C?", 0.5, None, "C?"),
    ]


def test_results_are_lazy_and_leaving_them_publishes_what_is_done(desk, echo, out):
    ids = desk.photos(200)
    with echo.caption("photos", output=out) as results:
        assert not list(Path().glob("out*"))
        assert [next(results).id for _ in range(3)] == ids[:3]
    assert desk.column(out)[:3] == ids[:3]
    assert len(desk.events("row")) < 100
    assert "state: interrupted" in desk("status", out).out


def test_closing_the_model_publishes_an_unfinished_call(desk, out):
    desk.photos(100)
    with vlmbatch.Model() as model:
        next(results := model.caption("photos", output=out))
    assert desk.column(out)[0] == "00.jpg"
    with pytest.raises(vlmbatch.VlmbatchError, match="model is closed"):
        next(results)


def test_other_settings_are_refused_in_pythons_words(desk, echo, out):
    ids = desk.photos(2)
    list(echo.caption("photos", output=out))
    with pytest.raises(vlmbatch.VlmbatchError, match=r"max_tokens was 64 and is now 9\. .* with overwrite"):
        list(echo.caption("photos", output=out, max_tokens=9))
    assert ran(desk, echo.caption("photos", output=out, max_tokens=9, overwrite=True))[1] == ids


def test_prune_and_retry_errors(desk, echo, out):
    desk.photos(2)
    desk.write("photos/bad.jpg", "decode")
    list(echo.caption("photos", output=out))
    os.remove("photos/00.jpg")
    assert ran(desk, echo.caption("photos", output=out, prune=True, retry_errors=True))[1] == ["bad.jpg"]
    assert desk.column(out) == ["01.jpg", "bad.jpg"]


def test_an_output_goes_on_with_the_model_that_it_recorded(desk, out, monkeypatch):
    desk.photos(2)
    desk("caption", "photos", "-o", out, "--limit", 1)
    monkeypatch.setenv("ECHO_RELEASE", "2")
    with vlmbatch.Model() as model:
        list(model.caption("photos", output=out))
    assert desk.events("load")[-1].items() >= {"model": "scripted/v1", "dtype": "float32"}.items()


def test_async_and_deltas_include_finished_rows(desk, echo, out):
    desk.photos(4)
    desk("caption", "photos", "-o", out, "--limit", 2)

    async def read():
        return [delta async for delta in echo.caption("photos", output=out).deltas()]

    deltas = asyncio.run(read())
    texts = ["".join(delta.text for delta in deltas if delta.index == index) for index in range(4)]
    assert texts == desk.column(out, "caption") == [f"photo {number}" for number in range(4)]


def test_results_that_are_never_read_say_so(desk, echo):
    desk.photos(1)
    with pytest.warns(UserWarning, match="never read"):
        echo.caption("photos", output="out.jsonl")
