"""The list of families: ours, those of other packages, and what the command and the manual say of them."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from models.families.driving import clip, driving, picture

from vlmbatch.cli.system import models
from vlmbatch.models.families import families, family_of

MANUAL = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
OVERRIDES = """
from dataclasses import replace
import numpy as np
from vlmbatch.models.prompter import PreparedMedia

class Overriding(Stretched):
    has_template, calls = False, set()

    @classmethod
    def can_batch(cls, checkpoint):
        cls.calls.add("can_batch")
        return super().can_batch(checkpoint)

    def min_size(self, width, height, detail=None):
        return 7, 7

    def preprocess_picture(self, picture, detail):
        self.calls.add("preprocess_picture")
        tile = self.tile(picture, picture.image.resize((self.edge, self.edge)))
        return PreparedMedia("image", (tile,), self.markup(), (self.edge, self.edge))

    def preprocess_clip(self, clip):
        self.calls.add("preprocess_clip")
        first = self.preprocess_picture(clip.frames[0], "low")
        return PreparedMedia("video", first.visuals, first.markup)

    def tokenize(self, parts, system, answer):
        self.calls.add("tokenize")
        return self.vocabulary.encode("".join(text for _, text in parts) + answer)

    def arrange(self, prompt, answer_tokens):
        self.calls.add("arrange")
        length = len(prompt.tokens)
        return replace(prompt, positions=np.arange(length)[None] + 3, sees=np.full(length, length))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with these entry points, and the manual's example as its module, on the path."""

    def put(entries, source=EXAMPLE):
        (tmp_path / "my_package.py").write_text(source)
        (about := tmp_path / "my_package-1.dist-info").mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1\n")
        (about / "entry_points.txt").write_text(f"[vlmbatch.families]\n{entries}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield put
    sys.modules.pop("my_package", None)


def listed(capsys):
    models(as_json=True)
    return {name: one for one in json.loads(capsys.readouterr().out) for name in one["model_types"]}


def test_a_package_registers_the_manuals_family(install, checkpoint, capsys):
    message = [picture(1, 40, 30), "What?"]
    with driving(checkpoint("llava_siglip")) as driver:
        ours = driver.prompt(message)
    install("mine = my_package:Stretched", EXAMPLE)
    with driving(checkpoint("llava_siglip")) as driver:
        assert type(driver.model).__name__ == "Stretched" and not driver.notes
        assert driver.prompt(message).tokens.tolist() == ours.tokens.tolist()
        driver.write_plainly()
        assert len(driver.write(message).tokens) == 4
    assert listed(capsys)["llava"]["family"] == "My LLaVA"


def test_the_overrides_of_the_manual_are_called(install, checkpoint):
    install("mine = my_package:Overriding", EXAMPLE + OVERRIDES)
    with driving(checkpoint("llava_siglip")) as driver:
        driver.write_plainly()
        assert len(driver.write([picture(1, 40, 30), clip([0.0, 1.0], 0.0, 2.0), "What?"]).tokens) == 4
        assert driver.model.min_size(640, 480) == (7, 7)
    assert driver.model.calls == {"can_batch", "preprocess_picture", "preprocess_clip", "tokenize", "arrange"}


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent:Family", "absent"),
        ("json:dumps", "not a subclass"),
        ("my_package:SquareFamily", "lacks title"),
        ("my_package:Outdated", "nothing calls its show_clip"),
    ],
)
def test_a_broken_registration_is_named_and_spoils_nothing(install, monkeypatch, caplog, target, cause):
    install(f"broken = {target}", f"{EXAMPLE}\nclass Outdated(Stretched):\n    show_clip = None\n")
    monkeypatch.setattr(logging.getLogger("vlmbatch"), "propagate", True)
    assert family_of("qwen3_vl").title == "Qwen3-VL"
    assert "The family broken cannot be loaded" in caplog.text and cause in caplog.text


def test_every_family_has_a_tiny_checkpoint(checkpoint):
    built = {json.loads((checkpoint(name) / "config.json").read_text())["model_type"] for name in tiny.NAMES}
    assert built == {name for family in families() for name in family.model_types}


def test_the_manual_has_the_commands_table(capsys):
    models()
    table = [re.split(r" {2,}", line) for line in capsys.readouterr().out.split("\n\n")[0].splitlines()]
    written = [line.replace("`", "").strip("| ").split(" | ") for line in MANUAL.splitlines()]
    start = written.index(table[0])
    assert written[start + 2 : start + 1 + len(table)] == table[1:]
    assert ["Qwen3-VL", "qwen3_vl", "timed", "native", "no"] in table


def test_listing_the_families_loads_no_model_library():
    code = "import sys; from vlmbatch.cli.app import run; run(['models']); print(sorted(sys.modules))"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Qwen3-VL" in out and "'mlx_vlm'" not in out and "'transformers'" not in out


def test_settings_that_a_family_does_not_know_take_the_general_path(tmp_path):
    def edit(files):
        files["config.json"]["text_config"]["rope_scaling"] = {"rope_type": "yarn", "factor": 2.0}

    with driving(tiny.build("smolvlm", tmp_path, edit=edit)) as driver:
        assert "not batched" in driver.notes[0]
