"""Runs each page's commands in order, on a tiny model and files of the names that the pages use."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import av
import pytest
import tiny
from PIL import Image

from vlmbatch.cli.app import root

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PHOTOS = ["cat.jpg", "coffee.jpg", "horse.jpg"]
FILES = {
    "labels.txt": "cat\ncup: a cup of coffee\nhorse\n",
    "questions.txt": "Is it indoors?\nWhat is it?\n",
    "shop.toml": 'inputs = ["products.csv"]\n[[step]]\nname = "alt"\ntask = "caption"\n',
    "products.csv": "image,category\nphotos/coffee.jpg,cup\n",
    "posts.csv": "image,title\nphotos/cat.jpg,My cat\n",
    "test.csv": "image,label\nphotos/cat.jpg,cat\n",
    "questions.jsonl": json.dumps({"image": "photos/cat.jpg", "question": "What is it?"}),
    "manifest.jsonl": json.dumps({"image": "photos/cat.jpg", "query": ["cat", "cup"]}),
}


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """Each with the shell command that feeds it, if any."""
    lines = "".join(fenced(page, "sh")).replace("\\\n", " ").splitlines()
    found = (re.fullmatch(r"(?:(.*)\| )?vlmbatch (.*)", line) for line in lines)
    return [(match[1], shlex.split(match[2], comments=True)) for match in found if match]


@pytest.fixture
def desk(tmp_path, monkeypatch, tiny_model):
    for folder in ("photos", "backup", "sample_data"):
        (tmp_path / folder).mkdir()
        for name in PHOTOS:
            shutil.copy(ROOT / "sample_data" / name, tmp_path / folder)
    for name in PHOTOS:
        (tmp_path / "sorted" / Path(name).stem).mkdir(parents=True)
        shutil.copy(ROOT / "sample_data" / name, tmp_path / "sorted" / Path(name).stem)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    with av.open(tmp_path / "clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=1, width=64, height=48)
        for frame in [
            *(av.VideoFrame.from_image(Image.new("RGB", (64, 48), one)) for one in ("red", "blue")),
            None,
        ]:
            clip.mux(stream.encode(frame))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLMBATCH_MODEL", tiny_model)
    monkeypatch.setenv("VLMBATCH_MAX_TOKENS", "4")
    return tmp_path


@pytest.fixture(scope="module")
def dual_encoder(tmp_path_factory):
    return str(tiny.build("siglip", tmp_path_factory.mktemp("siglip")))


# The recipes have tests of their own, which check their results too.
@pytest.mark.parametrize(
    "page", [one for one in PAGES if commands(one) and one.stem != "recipes"], ids=lambda page: page.name
)
def test_the_commands_run(page, desk, command, monkeypatch, tiny_model, dual_encoder):
    for feeder, arguments in commands(page):
        name, *rest = arguments
        monkeypatch.setenv("VLMBATCH_MODEL", dual_encoder if "search" in (name, page.stem) else tiny_model)
        # Ray has tests of its own, and a named model or adapter may not be at hand: these are only parsed.
        if {"--ray", "-m", "--model", "--adapter"} & set(rest):
            root().commands[name].make_context(name, rest)
            continue
        if name == "export" and {"sidecar", "xmp", "srt"} & set(rest):  # four tokens end no caption
            arguments.append("--include-unfinished")
        (desk / "stdin").write_bytes(subprocess.check_output(feeder, shell=True) if feeder else b"")
        with open(desk / "stdin" if feeder else os.devnull) as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            code, _, err = command(*arguments)
        # Four tokens cannot fill a schema.
        assert code == (3 if "--schema" in rest else 0), f"{arguments}: {err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!\w+:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
