import subprocess
import sys

import mlx_vlm
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from models.general import unbatched
from models.general.driving import assert_greedy, noise, open_session, show, stock, write

from vlmbatch.errors import VlmbatchError


def facts(model, processor):
    modules = [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]
    arrays = [(name, id(array), array.dtype) for name, array in tree_flatten(model.parameters())]
    return (
        modules,
        arrays,
        repr(model.config),
        repr(vars(processor.image_processor)),
        processor.tokenizer.pad_token,
    )


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"batched": True}),
        ("smolvlm", {"batched": True, "kernels": "mlx", "dtype": "bfloat16"}),
        ("qwen3_vl_moe", {}),
        ("mllama", {"kernels": "mlx", "dtype": "float16"}),
    ],
)
def test_a_borrowed_model_is_left_as_it_was(checkpoint, name, options):
    loaded, image = mlx_vlm.load(str(checkpoint(name)), lazy=True), noise(0)
    before, wanted = facts(*loaded), stock(mlx_vlm.load(str(checkpoint(name))), "Say it.")
    with open_session(None, loaded=loaded, detail="low", **options) as session:
        assert write(session, [show(session, image), "What?"])[0]
        if "dtype" not in options:
            assert_greedy(write(session, ["Say it."]), wanted)
        assert facts(*loaded) == before
        np.testing.assert_array_equal(stock(loaded, "Say it."), wanted)
    np.testing.assert_array_equal(stock(loaded, "Say it."), wanted)


def with_code(place, mark):
    """Makes a checkpoint name code of its own, which leaves a mark if it runs."""

    def edit(files):
        files["own.py"] = f"open({str(mark)!r}, 'w').close()\nraise RuntimeError('it ran')\n"
        if place == "model":
            files["config.json"]["model_file"] = "own.py"
        else:
            files["tokenizer_config.json"] |= {
                "tokenizer_class": "Own",
                "auto_map": {"AutoTokenizer": ["own.Own"] * 2},
            }

    return edit


@pytest.mark.parametrize("place", ["model", "tokenizer", "a processor that trusts it"])
def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch, place):
    from mlx_vlm.models.smolvlm.processing_smolvlm import SmolVLMProcessor
    from transformers import AutoTokenizer, dynamic_module_utils

    mark = tmp_path / "ran"
    folder = tiny.build("smolvlm", tmp_path / "model", edit=with_code(place, mark))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    if place == "a processor that trusts it":  # as mlx-vlm's for Inkling and Moondream 2 do
        monkeypatch.setattr(
            SmolVLMProcessor,
            "from_pretrained",
            lambda path, **_: AutoTokenizer.from_pretrained(path, trust_remote_code=True),
        )
    if place == "tokenizer":  # transformers has one of its own for this type of model
        open_session(folder).close()
    else:
        with pytest.raises(VlmbatchError, match="runs only with --trust-remote-code"):
            open_session(folder)
    assert not mark.exists()
    with pytest.raises(VlmbatchError, match="it ran"):
        open_session(folder, trust_remote_code=True)
    assert mark.exists()


SCRIPT = """
import sys
sys.modules.update(torch=None, torchvision=None)
from PIL import Image
from vlmbatch.media.decoded import Picture
from vlmbatch.models import loading
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
loading.family_of = lambda _: None
for folder in sys.argv[1:]:
    with Session(ModelOptions(folder, dtype="float32")) as session:
        shown = session.prompter.preprocess(Picture.of(Image.new("RGB", (64, 64)), (64, 64)))
        session.prompter.prompt([shown, "What?"])
        assert "not batched" in session.notes[0], folder
"""


def test_loading_needs_no_torch_and_prints_nothing(checkpoint):
    folders = [str(checkpoint(name)) for name in unbatched.NAMES]
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, *folders], capture_output=True, text=True, timeout=180
    )
    assert (run.stdout, run.stderr, run.returncode) == ("", "", 0)
