"""Reports what this machine or a server offers, and what would make it faster, even if MLX is broken."""

import os
import platform
import shutil
import sys
from contextlib import closing
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from vlmbatch import machine
from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.options import ModelOptions
from vlmbatch.options.servers import shown

_PACKAGES = ("vlmbatch", "mlx", "mlx-vlm", "transformers")
_EXTRAS = {"ray": "ray", "cloud": "s3fs"}  # and a package that each brings
_CUDA_BUILDS = ("mlx-cuda", "mlx-cuda-12", "mlx-cuda-13")


@dataclass
class Diagnosis:
    facts: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # that stop every run
    advice: list[str] = field(default_factory=list)


def diagnose() -> Diagnosis:
    found = Diagnosis()
    found.facts.update(
        versions=", ".join(f"{name} {_version(name) or 'missing'}" for name in _PACKAGES),
        system=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        cores=machine.cores(),
        memory=f"{_gigabytes(machine.memory_limit())} available",
        extras=", ".join(extra for extra, package in _EXTRAS.items() if _version(package)) or "none",
    )
    try:
        _examine_device(found)
    except Exception as error:
        found.faults.append(f"MLX or the CPU kernels do not work: {describe(error)}. Install vlmbatch anew.")
    _advise_on_hardware(found)
    _examine_cache(found)
    return found


def diagnose_server(options: ModelOptions) -> Diagnosis:
    """It is sent only pictures of a plain colour."""
    from vlmbatch.server.prompter import ServerPrompter
    from vlmbatch.server.service import ServerService

    found = Diagnosis({"server": shown(options.server or "")})
    found.facts["key"] = "set" if os.environ.get(options.key_variable) else "not set"
    try:
        with closing(ServerService(options, is_patient=False)) as service:
            client = service.client
    except VlmbatchError as error:
        found.faults.append(str(error))
        return found
    found.facts["models"] = sorted(client.models or ())
    if options.model is None:
        found.advice.append("Add -m NAME to see what a model can do.")
        return found
    dialect = client.dialect
    abilities = {
        "pictures": True,
        "schemas": dialect.follows_schemas,
        "log_probabilities": dialect.alternatives is not None,
        "thinking": dialect.thinks,
        "boxes": ServerPrompter(options.model, "low").box_convention is not None,
    }
    found.facts["model"] = options.model + (f", served by {client.stand_in}" if client.stand_in else "")
    found.facts.update({name: "yes" if has else "no" for name, has in abilities.items()})
    found.advice += client.remarks()
    return found


def check(found: Diagnosis, options: ModelOptions) -> None:
    """Adds the self-check's verdict and a short timing, in place of what a bug report should not hold."""
    del found.facts["model_cache"], found.facts["cached_models"]
    if found.faults:
        return
    from vlmbatch.models import loading, timing
    from vlmbatch.models.prompter import Preprocessor, Prompter
    from vlmbatch.models.selfcheck import Verdict

    def run_check() -> tuple[ModelOptions, Preprocessor, Verdict | None]:
        with loading.load(options, check=True) as loaded:
            return loaded.options, loaded.prompter, loaded.verdict

    options, model, verdict = timing.on_own_thread(run_check)
    assert verdict
    outcome = "FAILED" if not verdict.agrees else "passed" if verdict.reference else "skipped"
    found.facts["model"] = f"{options.model} ({model.model_type}), {options.dtype}"
    found.facts["self_check"] = f"{outcome}; it {verdict.finding}"
    if not verdict.agrees:
        found.faults.append("The batched pass gives wrong results here. Please report it, with these lines.")
    elif isinstance(model, Prompter):
        found.facts["speed"] = timing.comparison(options)


def _examine_device(found: Diagnosis) -> None:
    import mlx.core as mx

    from vlmbatch.models import devices, resolve

    is_gpu = devices.has_gpu()
    if is_gpu:
        usable = _gigabytes(devices.free_memory("gpu", None))
        found.facts["device"] = f"{devices.describe_device('gpu')}, {usable} usable"
        found.facts["kernels"] = f"MLX's own, on {'Metal' if mx.metal.is_available() else 'CUDA'}"
    elif devices.is_tuned("cpu"):
        from vlmbatch.kernels.matmul import is_fast
        from vlmbatch.kernels.target import host

        fast = ", ".join(filter(is_fast, ("float32", "bfloat16", "int8")))
        found.facts.update(device="CPU", kernels=f"tuned ({host().describe()}), fast in {fast}")
    else:
        found.facts.update(device="CPU", kernels="MLX's own")
        if sys.platform == "linux":
            found.advice.append("Unset VLMBATCH_KERNELS: on Linux, MLX's own CPU kernels are far slower.")
    model = resolve.default_model(ModelOptions())
    family = "qwen3_vl" if is_gpu else "smolvlm"
    defaults = resolve.settle(ModelOptions(), {"model_type": family})
    found.facts["defaults"] = f"{model}, {defaults.dtype}, {defaults.detail} detail"


def _advise_on_hardware(found: Diagnosis) -> None:
    is_on_gpu = found.facts.get("device", "").startswith("GPU")
    if not is_on_gpu and machine.has_nvidia_driver():
        found.advice.append(f"An NVIDIA driver is here, but MLX uses no GPU. {_cuda_step()}")
    if sys.platform == "darwin" and platform.machine() != "arm64":
        found.advice.append("This Python is built for Intel. MLX needs an arm64 Python, on Apple silicon.")
    if "OMP_NUM_THREADS" in os.environ and not is_on_gpu and machine.cores() < (os.cpu_count() or 1):
        found.advice.append(
            f"OMP_NUM_THREADS holds the kernels to {machine.cores()} of {os.cpu_count()} cores."
        )


def _cuda_step() -> str:
    if build := next(filter(_version, _CUDA_BUILDS), None):
        return (
            "Its CPU and CUDA builds write the same library, so put the CUDA one on top: "
            f"`pip install --force-reinstall --no-deps {build}=={_version(build)}`."
        )
    return f"Install its CUDA build, as the `cuda` extra does: `pip install 'mlx[cuda]=={_version('mlx')}'`."


def _examine_cache(found: Diagnosis) -> None:
    from huggingface_hub import constants, scan_cache_dir

    folder = Path(constants.HF_HUB_CACHE)
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    found.facts["model_cache"] = f"{folder}, {_gigabytes(shutil.disk_usage(nearest).free)} free"
    try:
        repos = scan_cache_dir(folder).repos if folder.is_dir() else ()
    except OSError as error:
        found.advice.append(f"The model cache cannot be read: {describe(error)}.")
        repos = ()
    found.facts["cached_models"] = sorted(
        f"{repo.repo_id} ({_gigabytes(repo.size_on_disk)})" for repo in repos if repo.repo_type == "model"
    )
    if not os.access(nearest, os.W_OK):
        found.advice.append(
            "No model can be downloaded into that cache; set HF_HOME to a folder of your own."
        )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
