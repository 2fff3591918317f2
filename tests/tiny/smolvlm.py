"""SmolVLM2 and Idefics3, with tiles of 32 pixels that make 16 tokens."""

from tiny import parts

_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% if turn.content is string %} {{ turn.content }}{% else %}"
    "{% if turn.content[0].type != 'image' %} {% endif %}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '<end_of_utterance>\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def smolvlm(model_type="smolvlm", name="SmolVLM"):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<|im_start|>", "<|im_end|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
    files, ids = parts.tokenizer(
        [*marks, "<image>", *places],
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    return files | {
        "config.json": {
            "model_type": model_type,
            "image_token_id": ids["<image>"],
            "pad_token_id": ids["<|im_end|>"],
            "scale_factor": 2,
            "tie_word_embeddings": False,
            "text_config": parts.text_config("llama", rope_theta=100000),
            "vision_config": parts.vit_config("idefics3" if name == "Idefics3" else "smolvlm_vision", 32, 4),
        },
        "generation_config.json": {"eos_token_id": ids["<end_of_utterance>"]},
        "chat_template.jinja": _TEMPLATE,
        "processor_config.json": {"processor_class": f"{name}Processor", "image_seq_len": 16},
        "preprocessor_config.json": {
            "image_processor_type": f"{name}ImageProcessor",
            "processor_class": f"{name}Processor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "max_image_size": {"longest_edge": 32},
            "size": {"longest_edge": 128},
            "resample": 1,
            "video_sampling": {"video_size": {"longest_edge": 32}},
        },
        parts.WEIGHTS: parts.vit("model.vision_model", 32, 4)
        | parts.linear("model.connector.modality_projection.proj", 4 * parts.VISION_WIDTH, parts.WIDTH, False)
        | parts.language("model.text_model", [parts.attention()] * 2)
        | parts.linear("lm_head", parts.WIDTH, parts.VOCABULARY, False),
    }


def idefics3():
    files = smolvlm("idefics3", "Idefics3")
    # As in the 8B model, which is built on Llama 3.1.
    files["config.json"]["text_config"]["rope_scaling"] = parts.LLAMA3_SCALING
    return files
