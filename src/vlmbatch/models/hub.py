"""Finds and identifies a model's files: in a folder, in the download cache, or on the Hugging Face Hub."""

import hashlib
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmbatch.cache import source_digest
from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.options import ModelOptions

if TYPE_CHECKING:
    import mlx.nn as nn

_WANTED: dict[str, Any] = {
    "allow_patterns": [
        f"*.{end}" for end in ("json", "jsonl", "safetensors", "py", "model", "tiktoken", "txt", "jinja")
    ],
    "ignore_patterns": ["onnx/*", "original/*"],  # for other runtimes
}
_LOG_SECONDS = 15.0
_log = logging.getLogger("vlmbatch")


def locate(model: str, revision: str | None) -> tuple[str, str | None, dict[str, Any]]:
    """Gives a model's lasting name, its commit and its config. Weights are fetched only to upgrade it."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise VlmbatchError(f"The model {model} is a folder, which has no revision {revision}.")
        return os.path.abspath(folder), None, read_config(folder)
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise VlmbatchError(f"The model {model} is neither a folder nor a name like owner/model.")
    folder = _snapshot(model, revision)
    return model, folder.name, read_config(folder)


def folder_of(options: ModelOptions) -> Path:
    """Gives the folder of a resolved model. One that is whole in the cache needs no network."""
    model = str(options.model)
    return Path(model) if options.revision is None else _download(model, options.revision)


def file_stamps(*places: str | Path | None) -> list[tuple[str, int, int, int]]:
    """Identifies files, and those in folders, without reading them. No copy can keep a change time."""
    paths = [Path(place) for place in places if place]
    files = [file for path in paths for file in ([path] if path.is_file() else sorted(path.glob("*.*")))]
    statuses = [(str(file), file.stat()) for file in files if file.is_file()]
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]


def weights_identity(folder: Path, adapter: str | None = None) -> str:
    """Digests all that loaded weights depend on: their files, and the code that reads them.

    Call it before the files are opened, so that a change while they load cannot go unnoticed.
    """
    libraries = [version(name) for name in ("mlx", "mlx-vlm", "numpy", "tokenizers", "transformers")]
    facts = file_stamps(folder, adapter), libraries, source_digest(Path(__file__).parent)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def set_cache_keys(model: "nn.Module", identity: str) -> None:
    """Lets the tuned kernels cache each layer's packed matrix. The matrices must not change afterwards."""
    for name, module in model.named_modules():
        module.cache_key = f"{identity} {name}"


def _snapshot(model: str, revision: str | None) -> Path:
    """Asks the Hub for a revision's folder. If the Hub or an upgrade fails, a cached revision stands in."""
    from huggingface_hub import errors, hf_hub_download

    cached = _cached_snapshot(model, revision)  # first, as asking the Hub moves the cache's references
    try:
        with _explained(model, revision):
            file = hf_hub_download(model, "config.json", revision=revision, tqdm_class=_progress_class(model))
        folder = Path(file).parent
        return _download(model, folder.name) if cached and folder.name != cached.name else folder
    except VlmbatchError as error:
        if not cached or isinstance(error.__cause__, errors.RevisionNotFoundError):
            raise
        _log.warning("%s Using revision %s from the download cache.", error, cached.name[:7])
        return cached


def _cached_snapshot(model: str, revision: str | None) -> Path | None:
    """Finds a revision that needs no download. For the main branch, an earlier one will do."""
    repository = _repository(model)
    commits = {
        str(file.relative_to(repository / "refs")): file.read_text().strip()
        for file in repository.glob("refs/**/*")
        if file.is_file()
    }
    named = revision or "main"
    choices = [repository / "snapshots" / commits.pop(named, named)]
    if named == "main":
        earlier = [folder for folder in repository.glob("snapshots/*") if folder.name not in commits.values()]
        choices += sorted(earlier, key=os.path.getmtime, reverse=True)
    return next((folder for folder in choices if _is_whole(model, folder)), None)


def _repository(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / "--".join(["models", *model.split("/")])


def _download(model: str, commit: str) -> Path:
    if _is_whole(model, folder := _repository(model) / "snapshots" / commit):
        return folder
    from huggingface_hub import HfApi, constants, snapshot_download

    _log.info("Downloading %s.", model)
    with _explained(model, commit):
        if not constants.HF_HUB_OFFLINE:  # `snapshot_download` hides this failure, and gives what is cached
            next(iter(HfApi().list_repo_tree(model, revision=commit)), None)
        return Path(snapshot_download(model, revision=commit, tqdm_class=_progress_class(model), **_WANTED))


def model_type_of(options: ModelOptions) -> str | None:
    """Reads the `model_type` of a resolved model."""
    return locate(str(options.model), options.revision)[2].get("model_type")


def _is_whole(model: str, folder: Path) -> bool:
    from huggingface_hub import errors, get_cached_repo_tree
    from huggingface_hub.utils import filter_repo_objects

    if not (folder / "config.json").exists():
        return False
    try:
        listed = [file.path for file in get_cached_repo_tree(model, revision=folder.name)]
        return all((folder / name).exists() for name in filter_repo_objects(listed, **_WANTED))
    except errors.CachedRepoTreeNotFoundError:  # another program fetched it, file by file
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
        patterns = ["tokenizer*", "*processor_config.json", *(set(shards) or ["model.safetensors"])]
        return all(any(file.exists() for file in folder.glob(pattern)) for pattern in patterns)


def _progress_class(model: str) -> Any:
    """Reduces the Hub library's bars to one for all bytes on a terminal, and to plain lines in a log."""
    from huggingface_hub.utils import tqdm

    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    class DownloadProgress(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            self._is_total = settings.get("name") == "huggingface_hub.snapshot_download"
            self._done, self._logged = 0.0, time.monotonic()
            is_shown = self._is_total and is_terminal and _log.level <= logging.INFO
            settings |= {"disable": not is_shown, "desc": model, "bar_format": None, "leave": False}
            super().__init__(*arguments, **settings)

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self._done += n or 0
            if self._is_total and not is_terminal and time.monotonic() - self._logged >= _LOG_SECONDS:
                self._logged = time.monotonic()
                _log.info("Downloaded %.2f of %.2f GB.", self._done / 1e9, self.total / 1e9)

        def set_description(self, *_: Any, **__: Any) -> None:
            """Keeps the model's name."""

        set_postfix_str = set_description

    return DownloadProgress


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(folder, "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise VlmbatchError(f"{folder} is not a model: its config.json cannot be read ({cause}).") from error


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Gives one sentence for each way that a download fails, and for each wait that the Hub asks for."""
    retries, notices = logging.getLogger("huggingface_hub.utils._http"), _WaitNotices()
    level = retries.level
    retries.setLevel(min(retries.getEffectiveLevel(), logging.WARNING))
    retries.addFilter(notices)
    try:
        yield
    except Exception as error:
        raise VlmbatchError(f"Could not download the model {model}: {_reason(error, revision)}.") from error
    finally:
        retries.removeFilter(notices)
        retries.setLevel(level)


class _WaitNotices(logging.Filter):
    """Turns the Hub library's two log lines for a retry, the status and the wait, into one of ours."""

    _status: int | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if answer := re.match(r"HTTP Error (\d+)", message):
            self._status = int(answer[1])
        elif self._status and (wait := re.search(r"(?:Waiting|Retrying in) (\d+)", message)):
            _log.warning("The Hugging Face Hub %s. Trying again in %s s.", _answer(self._status), wait[1])
            self._status = None
        return _log.isEnabledFor(logging.DEBUG)


def _reason(error: Exception, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
    cause = error.__cause__ if is_uncached else error
    response: Any = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    if status == 401 and "authorization" in response.request.headers:
        if os.environ.get("HF_TOKEN"):
            return "the Hugging Face Hub refuses the token in HF_TOKEN; renew it, or unset it"
        return "the Hugging Face Hub refuses your saved token; run `hf auth login` or `hf auth logout`"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated, so accept its terms on the Hugging Face Hub and run `hf auth login`"
    if status in (401, 403, 404):
        return "it is no folder, and the Hugging Face Hub has no such model or refuses it; check the name"
    if status:
        advice = ", or run `hf auth login` for a higher limit" if status == 429 else ""
        return f"the Hugging Face Hub {_answer(status)}; try again later{advice}"
    if is_uncached:
        why = (
            "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hugging Face Hub cannot be reached"
        )
        return f"it is not in the download cache, and {why}"
    return describe(error)


def _answer(status: int) -> str:
    return "limits the rate of requests (429)" if status == 429 else f"answers with the error {status}"
