"""Dual encoders and detectors."""

import json

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers, processors

from tiny.parts import (
    COLOURS,
    VISION_INNER,
    VISION_WIDTH,
    WEIGHTS,
    floats,
    linear,
    norm,
    tokenizer,
    under,
    vit,
    vit_config,
)

SIZE, PATCH, LENGTH, VOCABULARY, WIDTH = 64, 8, 40, 520, VISION_WIDTH
_SQUARE = {"height": SIZE, "width": SIZE}


def siglip(model_type="siglip"):
    files, ids = tokenizer(["<pad>", "<eos>", "<unk>"], pad_token="<pad>")
    made = Tokenizer.from_str(files["tokenizer.json"])
    made.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", ids["<eos>"])])
    head = [
        {"probe": (1, 1, WIDTH), "attention.in_proj_weight": (3 * WIDTH, WIDTH)},
        {"attention.in_proj_bias": (3 * WIDTH,)},
        linear("attention.out_proj", WIDTH, WIDTH),
        norm("layernorm", WIDTH, True),
        linear("mlp.fc1", WIDTH, VISION_INNER),
        linear("mlp.fc2", VISION_INNER, WIDTH),
    ]
    weights = vit("vision_model", SIZE, PATCH) | under("vision_model.head", *head) | _text_tower()
    weights |= linear("text_model.head", WIDTH, WIDTH) | {"logit_scale": floats(3), "logit_bias": floats(-4)}
    return files | {
        "tokenizer.json": made.to_str(),
        "config.json": _config(model_type),
        "preprocessor_config.json": _images("Siglip", size=_SQUARE, resample=2),
        WEIGHTS: weights,
    }


def siglip2():
    files = siglip("siglip2")
    files["config.json"]["vision_config"]["num_patches"] = (SIZE // PATCH) ** 2
    files[WEIGHTS]["vision_model.embeddings.patch_embedding.weight"] = (WIDTH, 3 * PATCH**2)
    images = _images("Siglip2", patch_size=PATCH, max_num_patches=60, resample=2)
    return files | {"preprocessor_config.json": images}


def clip(model_type="clip"):
    """Its tokenizer is in the older form, with no tokenizer.json."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [
        *alphabet,
        *(f"{piece}</w>" for piece in alphabet),
        "at</w>",
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    weights = vit("vision_model", SIZE, PATCH, clip=True) | _text_tower()
    weights |= linear("visual_projection", WIDTH, WIDTH, False) | linear(
        "text_projection", WIDTH, WIDTH, False
    )
    return {
        "vocab.json": json.dumps({piece: number for number, piece in enumerate(pieces)}),
        "merges.txt": "#version: 0.2\na t</w>\n",
        "tokenizer_config.json": {"tokenizer_class": "CLIPTokenizer"},
        "config.json": _config(model_type) | {"projection_dim": WIDTH},
        "preprocessor_config.json": _images("CLIP", size={"shortest_edge": SIZE}, crop_size=_SQUARE),
        WEIGHTS: weights | {"logit_scale": np.array(3, np.float32)},
    }


def owlvit(model_type="owlvit", processor="OwlViT"):
    files = clip(model_type)
    towers = {name.replace("pre_layrnorm", "pre_layernorm"): one for name, one in files[WEIGHTS].items()}
    heads = norm("layer_norm", WIDTH, True) | _mlp_head("box_head", 4)
    heads |= under("class_head", linear("dense0", WIDTH, WIDTH))
    heads |= under("class_head", linear("logit_shift", WIDTH, 1), linear("logit_scale", WIDTH, 1))
    images = _images(processor, size=_SQUARE)
    return files | {"preprocessor_config.json": images, WEIGHTS: under(model_type, towers) | heads}


def owlv2():
    files = owlvit("owlv2", "Owlv2")
    files[WEIGHTS] |= _mlp_head("objectness_head", 1)
    return files


def _mlp_head(name, outputs):
    return under(name, *(linear(f"dense{n}", WIDTH, size) for n, size in enumerate([WIDTH, WIDTH, outputs])))


def _text_tower():
    layers = {name: shape for name, shape in vit("text_model", SIZE, PATCH).items() if ".encoder." in name}
    tables = {"token_embedding.weight": (VOCABULARY, WIDTH), "position_embedding.weight": (LENGTH, WIDTH)}
    return layers | under("text_model", under("embeddings", tables), norm("final_layer_norm", WIDTH, True))


def _config(model_type):
    text = {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, "bos_token_id": 0, "eos_token_id": 2}
    return {
        "model_type": model_type,
        "vision_config": vit_config(f"{model_type}_vision_model", SIZE, PATCH),
        "text_config": vit_config(f"{model_type}_text_model", SIZE, PATCH, **text),
    }


def _images(name, **settings):
    return {"image_processor_type": f"{name}ImageProcessor", **COLOURS, **settings}
