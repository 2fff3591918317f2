"""Builds an engine from options. It runs on the engine's thread, and tests replace it to fake a model."""

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import entry_points

import mlx.core as mx
from PIL import Image

import vlmbatch
from vlmbatch import cache, machine
from vlmbatch.engine.engine import Engine
from vlmbatch.engine.plan import BatchPlan, make_plan
from vlmbatch.engine.runner import Runner
from vlmbatch.errors import RowError, UsageError, VlmbatchError, describe, option_name
from vlmbatch.media.decoded import Picture
from vlmbatch.models import devices, encoders, hub
from vlmbatch.models.adapters import fuse_adapters
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.families import ENTRY_POINTS, family_of
from vlmbatch.models.families.smolvlm import SmolVlm, SmolVlm2
from vlmbatch.models.family import Family
from vlmbatch.models.ops import Ops
from vlmbatch.models.outline import MatrixNotCachedError, outline_of, restore
from vlmbatch.models.packed import PackedRunner
from vlmbatch.models.prompter import Preprocessor, Prompter
from vlmbatch.models.resolve import default_note, resolve, settle, usual_detail
from vlmbatch.models.selfcheck import Reference, Verdict, verify
from vlmbatch.options import Detail, ModelOptions

_LEAST_FREE, _FEWEST_CACHED_TOKENS = 128 << 20, 512
_TIGHT_FOR_A_CORE = 1 << 30


@dataclass(frozen=True)
class Loaded:
    options: ModelOptions  # resolved: the model is named, and nothing is `auto`
    engine: Engine
    prompter: Preprocessor
    notes: list[str]  # for the user
    auto_detail: Detail = "low"  # what `auto` means with this device and memory
    verdict: Verdict | None = None  # of the self-check


@contextmanager
def load(
    options: ModelOptions, borrowed: Checkpoint | None = None, *, check: bool = False, is_batched: bool = True
) -> Iterator[Loaded]:
    """Resolves `options` and loads their model, unless the caller has lent one with `Checkpoint.borrow`.

    `check` runs the self-check on any device, whatever it has found before. Without `is_batched`, a
    vision-language model takes the general path.
    """
    given = options
    options = settle(options, vars(borrowed.model.config)) if borrowed else resolve(options)
    with ExitStack() as stack:
        stack.callback(mx.clear_streams)  # or the thread's own clean-up may abort an exiting interpreter
        notes = [*devices.advice(options), *default_note(given, options)]
        is_checked = check or devices.pick(options.device) == "gpu"
        verdict = _self_check(options, borrowed, again=check) if is_checked else None
        if verdict and not verdict.agrees:
            notes.append(f"The self-check {verdict.finding}. So {verdict.reference} runs it, more slowly.")
            if verdict.reference == "the CPU":
                options = replace(options, device="cpu")
            else:
                is_batched = False
        if not borrowed:
            hub.folder_of(options)  # a download must not keep other models from their device
        on_device = functools.partial(devices.using, options.device)
        with on_device():
            model, runner = stack.enter_context(
                _opened(options, borrowed, notes, None if is_batched else "mlx-vlm")
            )
        model.name = os.path.basename(options.model or "")
        is_gpu, plan = devices.pick(options.device) == "gpu", _plan(options, runner)
        if is_gpu:
            stack.enter_context(devices.wired_weights())
        auto_detail = usual_detail(given.device)
        if isinstance(model, Prompter) and not _holds_a_photo(plan, model.with_detail(auto_detail)):
            notes.append(f"There is too little memory for {auto_detail} detail, so the default is low.")
            auto_detail = "low"
        if given.detail == "auto":
            options, model = replace(options, detail=auto_detail), model.with_detail(auto_detail)
        disk = None
        if options.cache:
            identity = _identity(options, borrowed)
            disk = cache.CacheTable("features", identity, options.cache, options.cache_bytes)
            stack.callback(disk.close)
        engine = Engine(runner, plan, disk, devices.sync if is_gpu else None, on_device)
        yield Loaded(options, engine, model, notes, auto_detail, verdict)


@contextmanager
def _opened(
    options: ModelOptions, borrowed: Checkpoint | None, notes: list[str], way: Reference | None
) -> Iterator[tuple[Preprocessor, Runner]]:
    """Builds the model our own way or a reference's. Enter it within `devices.using`."""
    is_encoder = _is_encoder(options, borrowed)
    arithmetic = devices.arithmetic(options.dtype, options.device)
    is_tuned = devices.is_tuned(options.device) and not (is_encoder and way)
    if arithmetic != options.dtype:
        notes.append(f"This device has no fast {options.dtype}, so the arithmetic is {arithmetic}.")
    with ExitStack() as stack:
        if arithmetic == "float32":  # MLX may have read its environment before we set it
            stack.enter_context(mx.config.scoped_update(MLX_ENABLE_TF32=0))
        stack.callback(mx.clear_cache)
        # With no cache, the weights that the kernels have repacked go back to the system at once.
        stack.callback(mx.set_cache_limit, mx.set_cache_limit(0))
        has_garbage = True
        weights = (
            "" if borrowed or is_encoder else hub.weights_identity(hub.folder_of(options), options.adapter)
        )
        if is_encoder:
            model, runner = _build_encoder(options, arithmetic, is_tuned)
        elif not borrowed and is_tuned and way != "mlx-vlm":
            (model, runner), has_garbage = _build_with_cache(options, weights, arithmetic, notes)
        else:
            checkpoint = borrowed or Checkpoint.load(options)
            fuse_adapters(checkpoint.model, options.adapter)
            model, runner = _build(checkpoint, options, arithmetic, notes, is_batched=way != "mlx-vlm")
            del checkpoint  # or its processor and unused weights would stay for the whole run
        if weights and isinstance(model, Prompter):
            model.identity = f"{weights} {arithmetic}"
        if not is_tuned:
            devices.compute_constants(runner, skipping=[model, *vars(model).values()])
            mx.synchronize()  # commands in flight hold weights that have been replaced
        if has_garbage:
            gc.collect()
        machine.return_free_memory()
        yield model, runner


def _is_encoder(options: ModelOptions, borrowed: Checkpoint | None) -> bool:
    return not borrowed and hub.model_type_of(options) in encoders.CLASSES


def _self_check(options: ModelOptions, borrowed: Checkpoint | None, again: bool) -> Verdict:
    @contextmanager
    def open_model(way: Reference | None) -> Iterator[tuple[Preprocessor, Runner] | None]:
        own, is_encoder = options, _is_encoder(options, borrowed)
        if way == "the CPU":
            if not (is_encoder or _cpu_can_check(options, borrowed)):
                yield None
                return
            own = replace(options, device="cpu", dtype="float32" if is_encoder else options.dtype)
        gc.collect()  # the model before this one must be gone
        copy = borrowed and Checkpoint.borrow(borrowed.model, borrowed.processor)
        with devices.using(own.device), _opened(own, copy, [], way) as opened:
            yield opened

    if borrowed:
        model = repr((borrowed.model.config, mx.__version__, vlmbatch.__version__))
    else:
        # It also covers our code, and MLX's version.
        model = hub.weights_identity(hub.folder_of(options), options.adapter)
    plugins = sorted((one.value, one.dist and one.dist.version) for one in entry_points(group=ENTRY_POINTS))
    key = model, plugins, options.dtype, devices.describe_device(options.device)
    if not again and (known := cache.read("checks", key)):
        return Verdict(**known)
    verdict = verify(open_model, devices.arithmetic(options.dtype, options.device))
    gc.collect()
    if verdict.is_lasting:
        cache.write("checks", key, asdict(verdict))
    return verdict


def _cpu_can_check(options: ModelOptions, borrowed: Checkpoint | None) -> bool:
    """A CPU cannot check itself, nor a model that fits only in the memory of a card."""
    if not devices.has_own_memory(options.device):
        return devices.pick(options.device) == "gpu"
    files = [] if borrowed else hub.folder_of(options).glob("*.safetensors")
    return 2 * sum(file.stat().st_size for file in files) + mx.get_active_memory() < machine.memory_limit()


def _plan(options: ModelOptions, runner: Runner) -> BatchPlan:
    free, costs = devices.free_memory(options.device, options.max_memory), runner.costs
    is_gpu = devices.pick(options.device) == "gpu"
    if free < (least := max(_LEAST_FREE + costs.tile, _FEWEST_CACHED_TOKENS * costs.cached_token * 5 // 2)):
        short = f"{(least - free) / 1e9:.2f} GB"
        raise VlmbatchError(f"The model {options.model} needs at least {short} more memory than it may use.")
    if options.max_memory or free < _TIGHT_FOR_A_CORE * machine.cores():
        machine.return_large_blocks_at_once()
    mx.set_cache_limit(min(free // 10, 4 << 30))
    plan = make_plan(costs, free, options.batch_size, None if is_gpu else machine.cores())
    if devices.has_own_memory(options.device):  # images are decoded in the host's
        plan = replace(plan, decode_bytes=machine.memory_limit() // 4)
    return plan


def _holds_a_photo(plan: BatchPlan, prompter: Prompter) -> bool:
    """Tells whether the cache has room for a phone's photo at the run's detail, and a long answer."""
    if prompter.detail == "low":
        return True
    size = 4032, 3024
    try:
        photo = prompter.preprocess(Picture.of(Image.new("RGB", prompter.min_size(*size)), size))
        return len(prompter.prompt([photo, "."]).tokens) + _FEWEST_CACHED_TOKENS <= plan.cached_tokens
    except RowError:  # each row is told
        return True


def _build_with_cache(
    options: ModelOptions, identity: str, arithmetic: str, notes: list[str]
) -> tuple[tuple[Prompter, Runner], bool]:
    """Starts from what an earlier run left in the cache folder, or else leaves it for the next run.

    It also says whether the checkpoint itself was read.
    """
    folder = hub.folder_of(options)
    key = "outline", identity, options.trust_remote_code
    if outline := cache.read("weights", key):
        outlined = Checkpoint(*restore(outline), folder)
        if _is_outlined(family_of(outlined.model_type)):
            with suppress(MatrixNotCachedError):
                return _build(outlined, options, arithmetic, notes), False
    checkpoint = Checkpoint.load(options)
    fuse_adapters(checkpoint.model, options.adapter)
    family = family_of(checkpoint.model_type)
    # Another package's family may change the weights, and may itself change unnoticed.
    if family is None or family.__module__.startswith("vlmbatch."):
        hub.set_cache_keys(checkpoint.model, identity)
    if family and _is_outlined(family) and family.can_batch(checkpoint) and (made := outline_of(checkpoint)):
        cache.write("weights", key, made)
    return _build(checkpoint, options, arithmetic, notes), True


def _is_outlined(family: type[Family] | None) -> bool:
    return family in (SmolVlm, SmolVlm2)  # the others use more of their processors than an outline has


def _build(
    checkpoint: Checkpoint, options: ModelOptions, arithmetic: str, notes: list[str], is_batched: bool = True
) -> tuple[Prompter, Runner]:
    is_tuned = devices.is_tuned(options.device)
    if not is_tuned:
        checkpoint.model.set_dtype(getattr(mx, arithmetic))
    family = family_of(checkpoint.model_type) if is_batched else None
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


def _build_encoder(options: ModelOptions, arithmetic: str, is_tuned: bool) -> tuple[Preprocessor, Runner]:
    from vlmbatch.models.encoders.files import EncoderFiles
    from vlmbatch.models.encoders.runner import EncoderRunner

    if options.adapter:
        raise UsageError(
            f"{option_name('adapter')} needs a vision-language model, which {options.model} is not."
        )
    folder = hub.folder_of(options)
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


def _identity(options: ModelOptions, borrowed: Checkpoint | None) -> object:
    """Gives all that features depend on, other than the pixels and how they are tiled."""
    if borrowed:
        raise UsageError(f"{option_name('cache')} needs a model that is given by name or folder.")
    stamps = [
        stamp[:3] for stamp in hub.file_stamps(None if options.revision else options.model, options.adapter)
    ]
    arithmetic = devices.arithmetic(options.dtype, options.device)
    return options.model, options.revision, options.dtype, arithmetic, devices.pick(options.device), stamps
