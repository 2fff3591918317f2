"""The Qwen families, with patches of 4 pixels and so a token for each 8."""

from tiny import parts
from tiny.parts import VISION_INNER, VISION_WIDTH, WIDTH, linear, norm, under

_MARKS = ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
_THINKING = "{{ '<think>\\n' }}{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
_MERGED, _DEPTH = 4 * VISION_WIDTH, 3
_EXPERTS = {
    "num_experts": parts.EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": parts.EXPERT_INNER,
}
_ROUTER = linear("gate", WIDTH, parts.EXPERTS, False)


def qwen2_vl():
    vision = {"embed_dim": VISION_WIDTH, "hidden_size": WIDTH, "mlp_ratio": 2}
    mlp = linear("mlp.fc1", VISION_WIDTH, VISION_INNER) | linear("mlp.fc2", VISION_INNER, VISION_WIDTH)
    return _second("qwen2_vl", vision, mlp, centred=True)


def qwen2_5_vl():
    vision = {"window_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    return _second("qwen2_5_vl", vision, parts.gated_mlp(VISION_WIDTH, VISION_INNER, True), centred=False)


def qwen3_vl(model_type="qwen3_vl", mlps=None, **more):
    rope = {"rope_type": "default", "mrope_section": [8, 4, 4], "mrope_interleaved": True}
    text = parts.text_config(f"{model_type}_text", 3, head_dim=32, rope_theta=500, rope_scaling=rope, **more)
    return _third(model_type, text, [parts.attention(32, head_norms=True)] * 3, mlps, deep=[0, 1])


def qwen3_vl_moe():
    """As published, its experts' matrices are transposed. Its second layer has a plain perceptron."""
    turned = {
        name: (count, inputs, outputs) for name, (count, outputs, inputs) in parts.experts("experts").items()
    }
    mlp = under("mlp", turned, _ROUTER)
    settings = _EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": [1]}
    return qwen3_vl("qwen3_vl_moe", [mlp, parts.gated_mlp(), mlp], **settings)


def qwen3_5_moe():
    shared = {name.replace("mlp", "shared_expert"): shape for name, shape in parts.gated_mlp().items()}
    mlp = under(
        "mlp", parts.experts("experts"), _ROUTER, shared, linear("shared_expert_gate", WIDTH, 1, False)
    )
    files = qwen3_5("qwen3_5_moe", [mlp] * 3, **_EXPERTS, shared_expert_intermediate_size=parts.INNER)
    del files["config.json"]["text_config"]["intermediate_size"]
    return files


def qwen3_5(model_type="qwen3_5", mlps=None, **more):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 50}
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 12, "value_head_dim": 16}
    text = parts.text_config(f"{model_type}_text", 3, head_dim=32, full_attention_interval=2, **more)
    text |= {f"linear_{name}": size for name, size in (sizes | {"conv_kernel_dim": 4}).items()}
    text["rope_parameters"] = rope | {"partial_rotary_factor": 0.25}
    outputs = {"qkv": 112, "z": 64, "a": 4, "b": 4}
    recurrent = under(
        "linear_attn",
        *(linear(f"in_proj_{name}", WIDTH, size, False) for name, size in outputs.items()),
        # Slow rates, so that a token still shows many tokens later.
        {"conv1d.weight": (112, 1, 4), "dt_bias": (4,), "A_log": parts.floats(-5, -3, -1, 1)},
        norm("norm", 16),
        linear("out_proj", 64, WIDTH, False),
    )
    mixers = [recurrent, parts.attention(32, head_norms=True, gated=True), recurrent]
    files = _third(model_type, text, mixers, mlps, deep=[])
    return files | {"chat_template.jinja": _TEMPLATE + _THINKING}


def _second(model_type, vision, mlp, centred):
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    text = parts.text_config(model_type, rope_theta=500, rope_scaling=rope, tie_word_embeddings=False)
    merger = (
        norm("ln_q", VISION_WIDTH, centred),
        linear("mlp.0", _MERGED, _MERGED),
        linear("mlp.2", _MERGED, WIDTH),
    )
    weights = (
        under("visual", _tower(mlp, centred), under("merger", *merger))
        | parts.language("model", [parts.attention(bias=True)] * 2)
        | linear("lm_head", WIDTH, parts.VOCABULARY, False)
    )
    return _files(model_type, text, vision, weights, video_pixels=40 * 40)


def _third(model_type, text, mixers, mlps, deep):
    def merger(name, normed):
        layers = linear("linear_fc1", _MERGED, _MERGED), linear("linear_fc2", _MERGED, WIDTH)
        return under(name, norm("norm", normed, True), *layers)

    mlp = linear("mlp.linear_fc1", VISION_WIDTH, VISION_INNER) | linear(
        "mlp.linear_fc2", VISION_INNER, VISION_WIDTH
    )
    weights = under(
        "model.visual",
        _tower(mlp, True),
        {"patch_embed.proj.bias": (VISION_WIDTH,), "pos_embed.weight": (25, VISION_WIDTH)},
        merger("merger", VISION_WIDTH),
        *(merger(f"deepstack_merger_list.{number}", _MERGED) for number in range(len(deep))),
    ) | parts.language("model.language_model", mixers, mlps=mlps)
    tied = {"tie_word_embeddings": True}
    vision = {"num_position_embeddings": 25, "deepstack_visual_indexes": deep}
    return _files(model_type, tied | {"text_config": text | tied}, vision, weights, video_pixels=6 * 40 * 40)


def _tower(mlp, centred):
    block = (
        *(norm(name, VISION_WIDTH, centred) for name in ("norm1", "norm2")),
        linear("attn.qkv", VISION_WIDTH, 3 * VISION_WIDTH),
        linear("attn.proj", VISION_WIDTH, VISION_WIDTH),
        mlp,
    )
    blocks = {name: shape for n in range(_DEPTH) for name, shape in under(f"blocks.{n}", *block).items()}
    return blocks | {"patch_embed.proj.weight": (VISION_WIDTH, 3, 2, 4, 4)}


def _files(model_type, config, vision, weights, video_pixels):
    marks = [f"<|{mark}|>" for mark in (*_MARKS, "object_ref_start", "object_ref_end")]
    files, ids = parts.tokenizer(marks, eos_token="<|im_end|>", pad_token="<|im_end|>")
    start, end, image, video = (ids[mark] for mark in marks[2:6])
    sizes = {"hidden_size": VISION_WIDTH, "intermediate_size": VISION_INNER, "out_hidden_size": WIDTH}
    tower = {"model_type": model_type, "depth": _DEPTH, "num_heads": 2, "patch_size": 4} | sizes | vision
    pixels = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2} | parts.COLOURS
    return files | {
        "config.json": config
        | {"model_type": model_type, "vision_config": tower, "eos_token_id": ids["<|im_end|>"]}
        | {"image_token_id": image, "video_token_id": video}
        | {"vision_start_token_id": start, "vision_end_token_id": end, "bos_token_id": None},
        "chat_template.jinja": _TEMPLATE,
        "preprocessor_config.json": pixels
        | {"image_processor_type": "Qwen2VLImageProcessor"}
        | {"size": {"shortest_edge": 24 * 24, "longest_edge": 72 * 72}},
        "video_preprocessor_config.json": pixels
        | {"size": {"shortest_edge": 64, "longest_edge": video_pixels}},
        parts.WEIGHTS: weights,
    }
