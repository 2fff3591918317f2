"""A start from the cache folder gives what a start from the checkpoint gives."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
from models.families.driving import driving, picture

from vlmbatch.errors import VlmbatchError
from vlmbatch.models.checkpoint import Checkpoint

pytest.importorskip("llvmlite")


@pytest.fixture
def loads(monkeypatch, tmp_path, cache_home):
    """Lists the loads that went through mlx-vlm, with a cache folder that has no weights yet."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "kernels").symlink_to(cache_home / "kernels")
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(tmp_path / "home"))
    made, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda options: made.append(options) or load(options))
    return made


def outputs(folder, **options):
    """Gives a prompt's tokens and its logits."""
    with driving(folder, **options) as driver:
        seen = driver.record()
        driver.write([picture(0, 90, 50), "What is <image> 42?"])
        ((prompt, logits),) = seen.items()
        return np.concatenate([prompt.tokens, np.ravel(logits)])


@pytest.mark.parametrize(("name", "dtype"), [("smolvlm", "int8"), ("idefics3", "float32")])
def test_a_warm_start_and_a_damaged_cache_change_no_bit(loads, tmp_path, name, dtype):
    folder = tiny.build(name, tmp_path / "model")
    cold = outputs(folder, dtype=dtype)
    assert np.array_equal(outputs(folder, dtype=dtype), cold) and len(loads) == 1
    matrix = next(
        file for file in (tmp_path / "home" / "weights").iterdir() if b'"words"' in file.read_bytes()
    )
    matrix.write_bytes(matrix.read_bytes()[:-8] + b"damaged!")
    for _ in range(2):
        assert np.array_equal(outputs(folder, dtype=dtype), cold) and len(loads) == 2


def test_weights_that_are_trained_into_the_same_path_are_read_again(loads, tmp_path):
    folder, other = (tiny.build("smolvlm", tmp_path / str(seed), seed=seed) for seed in range(2))
    before, weights = outputs(folder), folder / "model.safetensors"
    times = weights.stat()
    weights.write_bytes((other / "model.safetensors").read_bytes())
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = outputs(folder)
    assert np.array_equal(after, outputs(other)) and not np.array_equal(after, before)


def test_a_template_that_needs_transformers_is_left_to_it(loads, tmp_path):
    folder = tiny.build("smolvlm", tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{{ strftime_now('%%') }}" + template.read_text())
    assert np.array_equal(outputs(folder), outputs(folder)) and len(loads) == 2


def test_a_warm_start_imports_neither_transformers_nor_mlx_vlm(loads, tmp_path):
    folder = tiny.build("smolvlm", tmp_path / "model")
    outputs(folder)
    code = (
        "import sys, vlmbatch; from PIL import Image\n"
        "with vlmbatch.Model(sys.argv[1], dtype='float32', device='cpu') as model:\n"
        "    print(next(iter(model.caption([Image.new('RGB', (9, 9))], max_tokens=2))).error)\n"
        "print({'transformers', 'mlx_vlm', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).split() == [
        "None",
        "set()",
    ]


def test_a_checkpoint_in_awq_is_refused_by_that_name(tmp_path):
    def quantise(files):
        weights = files["model.safetensors"]
        name = next(name for name in weights if name.endswith("up_proj.weight"))
        weights[name.replace(".weight", ".qweight")] = weights.pop(name)

    folder = tiny.build("smolvlm", tmp_path, edit=quantise)
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "awq"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(VlmbatchError, match="quantised with AWQ, which MLX cannot read"):
        outputs(folder)
