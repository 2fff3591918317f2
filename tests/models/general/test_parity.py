"""The general path against mlx-vlm's own `generate_step`."""

import functools
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.utils import VideoMetadata
from models.general import unbatched
from models.general.driving import assert_greedy, complete, noise, open_session, show, stock, write

from vlmbatch.engine.requests import Branch, Generate, Score
from vlmbatch.media.decoded import Clip, Picture, Sound

pytestmark = pytest.mark.usefixtures("uncompiled")
WIDE, TALL = noise(1, (160, 64)), noise(2, (64, 96))
ANSWERS = ((70, 71, 72), (70, 80), (90,))


@pytest.fixture(scope="module")
def reference(checkpoint):
    return functools.cache(lambda name: mlx_vlm.load(str(checkpoint(name))))


@pytest.fixture(scope="module")
def expected(reference):
    @functools.cache
    def compute(name):
        loaded = reference(name)
        start = [loaded[1].tokenizer.bos_token_id] if name == "florence2" else []
        runs = [("Wide?", [WIDE], []), ("And this tall one?", [TALL], []), ("Wide?", [WIDE], ANSWERS[0])]
        return [
            stock(loaded, text, images, forced=[*start, *fed])[len(start) :] for text, images, fed in runs
        ]

    return compute


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, "tuned") for name in unbatched.NAMES), ("florence2", "mlx"), ("qwen3_vl_moe", "mlx")],
)
def test_sequences_that_take_turns_match_mlx_vlm_on_each_alone(general, expected, name, kernels):
    session, (wide, tall, scored) = general(name, kernels), expected(name)
    first = session.prompter.prompt([show(session, WIDE), "Wide?"])
    second = session.prompter.prompt([show(session, TALL), "And this tall one?"])
    *texts, scores = complete(
        session,
        Branch(first, Generate(4, logprobs=True)),
        Branch(second, Generate(4, logprobs=True)),
        Branch(first, Score(ANSWERS)),
    )
    assert np.abs(wide - tall).max() > 0.01
    for text, logprobs in zip(texts, (wide, tall), strict=True):
        assert_greedy((text.tokens, text.logprobs), logprobs)
    for answer, found in zip(ANSWERS, scores, strict=True):  # each but for its end begins like the first
        np.testing.assert_allclose(found, scored[np.arange(len(answer)), answer], atol=2e-4)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "mllama", "florence2"])
def test_a_text_row_after_an_image_row_is_as_if_alone(general, checkpoint, name):
    session, fresh = general(name), mlx_vlm.load(str(checkpoint(name)))
    write(session, [show(session, WIDE), "Wide?"])
    start = [fresh[1].tokenizer.bos_token_id] if name == "florence2" else []
    assert_greedy(
        write(session, ["Name one thing."]), stock(fresh, "Name one thing.", forced=start)[len(start) :]
    )


@pytest.mark.parametrize("name", ["florence2", "mllama"])
def test_a_begun_answer_is_as_if_the_model_had_written_it(general, reference, name):
    session, tokenizer = general(name), reference(name)[1].tokenizer
    prompt = session.prompter.prompt([show(session, WIDE), "Wide?"], answer="It is")
    (text,) = complete(session, Branch(prompt, Generate(4, logprobs=True)))
    begun = tokenizer.encode("<s>It is" if name == "florence2" else " It is", add_special_tokens=False)
    assert_greedy((text.tokens, text.logprobs), stock(reference(name), "Wide?", [WIDE], forced=begun)[-4:])


def test_two_images_keep_their_order(general, reference):
    session = general("qwen3_vl_moe")
    written = write(session, [show(session, TALL), show(session, WIDE), "Which?"])
    assert_greedy(written, stock(reference("qwen3_vl_moe"), "Which?", [TALL, WIDE]))


def test_sound_is_resampled_and_heard(general, reference):
    def tone(pitch, rate):
        return np.sin(np.arange(rate // 2) * (2 * np.pi * pitch / rate)).astype(np.float32)

    session = general("gemma4")
    heard = write(session, ["What?", session.prompter.preprocess(Sound(tone(440, 16000), 16000, "a"))])
    assert_greedy(heard, stock(reference("gemma4"), "What?", audio=[tone(440, 16000)]))
    assert heard != write(
        session, ["What?", session.prompter.preprocess(Sound(tone(3000, 16000), 16000, "b"))]
    )
    samples = session.prompter.preprocess(Sound(tone(440, 44100), 44100, "c")).whole.samples
    np.testing.assert_allclose(samples[100:-100], tone(440, 16000)[100:-100], atol=0.01)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma4"])
def test_video_goes_in_natively_with_its_times(general, reference, name):
    session, frames = general(name), [noise(seed, (64, 64)) for seed in range(2)]
    clip = Clip([Picture.of(frame, frame.size) for frame in frames], [21.0, 27.0], 20.0, 30.0, 60.0, 10.0)
    given = {
        "videos": [np.stack(frames).transpose(0, 3, 1, 2)],
        "video_metadata": [VideoMetadata(100, 10.0, [10, 70], 64, 64, 10.0)],
    }
    written = write(session, [session.prompter.preprocess(clip), "What?"])
    assert_greedy(written, stock(reference(name), "What?", **given))


@pytest.mark.parametrize(("bits", "group", "mode"), [(4, 32, "affine"), (6, 32, "affine"), (4, 32, "mxfp4")])
def test_a_quantised_checkpoint_with_experts(checkpoint, tmp_path, bits, group, mode):
    folder = shutil.copytree(checkpoint("qwen3_vl_moe"), tmp_path / "model")
    model, processor = mlx_vlm.load(str(folder))
    # MLX reads an mxfp4 embedding as bfloat16, and the reference would then decode in that.
    part = model.language_model if mode == "affine" else model.language_model.model.layers[0]
    nn.quantize(part, group, bits, mode=mode)
    mx.save_safetensors(
        folder / "model.safetensors", dict(tree_flatten(model.parameters())), {"format": "mlx"}
    )
    config = json.loads((folder / "config.json").read_text())
    config["quantization"] = {"bits": bits, "group_size": group, "mode": mode}
    (folder / "config.json").write_text(json.dumps(config))
    with open_session(folder) as session:
        written = write(session, [show(session, TALL), "What?"])
    assert_greedy(written, stock((model, processor), "What?", [TALL]))
