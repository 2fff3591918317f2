"""Finds a model's files: in a folder, in the download cache, or on the Hugging Face Hub."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.options import ModelOptions

_FILES = ["*.json", "*.jsonl", "*.safetensors", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
_OTHER_RUNTIMES = ["onnx/*", "original/*"]


def locate(model: str, revision: str | None) -> tuple[str, str | None, dict[str, Any]]:
    """Gives a model's lasting name, its commit and its config. No weights are fetched."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise VlmbatchError(f"The model {model} is a folder, which has no revision {revision}.")
        return os.path.abspath(folder), None, _read_config(folder / "config.json")
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise VlmbatchError(f"The model {model} is neither a folder nor a name like owner/model.")
    from huggingface_hub import hf_hub_download

    with _explained(model, revision):
        file = Path(hf_hub_download(model, "config.json", revision=revision))
    return model, file.parent.name, _read_config(file)


def folder_of(options: ModelOptions) -> Path:
    """Gives the folder of a resolved model. One that is whole in the cache needs no network."""
    model = str(options.model)
    if options.revision is None:
        return Path(model)
    from huggingface_hub import snapshot_download

    wanted: dict[str, Any] = {
        "revision": options.revision,
        "allow_patterns": _FILES,
        "ignore_patterns": _OTHER_RUNTIMES,
    }
    with suppress(OSError):
        if _is_whole(folder := Path(snapshot_download(model, local_files_only=True, **wanted))):
            return folder
    with _explained(model, options.revision):
        return Path(snapshot_download(model, **wanted))


def model_type_of(options: ModelOptions) -> str | None:
    """Reads the `model_type` of a resolved model."""
    return locate(str(options.model), options.revision)[2].get("model_type")


def _is_whole(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = (
        set(json.loads(index.read_bytes())["weight_map"].values())
        if index.exists()
        else ["model.safetensors"]
    )
    return all((folder / name).exists() for name in [*weights, "tokenizer.json", "preprocessor_config.json"])


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise VlmbatchError(
            f"{file.parent} is not a model: its config.json cannot be read ({cause})."
        ) from error


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """One sentence for each way that a download fails, and no progress bars or retries in a log."""
    from huggingface_hub import errors, utils

    is_silenced = not sys.stderr.isatty() and not utils.are_progress_bars_disabled("huggingface_hub")
    if is_silenced:
        utils.disable_progress_bars("huggingface_hub")
    retries = logging.getLogger("huggingface_hub.utils._http")
    level = retries.level
    if not logging.getLogger("vlmbatch").isEnabledFor(logging.DEBUG):
        retries.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.RevisionNotFoundError):
            reason = f"it has no revision {revision}"
        elif isinstance(cause, errors.GatedRepoError):
            reason = "it is gated, so accept its terms on the Hugging Face Hub and run `hf auth login`"
        elif getattr(getattr(cause, "response", None), "status_code", 0) in (401, 403, 404):
            reason = (
                "it is no folder, and the Hugging Face Hub has no such model or refuses it; check the name"
            )
        elif isinstance(error, errors.LocalEntryNotFoundError):
            reason = "it is not in the download cache, and the Hugging Face Hub cannot be reached"
        else:
            reason = describe(error)
        raise VlmbatchError(f"Could not download the model {model}: {reason}.") from error
    finally:
        retries.setLevel(level)
        if is_silenced:
            utils.enable_progress_bars("huggingface_hub")
