"""Which model a run gets when it names none."""

import pytest

import vlmbatch
from vlmbatch.models import devices
from vlmbatch.models.resolve import default_model
from vlmbatch.options import ModelOptions

GENERATIVE = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
DUAL, DETECTOR, GPU = (
    "google/siglip2-base-patch16-224",
    "google/owlvit-base-patch32",
    "Qwen/Qwen3-VL-2B-Instruct",
)
ANSWERING = "HuggingFaceTB/SmolVLM-500M-Instruct"


@pytest.mark.parametrize(
    ("command", "on_cpu", "on_gpu"),
    [
        ("caption", GENERATIVE, GPU),
        ("ask -q Why?", ANSWERING, GPU),
        ("classify --labels a,b", DUAL, DUAL),
        ("classify --labels a,b --detail low", DUAL, DUAL),
        ("classify --labels a,b --prompt What?", ANSWERING, GPU),
        ("classify --labels a,b --system x", ANSWERING, GPU),
        ("localize -q cat", DETECTOR, GPU),
        ("localize -q cat --method detector", DETECTOR, DETECTOR),
        ("localize -q cat --method relevance", GENERATIVE, GPU),
        ("localize -q cat --embeddings", DETECTOR, GPU),
        ("embed", DUAL, DUAL),
        ("embed --prompt cat", DUAL, DUAL),
        ("embed --pool mean", GENERATIVE, GPU),
        ("embed --pool last --prompt cat", GENERATIVE, GPU),
        ("caption --embeddings", GENERATIVE, GPU),
        ("classify --labels a,b --embeddings", DUAL, DUAL),
        ("classify --labels a,b --revision main", DUAL, DUAL),
        ("classify --labels a,b --adapter lora", GENERATIVE, GPU),
    ],
)
def test_each_task_takes_the_best_model_for_its_job(desk, monkeypatch, command, on_cpu, on_gpu):
    desk.photos(1)
    monkeypatch.setattr(devices, "memory_limit", lambda *_: 10**11)
    for has_gpu, expected in ((False, on_cpu), (True, on_gpu)):
        monkeypatch.setattr(devices, "has_gpu", lambda has_gpu=has_gpu: has_gpu)
        (load,) = desk(*command.split(), "photos").loads
        assert default_model(ModelOptions.pick(load)) == expected


def test_python_loads_each_model_when_it_is_first_needed(desk):
    desk.photos(1)
    desk.log.write_text("")
    with vlmbatch.Model() as model:
        assert desk.events("load") == []
        assert next(model.caption("photos")).ok and next(model.ask("photos", "Why?")).ok
        assert [load["purpose"] for load in desk.events("load")] == ["generative"]


@pytest.mark.parametrize("command", ["embed", "caption --embeddings"])
def test_an_output_goes_on_with_the_model_that_was_the_default(desk, command):
    desk.photos(2)
    task = *command.split(), "photos", "-o", "out.jsonl"
    assert desk(*task, "--limit", 1, "-m", "earlier/default").code == 0
    assert [load["model"] for load in desk(*task).loads] == ["earlier/default"]
    assert len(desk.rows("out.jsonl")) == 2
