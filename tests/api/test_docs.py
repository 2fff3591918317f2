import re
import shutil
from pathlib import Path

import tiny

import vlmbatch

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "python.md"


def test_the_examples_run(clip, tmp_path, monkeypatch):
    """As written, in order. A tiny checkpoint lies where the model's id points."""
    tiny.build("smolvlm", tmp_path / "HuggingFaceTB" / "SmolVLM-256M-Instruct")
    (tmp_path / "sample_data").mkdir()
    for name in ("cat.jpg", "coffee.jpg", "horse.jpg", "rocket.jpg"):
        shutil.copy(ROOT / "sample_data" / name, tmp_path / "sample_data")
    shutil.copy(clip, tmp_path)
    monkeypatch.chdir(tmp_path)
    errors, make = [], vlmbatch.Result.__init__

    def noting(result, **fields):
        make(result, **fields)
        errors.append(result.error)

    monkeypatch.setattr(vlmbatch.Result, "__init__", noting)
    text, names = PAGE.read_text(), {}
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    for example in examples:
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], PAGE, "exec"), names)
    assert len(examples) >= 8 and len(errors) > 20
    assert ["missing.jpg" in error for error in errors if error] == [True]


def test_every_public_name_and_keyword_is_documented():
    words = set(re.findall(r"\w+", PAGE.read_text()))
    pinned = Path(__file__).with_name("surface.txt").read_text()
    wanted = re.findall(r"\.([a-z]\w*)[:(\n]|\(\S+, (\w+)", pinned)
    names = {name for pair in wanted for name in pair} - {"", "float32"}
    assert {*names, *vlmbatch.__all__} - words == set()
