"""Vectors, scores and boxes against transformers', in float32."""

import contextlib
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import tiny
from PIL import Image

from vlmbatch.engine.requests import Request
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.media.decoded import Picture
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session

SAMPLES = Path(__file__).resolve().parents[3] / "sample_data"
TEXTS = ["a cat", "a photo of a müllwagen, it's no. 12", "a cat " * 40, "a dog"]
REAL = ["google/siglip2-base-patch16-224", "google/siglip-base-patch16-224", "google/owlvit-base-patch32"]


def photos(count):
    sizes = {"cat": (120, 80), "rocket": (50, 111), "coffee": (120, 80)}
    return [Image.open(SAMPLES / f"{name}.jpg").resize(size) for name, size in sizes.items()][:count]


@contextlib.contextmanager
def opened(model, dtype="float32", **options):
    with Session(ModelOptions(str(model), dtype=dtype, device="cpu", **options)) as session:
        yield session


def encode(session, images, texts):
    """Gives the features of the images and of the texts, from one request."""
    model = session.prompter
    visuals = [model.preprocess(Picture.of(image, image.size)).visuals[0] for image in images]
    request = Request([], (*visuals, *map(model.text, texts)), ("pooled", "boxes", "classes"))
    features = session.service.submit(request).result().features
    return features[: len(images)], np.array([one["pooled"] for one in features[len(images) :]])


def reference(name, images, texts):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    is_detector = config.model_type.startswith("owl")
    loader = transformers.AutoModelForZeroShotObjectDetection if is_detector else transformers.AutoModel
    model, length = loader.from_pretrained(name), config.text_config.max_position_embeddings
    # For NaFlex, AutoTokenizer would build Gemma's tokenizer whatever the tiny checkpoint holds.
    loader = transformers.TokenizersBackend if config.model_type == "siglip2" else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    prefix = {"clip": "CLIP", "owlvit": "OwlViT"}.get(config.model_type, config.model_type.title())
    processor = getattr(transformers, f"{prefix}ImageProcessorPil").from_pretrained(name)
    ids = tokens.input_ids.repeat(len(images), 1) if is_detector else tokens.input_ids
    with torch.no_grad():
        return model(input_ids=ids, **processor(images, return_tensors="pt"))


def compare(name, images, texts, tolerance):
    expected = reference(name, images, texts)
    with opened(name) as session:
        model, (features, vectors) = session.prompter, encode(session, images, texts)
    if "pred_boxes" in expected:
        for index, one in enumerate(features):
            scores = np.transpose([model.scores(one, vector) for vector in vectors])
            np.testing.assert_allclose(scores, expected.logits[index].sigmoid(), atol=tolerance)
            np.testing.assert_allclose(one["boxes"], expected.pred_boxes[index], atol=tolerance)
        return
    pooled = np.array([one["pooled"] for one in features])
    np.testing.assert_allclose(vectors, expected.text_embeds, atol=tolerance)
    np.testing.assert_allclose(pooled, expected.image_embeds, atol=tolerance)
    logits = pooled @ vectors.T * model.logit_scale + (model.logit_bias or 0)
    np.testing.assert_allclose(logits, expected.logits_per_image, atol=tolerance * model.logit_scale)


@pytest.mark.parametrize("kernels", ["tuned", "mlx"])
@pytest.mark.parametrize("name", tiny.DUAL_ENCODERS + tiny.DETECTORS)
def test_tiny_models_match_transformers(name, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("VLMBATCH_KERNELS", kernels)
    compare(tiny.build(name, tmp_path), photos(3), TEXTS, 5e-5)


@pytest.mark.long
@pytest.mark.real_model
@pytest.mark.parametrize("name", REAL)
def test_real_models_match_transformers(name):
    compare(name, photos(1), TEXTS[:3], 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", ["siglip", "owlvit"])
def test_no_input_depends_on_its_neighbours_or_on_the_cache(name, dtype, tmp_path):
    folder = tiny.build(name, tmp_path / "model")
    with opened(folder, dtype, cache=tmp_path) as session:
        together = encode(session, photos(3), TEXTS)
    for cache in (None, tmp_path):
        with opened(folder, dtype, cache=cache) as session:
            (image,), (text,) = encode(session, photos(3)[2:], TEXTS[3:])
            assert (session.service.engine.encoder.tiles == 0) == bool(cache)
        np.testing.assert_equal((image, text), (together[0][2], together[1][3]))


@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_case_and_spacing_do_not_count_and_text_is_never_a_special_token(name, tmp_path):
    with opened(tiny.build(name, tmp_path)) as session:
        text = session.prompter.text
        assert text(" A\tCat\n").key == text("a cat").key != text("a dog").key
        end = text("").pixels["text"][int(name == "clip")]
        assert list(text("<eos><|endoftext|> \ud800").pixels["text"]).count(end) == 1


@pytest.mark.parametrize("name", ["clip", "siglip2", "owlv2"])
def test_a_sliver_is_encoded(name, tmp_path):
    with opened(tiny.build(name, tmp_path)) as session:
        slivers = [Image.new("RGB", size, "red") for size in [(60000, 1), (1, 60000), (1, 1)]]
        assert all(np.isfinite(one["pooled"]).all() for one in encode(session, slivers, [])[0])


def test_what_cannot_be_loaded_is_named(tmp_path):
    folder = tiny.build("clip", tmp_path)
    with (
        pytest.raises(UsageError, match="--adapter needs a vision-language model"),
        opened(folder, adapter="."),
    ):
        pass
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(VlmbatchError, match=r"model\.safetensors is damaged"), opened(folder):
        pass
    weights.unlink()
    with pytest.raises(VlmbatchError, match="no weights in the safetensors format"), opened(folder):
        pass


@pytest.mark.parametrize("kernels", ["tuned", "mlx"])
@pytest.mark.parametrize("name", ["siglip", "owlvit"])
def test_half_precision_files_and_arithmetic_stay_near_float32(name, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("VLMBATCH_KERNELS", kernels)
    file = str(tiny.build(name, tmp_path) / "model.safetensors")
    with opened(tmp_path) as session:
        (exact,), exact_texts = encode(session, photos(1), TEXTS)
    halves = {key: array.astype(mx.bfloat16) for key, array in mx.load(file).items()}
    mx.eval(halves)
    mx.save_safetensors(file, halves)
    with opened(tmp_path, "bfloat16") as session:
        (image,), texts = encode(session, photos(1), TEXTS)
    np.testing.assert_allclose(texts, exact_texts, atol=0.03)
    for feature in image.keys() - {"classes"}:
        np.testing.assert_allclose(image[feature], exact[feature], atol=0.05)
