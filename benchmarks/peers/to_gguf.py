"""SmolVLM or granite-docling as the two GGUF files that llama.cpp's server reads."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig


def convert(model: str, kind: str, folder: Path, splits: bool = False) -> tuple[Path, Path]:
    """`kind` is the type of the matrices: F32, F16, BF16 or Q8_0. `splits` cuts images into tiles."""
    source = (
        Path(model)
        if Path(model).is_dir()
        else Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    )
    config = AutoConfig.from_pretrained(source)
    if config.model_type not in ("idefics3", "smolvlm"):
        raise ValueError(
            f"only SmolVLM and Idefics3 are converted to GGUF here, and this is {config.model_type}"
        )
    tensors = {
        name: one.float().numpy()
        for file in source.glob("*.safetensors")
        for name, one in load_file(file).items()
    }
    language, vision = folder / "language.gguf", folder / "vision.gguf"
    _write(
        _language_header(language, config.text_config, source), _language(tensors, config.text_config), kind
    )
    header = _vision_header(vision, config)
    if splits:
        size = json.loads((source / "preprocessor_config.json").read_text())["size"]
        header.add_vision_preproc_image_size(size["longest_edge"])
    _write(header, _vision(tensors, config.vision_config), kind)
    return language, vision


def _language_header(path: Path, text: Any, source: Path) -> Any:
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer, "llama", text)
    writer.add_context_length(text.max_position_embeddings)
    writer.add_head_count_kv(text.num_key_value_heads)
    writer.add_rope_freq_base(text.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()} | added
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("granite-docling" if "<doctag>" in added.values() else "smollm")
    writer.add_token_list([tokens[number] for number in range(text.vocab_size)])
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if number in added else kinds.NORMAL for number in range(text.vocab_size)]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)
    return writer


def _vision_header(path: Path, config: Any) -> Any:
    writer, vision = gguf.GGUFWriter(path, "clip"), config.vision_config
    _add_shape(writer, "clip.vision", vision)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    return writer


def _add_shape(writer: Any, prefix: str, config: Any) -> None:
    writer.add_uint32(f"{prefix}.block_count", config.num_hidden_layers)
    writer.add_uint32(f"{prefix}.embedding_length", config.hidden_size)
    writer.add_uint32(f"{prefix}.feed_forward_length", config.intermediate_size)
    writer.add_uint32(f"{prefix}.attention.head_count", config.num_attention_heads)


def _language(tensors: dict[str, np.ndarray], text: Any) -> dict[str, np.ndarray]:
    own = {
        name.replace(".text_model", ""): one
        for name, one in tensors.items()
        if ".vision" not in name and ".connector" not in name
    }
    half = text.hidden_size // text.num_attention_heads // 2
    for name, matrix in own.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            own[name] = matrix.reshape(-1, 2, half, text.hidden_size).swapaxes(1, 2).reshape(matrix.shape)
    return _renamed(own, gguf.MODEL_ARCH.LLAMA, text)


def _vision(tensors: dict[str, np.ndarray], vision: Any) -> dict[str, np.ndarray]:
    own = {name: one for name, one in tensors.items() if ".vision" in name or ".connector" in name}
    return _renamed(own, gguf.MODEL_ARCH.MMPROJ, vision)


def _renamed(tensors: dict[str, np.ndarray], architecture: Any, config: Any) -> dict[str, np.ndarray]:
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    return {names.get_name(name, (".weight", ".bias")): one for name, one in tensors.items()}


def _write(writer: Any, tensors: dict[str, np.ndarray], kind: str) -> None:
    for name, tensor in tensors.items():
        own = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 and "position" not in name else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(tensor, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
