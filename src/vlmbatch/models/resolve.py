"""Turns the default model and every `auto` into fixed values, which a run can record."""

import os
from dataclasses import replace
from typing import Any

from vlmbatch.errors import VlmbatchError
from vlmbatch.models import encoders, hub
from vlmbatch.options import Detail, Device, Dtype, ModelOptions

GPU_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
_DEFAULTS = {  # by purpose: on a CPU, and on a GPU
    "generative": ("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", GPU_MODEL),
    "answering": ("HuggingFaceTB/SmolVLM-500M-Instruct", GPU_MODEL),
    "document": ("ibm-granite/granite-docling-258M",) * 2,
    "dual_encoder": ("google/siglip2-base-patch16-224",) * 2,
    "detector": ("google/owlvit-base-patch32",) * 2,
}
_SMALLEST_GPU_MODEL = "mlx-community/Qwen3-VL-2B-Instruct-4bit"
_GPU_MODEL_BYTES = {
    GPU_MODEL: 4_260_000_000,
    "mlx-community/Qwen3-VL-2B-Instruct-8bit": 2_650_000_000,
    _SMALLEST_GPU_MODEL: 1_790_000_000,
}
_LEAST_FOR_WORK = 1_000_000_000  # bytes, which hold three photos at medium detail
_MEASURED_IN_INT8 = ("idefics3", "smolvlm", "siglip", "owlvit")  # families whose quality is known to hold


def default_model(options: ModelOptions) -> str:
    from vlmbatch.models import devices

    is_gpu = devices.pick(options.device) == "gpu"
    model = _DEFAULTS[options.purpose][is_gpu]
    # A revision or an adapter is of one repository, so the free memory must not choose another.
    if model == GPU_MODEL and not (options.revision or options.adapter):
        room = devices.memory_limit(options.device, options.max_memory) - _LEAST_FOR_WORK
        widening = 2 if options.dtype == "float32" else 1
        fitting = [name for name, size in _GPU_MODEL_BYTES.items() if size * widening <= room]
        return [*fitting, _SMALLEST_GPU_MODEL][0]
    return model


def default_note(given: ModelOptions, resolved: ModelOptions) -> list[str]:
    if given.model is None and resolved.model != GPU_MODEL and resolved.model in _GPU_MODEL_BYTES:
        return [f"{GPU_MODEL} does not fit in memory, so the model is {resolved.model}."]
    return []


def resolve(options: ModelOptions) -> ModelOptions:
    model, revision, config = hub.locate(options.model or default_model(options), options.revision)
    adapter = options.adapter and os.path.abspath(os.path.expanduser(options.adapter))
    if adapter and not os.path.exists(adapter):
        raise VlmbatchError(f"The adapter {options.adapter} does not exist.")
    return settle(replace(options, model=model, revision=revision, adapter=adapter), config)


def settle(options: ModelOptions, config: dict[str, Any]) -> ModelOptions:
    if options.detail == "auto":
        options = options.inheriting(detail=usual_detail(options.device))
    return replace(options, dtype=_best_dtype(options.device, config)) if options.dtype == "auto" else options


def usual_detail(device: Device) -> Detail:
    from vlmbatch.models import devices

    return "medium" if devices.pick(device) == "gpu" else "low"


def _best_dtype(device: Device, config: dict[str, Any]) -> Dtype:
    from vlmbatch.models import devices

    if devices.pick(device) == "gpu":
        # float16 is more exact, and M1 and M2 only emulate bfloat16. But language models overflow it.
        is_saved_so = "float16" in (config.get("dtype"), config.get("torch_dtype"))
        return "float16" if is_saved_so or config.get("model_type") in encoders.CLASSES else "bfloat16"
    if not devices.is_tuned(device):
        return "float32"
    if config.get("model_type") in _MEASURED_IN_INT8 and devices.arithmetic("int8", device) == "int8":
        return "int8"
    return "bfloat16" if devices.arithmetic("bfloat16", device) == "bfloat16" else "float32"
