"""Converts a model to OpenVINO in int8. It runs in OpenVINO's own environment.

    python -m benchmarks.peers.to_openvino MODEL FOLDER LAYERS PHOTO...

The photos calibrate the vision tower. LAYERS is `matmul` or `convolution`: without VNNI, OpenVINO's int8
matmul is no faster than float32, but the same layer as a 1x1 convolution is twice as fast.
"""

import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peers.open_vino import pixels_of  # first, as it turns telemetry off

# isort: split
import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as opset
import torch
import transformers
from torch import Tensor, nn


class SmoothedLinear(nn.Module):
    """A linear layer that notes its inputs' peaks. As a convolution it takes [1, channel, token, 1]."""

    def __init__(self, linear: nn.Linear, as_convolution: bool) -> None:
        super().__init__()
        self.linear, self.as_convolution = linear, as_convolution
        self.peaks = torch.zeros(linear.in_features)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            self.peaks = self.peaks.maximum(x.abs().amax((0, 2, 3) if self.as_convolution else (0, 1)))
        if self.as_convolution:
            return nn.functional.conv2d(x, self.linear.weight, self.linear.bias)
        return self.linear(x)


class TowerLayer(nn.Module):
    """A layer of SigLIP or CLIP with no mask, whose attention OpenVINO fuses into one float32 kernel."""

    def __init__(self, layer: Any, as_convolution: bool) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj, mlp.fc1, mlp.fc2
        self.linears = nn.ModuleList(SmoothedLinear(linear, as_convolution) for linear in linears)
        self.before, self.between, self.activation = layer.layer_norm1, layer.layer_norm2, mlp.activation_fn
        self.heads, self.as_convolution = attention.num_heads, as_convolution
        self.gains = torch.ones(mlp.fc2.in_features)
        self.in_tuple = type(layer).__name__.startswith("OwlViT")
        for linear in linears if as_convolution else ():
            linear.weight.data = linear.weight.data[:, :, None, None]

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Any:
        *qkv, out, up, down = self.linears
        normalised = self.enter(self.before(x))
        heads = [self.leave(one(normalised)).unflatten(2, (self.heads, -1)).transpose(1, 2) for one in qkv]
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = x + self.leave(out(self.enter(attended)))
        gains = self.gains[None, :, None, None] if self.as_convolution else self.gains
        x = x + self.leave(down(self.activation(up(self.enter(self.between(x)))) * gains))
        return (x,) if self.in_tuple else x

    def enter(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1).permute(0, 3, 1, 2) if self.as_convolution else x

    def leave(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).squeeze(1) if self.as_convolution else x

    def smooth(self) -> None:
        """Moves half of each input channel's range into the weights, as SmoothQuant does."""
        q, k, v, out, up, down = self.linears
        for readers, makers in [
            ((q, k, v), (self.before.weight, self.before.bias)),
            ((out,), (v.linear.weight, v.linear.bias)),
            ((up,), (self.between.weight, self.between.bias)),
            ((down,), (self.gains,)),
        ]:
            weights = [reader.linear.weight.flatten(1) for reader in readers]
            ratios = (readers[0].peaks / torch.cat(weights).abs().amax(0)).sqrt().clamp(1e-3, 1e3)
            for weight in weights:
                weight *= ratios
            for maker in makers:
                maker.view(len(ratios), -1).div_(ratios[:, None])


class Tower(nn.Module):
    """All that is computed for each photo, apart from a language model. Texts are encoded only once."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.kind = network, network.config.model_type

    def forward(self, pixels: Tensor) -> Any:
        network = self.network
        if self.kind == "siglip":
            return network.get_image_features(pixels)
        if self.kind == "owlvit":
            grid = network.image_embedder(pixels)[0]
            patches, head = grid.flatten(1, 2), network.class_head
            scales = head.elu(head.logit_scale(patches)) + 1
            return (
                head.dense0(patches),
                head.logit_shift(patches),
                scales,
                network.box_predictor(patches, grid),
            )
        vision = network.model.vision_model  # SmolVLM, on one whole tile
        x = vision.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        x = x + vision.embeddings.position_embedding.weight
        for layer in vision.encoder.layers:
            x = layer(x)
        return network.model.connector(vision.post_layernorm(x))


def convert_tower(model: str, file: Path, as_convolution: bool, photos: list[str]) -> None:
    config = transformers.AutoConfig.from_pretrained(model)
    loader = {"siglip": transformers.AutoModel, "owlvit": transformers.OwlViTForObjectDetection}.get(
        config.model_type, transformers.AutoModelForImageTextToText
    )
    tower = Tower(loader.from_pretrained(model, dtype=torch.float32)).eval().requires_grad_(False)
    layers = next(one for name, one in tower.named_modules() if name.endswith("vision_model.encoder.layers"))
    for number, layer in enumerate(layers):
        layers[number] = TowerLayer(layer, as_convolution)
    samples = [pixels_of(photo, config.model_type, config.vision_config.image_size) for photo in photos]
    for sample in samples:
        tower(torch.from_numpy(sample))
    for layer in layers:
        layer.smooth()
    floats = ov.convert_model(tower, example_input=torch.from_numpy(samples[0]), input=list(samples[0].shape))
    # Only the layers' own matrices go to int8: the rest is small, or has a faster float32 kernel.
    others = [
        node.get_friendly_name()
        for node in floats.get_ops()
        if ".linears." not in node.get_friendly_name()
        or node.get_type_name() not in ("Convolution", "MatMul")
    ]
    rounded = nncf.quantize(
        floats,
        nncf.Dataset(samples),
        subset_size=len(samples),
        preset=nncf.QuantizationPreset.MIXED,
        ignored_scope=nncf.IgnoredScope(names=others, validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE,  # 7-bit weights, or AVX2's sums of pairs saturate
            disable_bias_correction=True,
        ),
    )
    ov.save_model(rounded, file, compress_to_fp16=False)


def convert_language_model(model: str, folder: Path) -> None:
    """Exports SmolVLM's decoder with optimum, which keeps its keys and values inside the model."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", model]
        command += ["--task", "image-text-to-text", "--weight-format", "fp32", "--disable-convert-tokenizer"]
        subprocess.run([*command, scratch], check=True)
        core, exported = ov.Core(), Path(scratch)
        words = json.loads((exported / "config.json").read_text())["text_config"]["vocab_size"]
        table = core.compile_model(exported / "openvino_text_embeddings_model.xml", "CPU")
        np.save(folder / "embeddings.npy", table(np.arange(words)[None])[0][0])
        language = core.read_model(exported / "openvino_language_model.xml")
        # Only the last token's logits are needed.
        hidden = language.output(0).get_node().input_value(0).get_node().input(0)
        hidden.replace_source_output(opset.gather(hidden.get_source_output(), np.array([-1]), 1).output(0))
        language.validate_nodes_and_infer_types()
        language = nncf.compress_weights(language, mode=nncf.CompressWeightsMode.INT8_SYM)
        ov.save_model(language, folder / "language.xml", compress_to_fp16=False)


def main() -> None:
    nncf.set_log_level(logging.WARNING)
    model, folder, layers, *photos = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    is_generative = transformers.AutoConfig.from_pretrained(model).model_type in ("smolvlm", "idefics3")
    if is_generative and not Path(folder, "language.xml").exists():
        convert_language_model(model, Path(folder))
    convert_tower(model, Path(folder, f"{layers}.xml"), layers == "convolution", photos)


if __name__ == "__main__":
    main()
