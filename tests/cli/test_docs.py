"""Runs each page's examples in order, on files of the names that the pages use."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import av
import openpyxl
import pytest
import tiny
from cli import toys
from cli.doc_checks import SHOWS, Example, check
from PIL import Image

import vlmbatch
from vlmbatch.cli.app import root

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PHOTOS = ["cat.jpg", "coffee.jpg", "dog.jpg", "horse.jpg"]
FILES = {
    "labels.txt": "cat\ncup: a cup of coffee\nhorse\ndog\n",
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
    blocks = (one for one in fenced(page, "sh") if "screenshots/" not in one)  # tests/search has real ones
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    found = (re.fullmatch(r"(?:(.*)\| )?vlmbatch (.*)", line) for line in lines)
    return [(match[1], shlex.split(match[2], comments=True)) for match in found if match]


def jobs(page):
    """The job files that are whole."""
    return [text for text in fenced(page, "toml") if {"inputs", "step"} <= tomllib.loads(text).keys()]


def scripts(page):
    return [text for text in fenced(page, "python") if "vlmbatch.Model(" in text]


def each_page_with(examples, but):
    pages = [page for page in PAGES if examples(page) and page.stem != but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def lay_out(write_photo):
    for name in PHOTOS:
        for folder in ("photos", "backup", "sample_data", f"sorted/{Path(name).stem}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            write_photo(Path(folder, name))
    shutil.copytree(ROOT / "configs", "configs")
    for name, text in FILES.items():
        Path(name).write_text(text)
    book = openpyxl.Workbook()
    for row in [["image"], *([f"photos/{name}"] for name in PHOTOS)]:
        book.active.append(row)
    book.save("products.xlsx")


def follow(page, monkeypatch):
    """Gives each command that can run here, with its stdin in place."""
    for feeder, (name, *rest) in commands(page):
        # Ray has tests of its own, and a named model or adapter may not be at hand: these are only parsed.
        # So is `review`, which serves until it is stopped.
        if name == "review" or {"--ray", "-m", "--model", "--adapter"} & set(rest):
            root().commands[name].make_context(name, rest)
            continue
        Path("stdin").write_bytes(subprocess.check_output(feeder, shell=True) if feeder else b"")
        with open("stdin" if feeder else os.devnull) as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            yield [name, *rest]


@pytest.fixture
def toy_desk(desk, monkeypatch):
    toys.install(monkeypatch)
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(desk.folder / ".cache"))
    lay_out(lambda path: desk.write(path, SHOWS[path.name]))
    desk.write("clip.mp4", SHOWS["clip.mp4"])
    return desk


# The recipes and the Python page have tests of their own.
@each_page_with(commands, but="recipes")
def test_the_commands_give_what_the_page_says(page, toy_desk, monkeypatch):
    for arguments in follow(page, monkeypatch):
        if "folders" in arguments:  # another page's examples are there
            shutil.rmtree("sorted")
        if "--schema" in arguments:  # the toy model answers with what the photo spells
            for name in PHOTOS:
                data = {"subject": SHOWS[name], "setting": "indoors", "has_people": False}
                toy_desk.write(f"photos/{name}", json.dumps(data))
        check(Example.run(toy_desk, arguments))


@each_page_with(jobs, but=None)
def test_the_jobs_give_a_column_for_each_step(page, toy_desk):
    for number, text in enumerate(jobs(page)):
        Path(f"job-{number}.toml").write_text(text)
        check(Example.run(toy_desk, ["run", f"job-{number}.toml", "--overwrite"]))


PRINTED = {
    "README.md": [(name, SHOWS[name]) for name in PHOTOS],
    "duplicates.md": [(1, "keep", "horse.jpg"), (1, "copy", "same horse.jpg")],
    "jobs.md": [("A cat.", "cat"), ("A dog on a beach.", "dog")],
    "search.md": [("dog.jpg", pytest.approx(1))],
}


@each_page_with(scripts, but="python")
def test_the_scripts_print_what_the_photos_show(page, toy_desk):
    shutil.copy("photos/horse.jpg", "photos/same horse.jpg")
    printed = []
    for script in scripts(page):
        exec(script, {"vlmbatch": vlmbatch, "print": lambda *values: printed.append(values)})
        for output in re.findall(r'output="(.*?)"', script):
            assert toy_desk.column(output) == [*PHOTOS, "same horse.jpg"]
    assert [line for line in printed if line in PRINTED[page.name]] == PRINTED[page.name], printed


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not on the PATH")
def test_jq_lists_the_copies_that_can_go(toy_desk, monkeypatch):
    page = ROOT / "docs" / "duplicates.md"
    assert {toy_desk(*arguments).code for arguments in follow(page, monkeypatch)} == {0}
    (line,) = re.findall(r"^jq .*", "".join(fenced(page, "sh")), re.MULTILINE)
    listed = subprocess.check_output(line, shell=True, text=True).splitlines()
    assert sorted(Path(path).name for path in listed) == PHOTOS


@pytest.fixture(scope="module")
def dual_encoder(tmp_path_factory):
    return str(tiny.build("siglip", tmp_path_factory.mktemp("siglip")))


@pytest.mark.long
@each_page_with(commands, but="recipes")
def test_the_commands_run_on_a_checkpoint(page, tmp_path, command, monkeypatch, tiny_model, dual_encoder):
    """Its weights are random, so its answers say nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLMBATCH_MAX_TOKENS", "4")
    lay_out(lambda path: shutil.copy(ROOT / "sample_data" / path.name.replace("dog", "rocket"), path))
    with av.open("clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=1, width=64, height=48)
        for frame in [
            *(av.VideoFrame.from_image(Image.new("RGB", (64, 48), one)) for one in ("red", "blue")),
            None,
        ]:
            clip.mux(stream.encode(frame))
    for arguments in follow(page, monkeypatch):
        name = arguments[0]
        monkeypatch.setenv("VLMBATCH_MODEL", dual_encoder if "search" in (name, page.stem) else tiny_model)
        if name == "export" and {"sidecar", "xmp", "srt"} & set(arguments):  # four tokens end no caption
            arguments.append("--include-unfinished")
        code, _, err = command(*arguments)
        # Four tokens cannot fill a schema.
        assert code == (3 if "--schema" in arguments else 0), f"{arguments}: {err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!\w+:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
