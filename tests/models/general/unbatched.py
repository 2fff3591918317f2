"""Tiny checkpoints with random weights, for the tests of the general path. Each is there for one trait."""

import copy

import numpy as np
from mlx.utils import tree_flatten
from tiny import parts

NAMES = ("florence2", "gemma4", "qwen3_vl_moe", "mllama", "bunny")


def build(name, folder, edit=None):
    from mlx_vlm import utils

    files = globals()[name]()
    if edit:
        edit(files)
    config = copy.deepcopy({"text_config": {}, "audio_config": {}} | files["config.json"])
    family, _ = utils.get_model_and_args(config)
    settings = family.ModelConfig.from_dict(config)
    model = family.Model(utils.update_module_configs(settings, family, config, ["text", "vision", "audio"]))
    weights = {key: one.shape or np.array(one) for key, one in tree_flatten(model.parameters())}
    return parts.write(folder, files | {parts.WEIGHTS: weights}, seed=0)


def _template(opening, closing, **marks):
    content = "".join(f"{{% if part.type == '{kind}' %}}{mark}{{% endif %}}" for kind, mark in marks.items())
    return (
        f"{{% for turn in messages %}}{opening}{{{{ turn.role + ': ' }}}}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{content}{{{{ part.text or '' }}}}{{% endfor %}}{{% endif %}}{closing}{{% endfor %}}"
        f"{opening}assistant:"
    )


def florence2():
    """An encoder and a decoder, with no chat template, and a tower of convolutions and windows."""
    marks = ["<s>", "</s>", "<pad>", "<image>", "<loc_0>"]
    files, ids = parts.tokenizer(marks, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    text = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return files | {
        "config.json": {
            "model_type": "florence2",
            "image_token_id": ids["<image>"],
            "eos_token_id": ids["</s>"],
            "text_config": text
            | {
                "model_type": "bart",
                "d_model": parts.WIDTH,
                "vocab_size": parts.VOCABULARY,
                "decoder_start_token_id": ids["</s>"],
            },
            "vision_config": {
                "depths": [1, 1],
                "dim_embed": [16, 32],
                "num_heads": [2, 2],
                "num_groups": [2, 2],
                "window_size": 3,
                "patch_size": [7, 3],
                "patch_stride": [4, 2],
                "patch_padding": [3, 1],
                "patch_prenorm": [False, True],
            },
        },
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "do_center_crop": False,
            "size": {"height": 64, "width": 64},
            "image_seq_length": 65,
        },
    }


def gemma4():
    """Hears and takes video. It has sliding windows, shared keys, and inputs for each layer."""
    marks = {"bos": "<bos>", "eos": "<turn|>", "pad": "<pad>"}
    media = {"image": "<|image|>", "audio": "<|audio|>", "video": "<|video|>"}
    media |= {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>"}
    files, ids = parts.tokenizer(
        [*marks.values(), *media.values(), "<|turn>"],
        extra_special_tokens={f"{name}_token": mark for name, mark in media.items()},
        **{f"{name}_token": mark for name, mark in marks.items()},
    )
    text = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24, "sliding_window_pattern": 2}
    text |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "tie_word_embeddings": True}
    text |= {"vocab_size_per_layer_input": parts.VOCABULARY}
    pictures = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}
    return files | {
        "config.json": {
            "model_type": "gemma4",
            "eos_token_id": [ids["<turn|>"]],
            **{f"{name}_token_id": ids[mark] for name, mark in media.items()},
            "text_config": parts.text_config("gemma4_text", 4, **text),
            "vision_config": parts.vit_config("gemma4_vision", 0, 4, 1, num_key_value_heads=2, head_dim=16)
            | {"position_embedding_size": 64, "pooling_kernel_size": 2, "default_output_length": 70},
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "subsampling_conv_channels": [8, 4],
                "output_proj_dims": 32,
            },
        },
        "chat_template.jinja": "<bos>"
        + _template("<|turn>", "<turn|>", **{kind: media[kind] for kind in ("image", "audio", "video")}),
        "processor_config.json": {"image_processor": pictures, "video_processor": pictures},
    }


def qwen3_vl_moe():
    """Experts, images of any size, and rotary offsets that the model keeps on itself between steps."""
    media = {name: f"<|{name}_pad|>" for name in ("image", "video")}
    media |= {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
    files, ids = parts.tokenizer(["<|im_start|>", "<|im_end|>", *media.values()], eos_token="<|im_end|>")
    text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
    text |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "rope_theta": 10000}
    text |= {"rope_scaling": {"type": "default", "mrope_section": [4, 2, 2]}}
    pictures = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    pictures["size"] = {"shortest_edge": 64 * 64, "longest_edge": 2048 * 2048}
    places = {kind: f"<|vision_start|>{media[kind]}<|vision_end|>" for kind in ("image", "video")}
    return files | {
        "config.json": {
            "model_type": "qwen3_vl_moe",
            "eos_token_id": [ids["<|im_end|>"]],
            **{f"{name}_token_id": ids[mark] for name, mark in media.items()},
            "text_config": parts.text_config("qwen3_vl_moe_text", **text),
            "vision_config": parts.vit_config("qwen3_vl_moe", 0, 16, depth=2, num_heads=2)
            | {
                "out_hidden_size": parts.WIDTH,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [0],
            },
        },
        "chat_template.jinja": _template("<|im_start|>", "<|im_end|>", **places),
        "preprocessor_config.json": pictures,
        "video_preprocessor_config.json": pictures,
    }


def mllama():
    """The image never enters the prompt: some layers attend across to it."""
    marks = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|image|>", "<|python_tag|>"]
    files, ids = parts.tokenizer(marks, bos_token=marks[0], eos_token=marks[1], pad_token=marks[1])
    vision = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    return files | {
        "config.json": {
            "model_type": "mllama",
            "image_token_index": ids["<|image|>"],
            "eos_token_id": [ids["<|eot_id|>"]],
            "text_config": parts.text_config("mllama_text_model", 3, cross_attention_layers=[1]),
            "vision_config": parts.vit_config("mllama_vision_model", 16, 4, **vision),
        },
        "chat_template.jinja": _template("<|start_header_id|>", "<|eot_id|>", image="<|image|>"),
        "preprocessor_config.json": {
            "image_processor_type": "MllamaImageProcessor",
            "size": {"height": 16, "width": 16},
        },
    }


def bunny():
    """A tokenizer for a processor, and one negative id that becomes 729 embeddings."""
    files, ids = parts.tokenizer(["<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>")
    vision = parts.vit_config("siglip_vision_model", 384, 14, 1, hidden_size=16, num_attention_heads=1)
    more = {"auto_map": {}, "mm_hidden_size": 16, "eos_token_id": ids["<|im_end|>"], "vision_config": vision}
    return files | {
        "config.json": parts.text_config("llava-qwen2", 1, num_attention_heads=2, **more),
        "chat_template.jinja": _template("<|im_start|>", "<|im_end|>"),
    }
