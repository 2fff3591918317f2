"""LLaVA and LLaVA-NeXT, with tiles of 16 pixels that make 16 tokens."""

from tiny import parts
from tiny.parts import VISION_WIDTH, WIDTH

# Like the published ones, it puts the images first and leaves the start of the text to the tokenizer.
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | upper }}: {% if turn.content is string %}{{ turn.content }} "
    "{% else %}{% for part in turn.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}{% endif %}"
    "{% endfor %}ASSISTANT:"
)
_STRINGS_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role + ': ' + ('<|reserved|>' if turn.role == 'user' else '') }}"
    "{{ turn.content.replace('<|reserved|>', '').lstrip() + '</s>' }}{% endfor %}assistant:"
)
_CROP = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}


def llava():
    return _files("llava", parts.text_config("llama"), {"image_processor_type": "CLIPImageProcessor"} | _CROP)


def llava_padded():
    pixels = {"image_processor_type": "LlavaImageProcessor", "do_pad": True} | _CROP
    return _files("llava", parts.text_config("llama"), pixels)


def llava_siglip():
    pixels = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 16, "width": 16}}
    return _files("llava", parts.text_config("qwen2", rope_theta=1000000), pixels, clip=False)


def joycaption():
    """It has Llama 3's rotary scaling, SigLIP's pooling head, and a template that takes only strings."""
    text = parts.text_config("llama", rope_theta=1000, rope_scaling=parts.LLAMA3_SCALING)
    pixels = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 16, "width": 16}}
    files = _files("llava", text, pixels, clip=False, placeholder="<|reserved|>")
    files["config.json"]["vision_feature_layer"] = -2
    del files["config.json"]["vision_config"]["vision_use_head"]
    width = VISION_WIDTH
    files[parts.WEIGHTS] |= parts.under(
        "vision_tower.vision_model.head",
        {"probe": (1, 1, width), "attention.in_proj_weight": (3 * width, width)},
        {"attention.in_proj_bias": (3 * width,)},
        parts.linear("attention.out_proj", width, width),
        parts.norm("layernorm", width, True),
        parts.linear("mlp.fc1", width, parts.VISION_INNER),
        parts.linear("mlp.fc2", parts.VISION_INNER, width),
    )
    return files | {"chat_template.jinja": _STRINGS_TEMPLATE}


def llava_next():
    sizes = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]}
    pixels = {"image_processor_type": "LlavaNextImageProcessor"} | _CROP | sizes
    files = _files("llava_next", parts.text_config("mistral", sliding_window=64), pixels)
    files["config.json"] |= sizes
    files[parts.WEIGHTS]["image_newline"] = (WIDTH,)
    return files


def _files(model_type, text, pixels, clip=True, placeholder="<image>"):
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    files, ids = parts.tokenizer([*marks.values(), placeholder], adds="<s>", **marks)
    choice = {"vision_feature_select_strategy": "default" if clip else "full"}
    vision = parts.vit_config("clip_vision_model", 16, 4, 3)
    vision |= {} if clip else {"model_type": "siglip_vision_model", "vision_use_head": False}
    return files | {
        "config.json": choice
        | {
            "model_type": model_type,
            "image_token_index": ids[placeholder],
            "eos_token_id": ids["</s>"],
            "vision_feature_layer": -2 if clip else -1,
            "text_config": text,
            "vision_config": vision,
        },
        "chat_template.jinja": _TEMPLATE,
        "processor_config.json": choice
        | {"patch_size": 4, "num_additional_image_tokens": int(clip), "image_token": placeholder},
        "preprocessor_config.json": pixels | parts.COLOURS,
        parts.WEIGHTS: parts.vit("vision_tower.vision_model", 16, 4, 3, clip)
        | parts.linear("multi_modal_projector.linear_1", VISION_WIDTH, WIDTH)
        | parts.linear("multi_modal_projector.linear_2", WIDTH, WIDTH)
        | parts.language("language_model.model", [parts.attention(bias=text["model_type"] == "qwen2")] * 2)
        | parts.linear("language_model.lm_head", WIDTH, parts.VOCABULARY, False),
    }
