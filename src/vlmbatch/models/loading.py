"""Builds an engine from options. It runs on the engine's thread, and tests replace it to fake a model."""

import gc
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

import mlx.core as mx

from vlmbatch import machine
from vlmbatch.engine.engine import Engine
from vlmbatch.engine.features import DiskCache
from vlmbatch.engine.plan import make_plan
from vlmbatch.engine.runner import Runner
from vlmbatch.errors import UsageError, VlmbatchError, describe, option_name
from vlmbatch.kernels import cache
from vlmbatch.models import devices, encoders, hub
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.families import family_of
from vlmbatch.models.families.smolvlm import SmolVlm, SmolVlm2
from vlmbatch.models.family import Family
from vlmbatch.models.ops import Ops
from vlmbatch.models.outline import MatrixNotCachedError, outline_of, restore
from vlmbatch.models.packed import PackedRunner
from vlmbatch.models.prompter import Preprocessor, Prompter
from vlmbatch.models.resolve import resolve, settle
from vlmbatch.options import ModelOptions

_LEAST_FREE = 128 << 20
_TIGHT_FOR_A_CORE = 1 << 30


@dataclass(frozen=True)
class Loaded:
    options: ModelOptions  # resolved: the model is named, and nothing is `auto`
    engine: Engine
    prompter: Preprocessor
    notes: list[str]  # for the user


@contextmanager
def load(options: ModelOptions, borrowed: Checkpoint | None = None) -> Iterator[Loaded]:
    """Resolves `options` and loads their model, unless the caller has lent one with `Checkpoint.borrow`."""
    options = settle(options, vars(borrowed.model.config)) if borrowed else resolve(options)
    is_gpu, notes = devices.pick(options.device) == "gpu", []
    arithmetic = devices.arithmetic(options.dtype, options.device)
    if arithmetic != options.dtype:
        notes.append(f"This device has no fast {options.dtype}, so the arithmetic is {arithmetic}.")
    with ExitStack() as stack:
        stack.callback(mx.clear_streams)  # or the thread's own clean-up may abort an exiting interpreter
        if not is_gpu and devices.has_gpu():
            stack.enter_context(mx.stream(mx.cpu))
        stack.callback(mx.clear_cache)
        # With no cache, the weights that the kernels have repacked go back to the system at once.
        stack.callback(mx.set_cache_limit, mx.set_cache_limit(0))
        if not borrowed and hub.model_type_of(options) in encoders.CLASSES:
            prompter, runner = _build_encoder(options, arithmetic)
        elif not borrowed and devices.is_tuned(options.device):
            prompter, runner = _build_with_cache(options, arithmetic, notes)
        else:
            checkpoint = _adapted(borrowed or Checkpoint.load(options), options)
            prompter, runner = _build(checkpoint, options, arithmetic, notes)
            del checkpoint  # or its processor and unused weights would stay for the whole run
        gc.collect()
        machine.return_free_memory()
        free = devices.free_memory(options.device, options.max_memory)
        if free < (least := _LEAST_FREE + runner.costs.tile):
            short = f"{(least - free) / 1e9:.2f} GB"
            raise VlmbatchError(
                f"The model {options.model} needs at least {short} more memory than it may use."
            )
        if options.max_memory or free < _TIGHT_FOR_A_CORE * machine.cores():
            machine.return_large_blocks_at_once()
        mx.set_cache_limit(min(free // 10, 4 << 30))
        plan = make_plan(runner.costs, free, options.batch_size, None if is_gpu else machine.cores())
        disk = None
        if options.cache:
            identity = _identity(options, arithmetic, borrowed)
            disk = stack.enter_context(closing(DiskCache(options.cache, options.cache_bytes, identity)))
        yield Loaded(options, Engine(runner, plan, disk), prompter, notes)


def _build_with_cache(options: ModelOptions, arithmetic: str, notes: list[str]) -> tuple[Prompter, Runner]:
    """Starts from what an earlier run left in the cache folder, or else leaves it for the next run."""
    folder = hub.folder_of(options)
    identity = hub.weights_identity(folder, options.adapter)
    key = "outline", identity, options.trust_remote_code
    if outline := cache.read("weights", key):
        outlined = Checkpoint(*restore(outline), folder)
        if _is_outlined(family_of(outlined.model_type)):
            with suppress(MatrixNotCachedError):
                return _build(outlined, options, arithmetic, notes)
    checkpoint = _adapted(Checkpoint.load(options), options)
    family = family_of(checkpoint.model_type)
    # Another package's family may change the weights, and may itself change unnoticed.
    if family is None or family.__module__.startswith("vlmbatch."):
        hub.set_cache_keys(checkpoint.model, identity)
    if family and _is_outlined(family) and family.can_batch(checkpoint) and (made := outline_of(checkpoint)):
        cache.write("weights", key, made)
    return _build(checkpoint, options, arithmetic, notes)


def _is_outlined(family: type[Family] | None) -> bool:
    return family in (SmolVlm, SmolVlm2)  # the others use more of their processors than an outline has


def _adapted(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    from vlmbatch.models.adapters import fuse_adapters

    fuse_adapters(checkpoint.model, options.adapter)
    return checkpoint


def _build(
    checkpoint: Checkpoint, options: ModelOptions, arithmetic: str, notes: list[str]
) -> tuple[Prompter, Runner]:
    is_tuned = devices.is_tuned(options.device)
    if not is_tuned:
        checkpoint.model.set_dtype(getattr(mx, arithmetic))
    family = family_of(checkpoint.model_type)
    if family is None or not family.can_batch(checkpoint):
        from vlmbatch.models.general.runner import open_general

        notes.append(
            f"This model ({checkpoint.model_type}) is not batched: its rows run one by one, more slowly."
        )
        return open_general(checkpoint, options, arithmetic if is_tuned else None)
    prompter = family(checkpoint, options)
    model, checkpoint.model = checkpoint.model, None
    if not is_tuned:
        mx.eval(model.parameters())
    return prompter, PackedRunner(prompter, model, _ops(arithmetic, is_tuned))


def _build_encoder(options: ModelOptions, arithmetic: str) -> tuple[Preprocessor, Runner]:
    from vlmbatch.models.encoders.files import EncoderFiles
    from vlmbatch.models.encoders.runner import EncoderRunner

    if options.adapter:
        raise UsageError(
            f"{option_name('adapter')} needs a vision-language model, which {options.model} is not."
        )
    folder, is_tuned = hub.folder_of(options), devices.is_tuned(options.device)
    try:
        files = EncoderFiles(folder)
        runner = EncoderRunner(
            files, _ops(arithmetic, is_tuned), None if is_tuned else getattr(mx, arithmetic)
        )
        return encoders.CLASSES[files.model_type](files, options), runner
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else describe(error)
        raise VlmbatchError(f"Could not load model {options.model}: {cause}.") from error


def _ops(arithmetic: str, is_tuned: bool) -> Ops:
    if is_tuned:
        from vlmbatch.models.ops.tuned import TunedOps

        return TunedOps(arithmetic)
    from vlmbatch.models.ops.native import NativeOps

    return NativeOps(getattr(mx, arithmetic))


def _identity(options: ModelOptions, arithmetic: str, borrowed: Checkpoint | None) -> str:
    """Digests all that features depend on, other than the pixels and how they are tiled."""
    if borrowed:
        raise UsageError(f"{option_name('cache')} needs a model that is given by name or folder.")
    stamps = [
        stamp[:3] for stamp in hub.file_stamps(None if options.revision else options.model, options.adapter)
    ]
    facts = (options.model, options.revision, options.dtype, arithmetic, devices.pick(options.device), stamps)
    return hashlib.sha256(repr(facts).encode()).hexdigest()
