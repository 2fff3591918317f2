"""SmolVLM behind two real servers on loopback. Only `make test-servers` runs this file."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from vlmbatch import machine

ROOT = Path(__file__).resolve().parents[2]
TOOLS, MODEL = ROOT / ".tools" / "servers", "HuggingFaceTB/SmolVLM-500M-Instruct"
KEY = "sk-for-the-test-only"
PHOTOS = [ROOT / "sample_data" / f"{name}.jpg" for name in ("astronaut", "cat", "coffee", "horse")]


def llama_server(port):
    """conda-forge's build uses no AVX, and takes a minute for a picture in F16."""
    if not (TOOLS / "vision.gguf").exists():
        script = f"from benchmarks.peers.to_gguf import *; convert({MODEL!r}, 'Q8_0', Path({str(TOOLS)!r}))"
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    files = ["-m", TOOLS / "language.gguf", "--mmproj", TOOLS / "vision.gguf", "--alias", MODEL]
    sizes = ["-np", 2, "-c", 4096, "-t", machine.cores(), "-fa", "off"]
    return [TOOLS / "llama/bin/llama-server", *files, *sizes, "--api-key", KEY, "--port", port]


def transformers_serve(port):
    from huggingface_hub import snapshot_download

    # A copy that takes each picture as one tile. Seventeen would take minutes on a CPU.
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    (folder := TOOLS / "smolvlm").mkdir(exist_ok=True)
    for file in source.iterdir():
        (link := folder / file.name).unlink(missing_ok=True)
        if file.name == "preprocessor_config.json":
            link.write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        else:
            link.symlink_to(file)
    program = [sys.executable, "-m", "transformers.cli.transformers", "serve"]
    return [*program, folder, "--dtype", "float32", "--device", "cpu", "--port", port]


@pytest.fixture(scope="module", params=[llama_server, transformers_serve])
def server(request, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, is_llama = [*request.param(port), "--host", "127.0.0.1"], request.param is llama_server
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(TOOLS / "packages")}
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | quiet, stdout=file, stderr=file)
    with process:
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break  # the run itself must wait for the model
                time.sleep(0.2)
            name = MODEL if is_llama else str(TOOLS / "smolvlm")
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}/v1", name=name, is_llama=is_llama)
        finally:
            with suppress(psutil.NoSuchProcess):
                for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                    one.kill()


@pytest.fixture
def rows(server, command, monkeypatch):
    def run(*arguments):
        monkeypatch.setenv("VLMBATCH_API_KEY", KEY)
        code, out, err = command(*arguments, *PHOTOS, "--server", server.url, "-m", server.name)
        print(out, err)
        assert code == 0 and f"The pictures go to {server.url}." in err and "prompt tokens" in err
        return [json.loads(line) for line in out.splitlines()]

    return run


def test_captions(rows):
    things = ["astronaut|space|woman", "cat", "coffee|espresso", "horse"]
    for row, thing in zip(rows("caption"), things, strict=True):
        assert any(word in row["caption"].lower() for word in thing.split("|")) and row["prompt_tokens"] > 64


def test_labels(rows, server):
    found = rows("classify", "--labels", "cat,coffee,horse,astronaut,bicycle")
    assert [row["label"] for row in found] == [photo.stem for photo in PHOTOS]
    assert all(row["score"] > 0.5 if server.is_llama else row["score"] is None for row in found)


def test_answers(rows, server):
    answers = [row["answers"][0] for row in rows("ask", "-q", "Is there an animal?")]
    assert [one["answer"].split(",")[0] for one in answers] == ["No", "Yes", "No", "Yes"]
    assert all(one["confidence"] > 0.3 if server.is_llama else one["confidence"] is None for one in answers)


def test_typed_answers(rows, server, tmp_path):
    """Where nothing enforces it, this small model keeps only to a simple schema."""
    subjects = ["astronaut", "cat", "coffee", "horse"]
    fields = {"subject": {"type": "string"}, "main_colour": {"type": "string"}}
    if server.is_llama:
        fields = {"subject": {"enum": subjects}, "is_photo": {"type": "boolean"}}
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "object", "properties": fields, "required": list(fields)}))
    found = rows("ask", "-q", "What is in the picture?", "--schema", schema)
    right = [thing in row["data"]["subject"].lower() for row, thing in zip(found, subjects, strict=True)]
    assert all(right)
    if not server.is_llama:
        colours = ["orange", "brown|beige|tan", "brown", "black"]
        for row, colour in zip(found, colours, strict=True):
            assert any(word in row["data"]["main_colour"].lower() for word in colour.split("|"))
    assert all((row["confidence"]["subject"] is not None) == server.is_llama for row in found)


def test_doctor(server, command, monkeypatch):
    monkeypatch.setenv("VLMBATCH_API_KEY", KEY)
    code, out, _ = command("doctor", "--server", server.url, "-m", server.name, "--json")
    has, found = "yes" if server.is_llama else "no", json.loads(out)
    assert (code, found["pictures"], found["schemas"], found["log_probabilities"]) == (0, "yes", has, has)
    if server.is_llama:
        monkeypatch.setenv("VLMBATCH_API_KEY", "wrong")
        code, _, err = command("caption", PHOTOS[0], "--server", server.url, "-m", server.name)
        assert code == 1 and "check VLMBATCH_API_KEY" in err
