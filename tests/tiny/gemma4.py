"""Gemma 4, with up to 70 tokens to an image and windows shorter than that."""

import numpy as np

from tiny import parts
from tiny.gemma import NORMS
from tiny.parts import VISION_INNER, VISION_WIDTH, WIDTH, linear, norm, under

# Like the published one, it takes only a string for the system's turn.
_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ '<|turn>' + turn.role + '\\n' }}"
    "{% if turn.role == 'system' or turn.content is string %}{{ turn.content | trim }}{% else %}"
    "{% for part in turn.content %}{{ part.text | trim if part.type == 'text' else '<|' + part.type + '|>' }}"
    "{% endfor %}{% endif %}{{ '<turn|>\\n' }}{% endfor %}{{ '<|turn>model\\n' }}"
)
MEDIA = {"image": "<|image|>", "audio": "<|audio|>", "boi": "<|image>", "eoi": "<image|>"}
MEDIA |= {"boa": "<|audio>", "eoa": "<audio|>"}
_DIMS = {"sliding_attention": 16, "full_attention": 32}
_OWN_WIDTH = 32  # of each layer's own embeddings


def gemma4_small():
    """Like E2B: it has audio, clipped layers, embeddings for each layer, and layers that share keys."""
    kinds, layers = ["sliding_attention", *_DIMS, *_DIMS], []
    for number, kind in enumerate(kinds):
        attention = parts.attention(_DIMS[kind], head_norms=True)
        layers.append(
            (attention if number < 3 else _without(attention, "k_", "v_"))
            | linear("per_layer_input_gate", WIDTH, _OWN_WIDTH, False)
            | linear("per_layer_projection", _OWN_WIDTH, WIDTH, False)
            | norm("post_per_layer_input_norm", WIDTH)
        )
    mlps = [parts.gated_mlp()] * 3 + [parts.gated_mlp(inner=2 * parts.INNER)] * 2
    text = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": _OWN_WIDTH}
    files = _files(kinds, text, layers, mlps, is_clipped=True)
    files["config.json"]["audio_config"] = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "subsampling_conv_channels": [128, 4],
        "output_proj_dims": 32,
    }
    files[parts.WEIGHTS] |= _audio_tower() | under(
        "model.language_model",
        {"embed_tokens_per_layer.weight": (parts.VOCABULARY, len(kinds) * _OWN_WIDTH)},
        linear("per_layer_model_projection", WIDTH, len(kinds) * _OWN_WIDTH, False),
        norm("per_layer_projection_norm", _OWN_WIDTH),
    )
    return files


def gemma4_moe():
    """Like 26B: it has experts, keys that serve as values, and images whose tokens see each other."""
    layers = [
        parts.attention(16, head_norms=True),
        _without(parts.attention(32, head_norms=True, key_heads=1), "v_"),
    ]
    names = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    mlp = parts.gated_mlp() | parts.experts("experts") | {f"{name}.weight": (WIDTH,) for name in names}
    mlp |= under(
        "router",
        linear("proj", WIDTH, parts.EXPERTS, False),
        {"scale": (WIDTH,), "per_expert_scale": (parts.EXPERTS,)},
    )
    text = {"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "hidden_size_per_layer_input": 0}
    text |= {"enable_moe_block": True, "num_experts": parts.EXPERTS, "top_k_experts": 2}
    text |= {"moe_intermediate_size": parts.EXPERT_INNER, "use_bidirectional_attention": "vision"}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "sliding_window": 72}
    files = _files(list(_DIMS), text, layers, [mlp] * 2, is_clipped=False)
    files[parts.WEIGHTS] |= under(
        "model.vision_tower", {"std_bias": (VISION_WIDTH,), "std_scale": (VISION_WIDTH,)}
    )
    return files


def _files(kinds, text, layers, mlps, is_clipped):
    marks = {"pad": "<pad>", "bos": "<bos>", "eos": "<turn|>"}
    files, ids = parts.tokenizer(
        [*marks.values(), *MEDIA.values(), "<|video|>", "<|turn>"],
        extra_special_tokens={f"{name}_token": mark for name, mark in MEDIA.items()},
        **{f"{name}_token": mark for name, mark in marks.items()},
    )
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100},
        "full_attention": {"rope_type": "proportional", "rope_theta": 500, "partial_rotary_factor": 0.25},
    }
    common = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "final_logit_softcapping": 3.0}
    common |= {"layer_types": kinds, "rope_parameters": rope, "vocab_size_per_layer_input": parts.VOCABULARY}
    vision = {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 160,
        "pooling_kernel_size": 2,
    }
    vision |= {"use_clipped_linears": is_clipped, "standardize": not is_clipped}
    pixels = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}
    # Attention has no scale of its own, so the norms of the queries keep it from being all or nothing.
    layers = [
        layer | {"layer_scalar": (1,), "self_attn.q_norm.weight": _query_norm(_DIMS[kind])}
        for layer, kind in zip(layers, kinds, strict=True)
    ]
    return files | {
        "config.json": {
            "model_type": "gemma4",
            "eos_token_id": [ids["<turn|>"]],
            **{f"{name}_token_id": ids[mark] for name, mark in (MEDIA | {"video": "<|video|>"}).items()},
            "text_config": parts.text_config("gemma4_text", len(kinds), **common | text),
            "vision_config": parts.vit_config("gemma4_vision", 0, 4, **vision),
            "audio_config": None,
        },
        "chat_template.jinja": _TEMPLATE,
        "processor_config.json": {"image_processor": pixels, "video_processor": pixels},
        parts.WEIGHTS: _vision_tower(is_clipped)
        | parts.language("model.language_model", layers, NORMS, mlps),
    }


def _vision_tower(is_clipped):
    width, inner = VISION_WIDTH, VISION_INNER
    sizes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    sizes |= {"mlp.gate_proj": (width, inner), "mlp.up_proj": (width, inner), "mlp.down_proj": (inner, width)}
    layer = (
        *(_clippable(name, *size, is_clipped) for name, size in sizes.items()),
        *(norm(name, width) for name in NORMS),
        {"self_attn.q_norm.weight": _query_norm(16), "self_attn.k_norm.weight": (16,)},
    )
    places = np.random.default_rng(0).standard_normal((2, 160, width), np.float32) / 2
    return linear("model.embed_vision.embedding_projection", width, WIDTH, False) | under(
        "model.vision_tower",
        linear("patch_embedder.input_proj", 3 * 4 * 4, width, False),
        {"patch_embedder.position_embedding_table": places},
        *(under(f"encoder.layers.{number}", *layer) for number in range(2)),
    )


def _audio_tower():
    width = 32
    norms = ["norm_pre_attn", "norm_post_attn", "norm_out", "lconv1d.pre_layer_norm", "lconv1d.conv_norm"]
    sizes = {f"self_attn.{name}": (width, width) for name in ("q_proj", "k_proj", "v_proj", "post")}
    sizes |= {"lconv1d.linear_start": (width, 2 * width), "lconv1d.linear_end": (width, width)}
    for half in ("feed_forward1", "feed_forward2"):
        sizes |= {f"{half}.ffw_layer_1": (width, 4 * width), f"{half}.ffw_layer_2": (4 * width, width)}
        norms += [f"{half}.pre_layer_norm", f"{half}.post_layer_norm"]
    layer = under(
        "layers.0",
        *(_clippable(name, *size, True) for name, size in sizes.items()),
        *(norm(name, width) for name in norms),
        linear("self_attn.relative_k_proj", width, width, False),
        {"self_attn.per_dim_scale": (16,), "lconv1d.depthwise_conv1d.weight": (width, 1, 5)},
    )
    subsampling = under(
        "subsample_conv_projection",
        {"layer0.conv.weight": (128, 1, 3, 3), "layer1.conv.weight": (4, 128, 3, 3)},
        norm("layer0.norm", 128) | norm("layer1.norm", 4),
        linear("input_proj_linear", 32 * 4, width, False),
    )
    tower = under("model.audio_tower", subsampling, layer, linear("output_proj", width, width))
    return tower | linear("model.embed_audio.embedding_projection", width, WIDTH, False)


def _clippable(name, inputs, outputs, is_clipped):
    """The bounds cut many values, and those of the values' inputs differ from the queries' and keys'."""
    bounds = {"input_min": -1.5, "input_max": 1.2 if "v_proj" in name else 1.6}
    bounds |= {"output_min": -1 - len(name) / 20, "output_max": 1.4}
    own = {key: np.array(value, np.float32) for key, value in bounds.items() if is_clipped}
    return under(name, linear("linear", inputs, outputs, False), own)


def _query_norm(dim):
    return np.linspace(0.1, 0.5, dim, dtype=np.float32)


def _without(attention, *prefixes):
    return {name: shape for name, shape in attention.items() if not name.split(".")[1].startswith(prefixes)}
