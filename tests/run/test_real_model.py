"""SmolVLM on real photos. `benchmarks/parity.py` makes the same comparison on more."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media, Row
from vlmbatch.tasks.caption import Caption

SAMPLES = Path(__file__).resolve().parents[2] / "sample_data"
# An ordinary installation has no torch.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from vlmbatch.cli import main; main()"

pytestmark = pytest.mark.real_model


def test_a_folder_is_captioned_with_no_flags(tmp_path):
    for name in ("cat.jpg", "coffee.jpg"):
        shutil.copy(SAMPLES / name, tmp_path)
    (tmp_path / "chipped.jpg").write_bytes((SAMPLES / "rocket.jpg").read_bytes()[:5000])
    command = [sys.executable, "-c", WITHOUT_TORCH, "caption", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    cat, chipped, coffee = map(json.loads, done.stdout.splitlines())
    assert "cat" in cat["caption"].lower() and "coffee" in coffee["caption"].lower()
    assert (chipped["error_kind"], done.returncode) == ("decode", 3)
    assert done.stderr.splitlines()[-1].startswith("Done: 3 rows"), done.stderr


@pytest.mark.long
def test_captions_equal_those_of_transformers(smolvlm):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForImageTextToText, Idefics3Processor  # mlx-vlm patches AutoProcessor

    files, prompt, name = (
        [SAMPLES / "rocket.jpg", SAMPLES / "astronaut.jpg"],
        "What is this?",
        smolvlm.options.model,
    )
    processor = Idefics3Processor.from_pretrained(name, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    inputs = processor(
        text=processor.apply_chat_template([chat] * 2, add_generation_prompt=True),
        images=[[Image.open(file).convert("RGB")] for file in files],
        return_tensors="pt",
    )
    network = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    tokens = network.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    rows = [Row(file.name, media=(Media("image", str(file)),)) for file in files]
    outcomes = smolvlm.run(Caption(prompt, max_tokens=16), rows, MediaOptions())
    wanted = [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
    assert [outcome.records[0]["caption"] for outcome in outcomes] == wanted
