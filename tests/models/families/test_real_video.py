"""SmolVLM2 with its real weights, beside transformers on the same frames."""

import numpy as np
import pytest
from models.families.driving import driving

from vlmbatch.engine.requests import Branch, Generate
from vlmbatch.media.loader import MediaLoader
from vlmbatch.models.hub import folder_of
from vlmbatch.models.resolve import resolve
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Media

pytest.importorskip("torch")
from models.families.reference import Reference


@pytest.mark.long
@pytest.mark.real_model
def test_smolvlm2_describes_a_clip_as_transformers_does(shared_data):
    folder = folder_of(resolve(ModelOptions("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")))
    file = shared_data / "video" / "flower.webm"
    message = [MediaLoader(MediaOptions(frames=2)).load(Media("video", str(file))), "What is in this video?"]
    with driving(folder) as driver:
        seen, prompt = driver.record(), driver.prompt(message)
        future = driver.add(Branch(prompt, Generate(16)))
        driver.finish()
    (text,) = future.result(0).results
    reference = Reference(folder)
    inputs = reference.inputs(message)
    assert prompt.tokens.tolist() == inputs["input_ids"][0].tolist()
    wanted = reference.logits(inputs, text.tokens[:-1])
    np.testing.assert_allclose(seen[prompt][: len(wanted)], wanted, atol=5e-3)
    assert text.tokens == wanted.argmax(axis=1).tolist() and "flower" in text.text
