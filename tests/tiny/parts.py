"""What the recipes share: shapes of weights under transformers' names, and a tokenizer of bytes."""

import json
import math
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

WEIGHTS = "model.safetensors"
WIDTH, INNER, HEADS, KEY_HEADS, VOCABULARY = 64, 128, 4, 2, 384
VISION_WIDTH, VISION_INNER = 32, 64
EXPERTS, EXPERT_INNER = 5, 96
COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.3, 0.26, 0.28]}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Text may join up across the parts of a prompt, as with real tokenizers.
_MERGES = [("Ċ", "Ċ"), ("Ġ", "a"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r")]


def write(folder, files, seed):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        if name == WEIGHTS:
            weights = {key: random(key, shape, seed) for key, shape in value.items()}
            save_file(weights, folder / name, metadata={"format": "pt"})
        else:
            (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
    return folder


def random(name, shape, seed):
    """Every layer keeps its input's size, so that each of them shows in the logits."""
    if isinstance(shape, np.ndarray):
        return shape
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) == 1:
        return values * 0.2 + np.float32(name.endswith(("weight", "scale", "scalar")))
    if ".experts." in name:
        return values / np.float32(math.sqrt(shape[-1]))
    return values / np.float32(math.sqrt(math.prod(shape[1:])))


def floats(*values):
    return np.array(values, np.float32)


def under(prefix, *tables):
    return {f"{prefix}.{name}": shape for table in tables for name, shape in table.items()}


def linear(name, inputs, outputs, bias=True):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norm(name, width, bias=False):
    return {f"{name}.weight": (width,)} | ({f"{name}.bias": (width,)} if bias else {})


def gated_mlp(width=WIDTH, inner=INNER, bias=False):
    ups = [linear(name, width, inner, bias) for name in ("gate_proj", "up_proj")]
    return under("mlp", *ups, linear("down_proj", inner, width, bias))


def attention(dim=WIDTH // HEADS, bias=False, head_norms=False, key_heads=KEY_HEADS, gated=False):
    return under(
        "self_attn",
        linear("q_proj", WIDTH, HEADS * dim * (1 + gated), bias),
        *(linear(name, WIDTH, key_heads * dim, bias) for name in ("k_proj", "v_proj")),
        linear("o_proj", HEADS * dim, WIDTH, False),
        *(norm(name, dim) for name in ("q_norm", "k_norm") if head_norms),
    )


def experts(name):
    shapes = {"gate_up_proj": (EXPERTS, 2 * EXPERT_INNER, WIDTH), "down_proj": (EXPERTS, WIDTH, EXPERT_INNER)}
    return under(name, shapes)


def language(prefix, mixers, norms=("input_layernorm", "post_attention_layernorm"), mlps=None):
    """`mixers` are each layer's attention, or what stands in for it, and `mlps` its perceptron."""
    layers = [
        under(f"layers.{number}", mixer, mlp, *(norm(name, WIDTH) for name in norms))
        for number, (mixer, mlp) in enumerate(zip(mixers, mlps or [gated_mlp()] * len(mixers), strict=True))
    ]
    return under(prefix, {"embed_tokens.weight": (VOCABULARY, WIDTH)}, norm("norm", WIDTH), *layers)


def text_config(model_type, layers=2, **more):
    return {
        "model_type": model_type,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "vocab_size": VOCABULARY,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 8192,
    } | more


def vit(prefix, size, patch, layers=2, clip=False):
    """SigLIP's tower, or CLIP's."""
    width = VISION_WIDTH
    layer = [
        *(linear(f"self_attn.{name}_proj", width, width) for name in ("q", "k", "v", "out")),
        *(norm(name, width, True) for name in ("layer_norm1", "layer_norm2")),
        linear("mlp.fc1", width, VISION_INNER),
        linear("mlp.fc2", VISION_INNER, width),
    ]
    embeddings = {
        "patch_embedding.weight": (width, 3, patch, patch),
        "class_embedding" if clip else "patch_embedding.bias": (width,),
        "position_embedding.weight": ((size // patch) ** 2 + clip, width),
    }
    return under(
        prefix,
        under("embeddings", embeddings),
        norm("pre_layrnorm", width, True) if clip else {},
        *(under(f"encoder.layers.{number}", *layer) for number in range(layers)),
        norm("post_layernorm", width, True),
    )


def vit_config(model_type, size, patch, layers=2, **more):
    return {
        "model_type": model_type,
        "hidden_size": VISION_WIDTH,
        "intermediate_size": VISION_INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "image_size": size,
        "patch_size": patch,
    } | more


def tokenizer(special, *, plain=(), adds=None, **config):
    """Its files, and the added tokens' ids. `adds` is the token that it puts before a text if asked to."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in _MERGES]
    made = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, _MERGES))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(list(special))
    made.add_tokens([AddedToken(token, normalized=False) for token in plain])
    ids = {token: made.token_to_id(token) for token in (*special, *plain)}
    if adds:
        made.post_processor = processors.TemplateProcessing(f"{adds} $A", special_tokens=[(adds, ids[adds])])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    return {"tokenizer.json": made.to_str(), "tokenizer_config.json": config}, ids
