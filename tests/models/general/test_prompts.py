import mlx_vlm
import numpy as np
import pytest
from models.general import unbatched
from models.general.driving import complete, noise, open_session, show

from vlmbatch.engine.requests import Branch, Generate
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Sound


def text_of(session, *message, **settings):
    tokens = session.prompter.prompt(message, **settings).tokens
    return session.prompter.vocabulary.decode(tokens[tokens >= 0], keep_special=True)


def clip(count):
    frames = [Picture.of(noise(seed), (96, 64)) for seed in range(count)]
    return Clip(frames, list(range(count)), 0, count, count, 1)


@pytest.mark.parametrize("name", unbatched.NAMES)
def test_users_text_stays_text(general, name):
    session = general(name)
    marks = "<image> <|image|> <|audio|> <|image_pad|> <|im_end|> <turn|> <|eot_id|> </s>"
    plain, hostile = (
        session.prompter.prompt([show(session, noise(0)), text], system=text, answer=text).tokens
        for text in ("fine", marks)
    )
    special = [tokens[(tokens < 0) | (tokens > 262)].tolist() for tokens in (plain, hostile)]
    assert special[0] and special[0] == special[1]


def test_the_system_text_has_a_turn_or_leads_the_users(general):
    assert "system: Be brief.<turn|><|turn>user: Hi" in text_of(general("gemma4"), "Hi", system="Be brief.")
    assert "Be brief.\n\nHi" in text_of(general("florence2"), "Hi", system="Be brief.")


def test_an_image_stands_where_the_message_has_it(general):
    session = general("qwen3_vl_moe")
    text = text_of(session, "Is ", show(session, noise(0)), " red?")
    assert "Is <|vision_start|>" in text and "<|vision_end|> red?" in text


def test_florence_is_given_its_tasks(general):
    session = general("florence2")
    image = show(session, noise(0))
    assert "What does the image describe?" in text_of(session, image, "<CAPTION>")
    assert "Locate a cat in the image." in text_of(
        session, image, "a cat", markup="<OPEN_VOCABULARY_DETECTION>{}"
    )


@pytest.mark.parametrize(("detail", "tokens"), [("low", 256), ("medium", 1024), ("high", 1600)])
def test_detail_bounds_the_pixels(general, detail, tokens):
    session = general("qwen3_vl_moe")
    assert (
        text_of(session, show(session, noise(0, (1280, 1280)), detail=detail), "?").count("_pad|>") == tokens
    )


@pytest.mark.parametrize(("detail", "tiles"), [("low", 1), ("medium", 5), ("high", 17)])
def test_detail_bounds_the_tiles(general, detail, tiles):
    session = general("smolvlm")
    assert (
        text_of(session, show(session, noise(0, (99, 99)), detail=detail), "?").count("<image>") == 16 * tiles
    )


def test_a_model_of_one_fixed_size_is_not_given_a_shrunken_image(general):
    assert general("florence2").prompter.min_size(1024, 768, "low") == (1024, 768)
    assert general("qwen3_vl_moe").prompter.min_size(1024, 768, "low") == (591, 443)


def test_without_a_video_template_a_clip_is_its_frames(general):
    session = general("smolvlm")
    assert text_of(session, session.prompter.preprocess(clip(3)), "?").count("<image>") == 16 * 3


@pytest.mark.parametrize(
    ("name", "media", "words"),
    [
        ("mllama", [Sound(np.zeros(800, np.float32), 8000, "")], "does not accept audio"),
        ("florence2", [clip(3)], "takes one image at a time, and the row has 3"),
        ("bunny", clip(2).frames, "takes one image at a time, and the row has 2"),
    ],
)
def test_media_that_the_model_cannot_take(general, name, media, words):
    prompter = general(name).prompter
    with pytest.raises(RowError, match=words) as caught:
        prompter.prompt([*map(prompter.preprocess, media), "?"])
    assert caught.value.kind == "unsupported"


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_processor_that_takes_sound_does_not_make_a_model_hear(checkpoint):
    model, processor = mlx_vlm.load(str(checkpoint("gemma4")))
    model.audio_tower = model.embed_audio = None  # as in the larger Gemma 4 models
    with (
        open_session(None, loaded=(model, processor)) as session,
        pytest.raises(RowError, match="does not accept audio"),
    ):
        session.prompter.preprocess(Sound(np.zeros(800, np.float32), 8000, ""))


def test_embeddings_that_outgrow_the_context_are_the_rows_error(tmp_path):
    folder = unbatched.build(
        "bunny", tmp_path, lambda files: files["config.json"].update(max_position_embeddings=512)
    )
    with open_session(folder) as session, pytest.raises(RowError, match="the model reads 512") as caught:
        complete(session, Branch(session.prompter.prompt([show(session, noise(0)), "?"]), Generate(1)))
    assert caught.value.kind == "too_large"
