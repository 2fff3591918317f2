"""Gemma 3 and PaliGemma, with 16 tokens to an image and windows shorter than a prompt."""

from tiny import parts
from tiny.parts import VISION_WIDTH, WIDTH

_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ '<start_of_turn>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content | trim }}{% else %}{% for part in turn.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}{{ '<start_of_turn>model\\n' }}"
)
NORMS = [f"{name}_layernorm" for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")]
_MARKS = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}


def gemma3():
    media = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    special = [*_MARKS.values(), *media.values(), "<start_of_turn>", "<end_of_turn>"]
    files, ids = parts.tokenizer(special, adds="<bos>", extra_special_tokens=media, **_MARKS)
    text = {"head_dim": 32, "query_pre_attn_scalar": 48, "sliding_window": 20, "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "mm_tokens_per_image": 16}
    return files | {
        "config.json": {
            "model_type": "gemma3",
            **{f"{name}_index": ids[mark] for name, mark in media.items()},
            "eos_token_id": [ids["<eos>"], ids["<end_of_turn>"]],
            "mm_tokens_per_image": 16,
            "text_config": parts.text_config("gemma3_text", 3, **text),
            "vision_config": parts.vit_config("siglip_vision_model", 32, 4, vision_use_head=False),
        },
        "chat_template.jinja": _TEMPLATE,
        "processor_config.json": {"image_seq_length": 16},
        "preprocessor_config.json": _pixels("Gemma3", 32, resample=2),
        parts.WEIGHTS: parts.vit("vision_tower.vision_model", 32, 4)
        | {"multi_modal_projector.mm_input_projection_weight": (VISION_WIDTH, WIDTH)}
        | parts.norm("multi_modal_projector.mm_soft_emb_norm", VISION_WIDTH)
        | parts.language("language_model.model", [parts.attention(32, head_norms=True)] * 3, NORMS),
    }


def paligemma():
    text = parts.text_config("gemma", head_dim=16, num_key_value_heads=1)
    return _paligemma(text, parts.language("language_model.model", [parts.attention(key_heads=1)] * 2))


def paligemma2():
    text = parts.text_config("gemma2", head_dim=32, query_pre_attn_scalar=48, sliding_window=20)
    text |= {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0}
    return _paligemma(text, parts.language("language_model.model", [parts.attention(32)] * 2, NORMS))


def _paligemma(text, language):
    files, ids = parts.tokenizer([*_MARKS.values(), "<image>"], **_MARKS)
    vision = parts.vit_config("siglip_vision_model", 16, 4, vision_use_head=False, projection_dim=WIDTH)
    return files | {
        "config.json": {
            "model_type": "paligemma",
            "image_token_index": ids["<image>"],
            "eos_token_id": ids["<eos>"],
            "hidden_size": WIDTH,
            "projection_dim": WIDTH,
            "text_config": text,
            "vision_config": vision,
        },
        "preprocessor_config.json": _pixels("Siglip", 16, resample=3, image_seq_length=16),
        parts.WEIGHTS: parts.vit("vision_tower.vision_model", 16, 4)
        | parts.linear("multi_modal_projector.linear", VISION_WIDTH, WIDTH)
        | language,
    }


def _pixels(kind, edge, **more):
    size = {"height": edge, "width": edge}
    return {"image_processor_type": f"{kind}ImageProcessor", "size": size} | parts.COLOURS | more
