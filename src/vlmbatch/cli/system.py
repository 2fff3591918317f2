"""The commands about this machine and its models: models, doctor and bench."""

import json
import logging
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import typer

from vlmbatch.cli.command import AsJson, ConfigFile
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.options import Dtype, InputOptions, MediaOptions, ModelOptions
from vlmbatch.options.declare import Option
from vlmbatch.options.run import LocalModelOptions, parse_batch_size
from vlmbatch.options.tasks import CaptionPrompt, CaptionStyle, MaxTokens
from vlmbatch.results.terminal import printable

_BENCH_DEFAULTS = {"cpu": ([1, 4, 16], 32), "gpu": ([8, 32, 128], 512)}  # batch sizes, and rows
_HEADINGS = ("Family", "model_type", "Video frames", "Boxes", "Run on real weights")
_NOTES = """
All of these are batched. Those with no decoder, in the last rows, write no text: dual encoders classify,
search and embed, and detectors localize. The others do every task on images, video or text.
Only Gemma 4 accepts audio. Any other model that mlx-vlm loads runs too, row by row and more slowly."""


def models(as_json: AsJson = False) -> None:
    """List the families of models that are batched, and what each can do.

    \b
    Examples:
      vlmbatch models
      vlmbatch models --json | jq '.[].model_types'
    """
    found = _describe_families()
    if as_json:
        print(json.dumps(found))
        return
    rows = [_HEADINGS, *map(_cells, found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print(_NOTES)


def _describe_families() -> list[dict[str, Any]]:
    from vlmbatch.models.encoders import CLASSES, Detector
    from vlmbatch.models.families import families
    from vlmbatch.models.grounding import convention_of

    found, taken = [], set[str]()
    for family in families():
        if own := [name for name in family.model_types if name not in taken]:
            taken.update(own)
            found.append(
                {
                    "family": family.title,
                    "model_types": own,
                    "video": family.video,
                    "boxes": "native" if convention_of(own[0]) else "relevance",
                    # What is known of a family says nothing about one that is derived from it.
                    "real_weights": vars(family).get("has_run_on_real_weights", False),
                }
            )
    for model_type, model in CLASSES.items():
        encoder = model.families[model_type]
        boxes = "detector" if model is Detector else "none"
        facts = {"video": "one by one", "boxes": boxes, "real_weights": encoder.has_run_on_real_weights}
        found.append({"family": encoder.title, "model_types": [model_type], **facts})
    return found


def _cells(one: dict[str, Any]) -> tuple[str, ...]:
    proven = "yes" if one["real_weights"] else "no"
    return one["family"], ", ".join(one["model_types"]), one["video"], one["boxes"], proven


def doctor(
    as_json: AsJson = False,
    check: Annotated[bool, Option("Load a model, check its results and time it beside mlx-vlm.")] = False,
    model: Annotated[
        str | None,
        Option(
            "The model for --check or --server. The default suits the device.", "ID|DIR", ("-m", "--model")
        ),
    ] = None,
    dtype: Annotated[Dtype, Option("The precision for --check.")] = "auto",
    server: Annotated[
        str | None, Option("Check this server, and its model -m, in place of this machine.", "URL")
    ] = None,
) -> None:
    """Show the device, memory, kernels and model cache, and what would be faster.

    It needs no network, except for --server, and for --check to download its model. The exit code is 1
    if no model could run, or if --check finds wrong results.

    \b
    Examples:
      vlmbatch doctor
      vlmbatch doctor --check
      vlmbatch doctor --server http://localhost:11434/v1 -m qwen3-vl:8b
      vlmbatch doctor --json | jq .advice
    """
    from vlmbatch import diagnosis

    if server and (check or dtype != "auto"):
        raise UsageError("--check and --dtype have no effect with --server.")
    if not (check or server) and (model or dtype != "auto"):
        raise UsageError("--model and --dtype need --check.")
    found = diagnosis.diagnose_server(ModelOptions(model, server=server)) if server else diagnosis.diagnose()
    if check:
        diagnosis.check(found, ModelOptions(model, dtype=dtype))
    if as_json:
        print(json.dumps(found.facts | {"faults": found.faults, "advice": found.advice}))
    else:
        lines = []
        for name, value in found.facts.items():
            title = name.replace("_", " ")
            is_list = isinstance(value, list)
            lines += (
                [f"{title}:", *(f"  {one}" for one in value or ["none"])]
                if is_list
                else [f"{title}: {value}"]
            )
        lines += ["", *(f"Fault: {one}" for one in found.faults), *(f"Advice: {one}" for one in found.advice)]
        if not found.faults and not found.advice:
            lines.append(
                "It is ready." if server else "Nothing to install: this machine is used at its best."
            )
        print("\n".join(map(printable, lines)))
    raise typer.Exit(1 if found.faults else 0)


def _batch_sizes(text: str) -> set[int | None]:
    try:
        return {parse_batch_size(word) for word in text.replace(",", " ").split()}
    except ValueError:
        raise ValueError("numbers such as 1,8,32") from None


def bench(
    *,
    inputs: Annotated[
        tuple[str, ...], Option("Your data, as for `caption`.", "INPUT", may_be_path=True, is_positional=True)
    ] = (),
    sizes: Annotated[
        set[int | None] | None,
        Option(
            "Batch sizes to try, beside auto. The default suits the device.", "N,N,...", parse=_batch_sizes
        ),
    ] = None,
    limit: Annotated[
        int | None, Option("Rows to time at each size. Default: 32 on a CPU, 512 on a GPU.", "N", least=1)
    ] = None,
    prompt: CaptionPrompt = None,
    style: CaptionStyle = None,
    max_tokens: MaxTokens = None,
    model: LocalModelOptions,
    reading: InputOptions,
    media: MediaOptions,
    config: ConfigFile = None,
) -> None:
    """Time captions of your own data at several batch sizes, and recommend one.

    \b
    Examples:
      vlmbatch bench photos/
      vlmbatch bench photos/ --style detailed --sizes 8,32 --limit 64
    """
    from vlmbatch.inputs import open_inputs
    from vlmbatch.models import devices
    from vlmbatch.run.session import Session
    from vlmbatch.run.sweep import recommended, sweep
    from vlmbatch.tasks.caption import Caption

    model.refuse_unused("cache", why="here, as each batch size must encode the same images")
    task = Caption(prompt, style, max_tokens=max_tokens)
    usual, count = _BENCH_DEFAULTS[devices.pick(model.device)]
    asked = {*(sizes or ()), model.batch_size} - {None}
    with open_inputs(inputs, reading) as dataset:
        rows = list(islice(dataset, limit or count))
    if not rows:
        raise VlmbatchError("The input has no rows to time.")
    tried = sorted(size for size in asked or usual if size and (asked or size <= len(rows)))
    trials = []
    with Session(replace(model, batch_size=None, cache=None, cache_size=None)) as session:
        logging.getLogger("vlmbatch").info(f"{session.describe()} Timing {len(rows)} rows at each size.")
        print("batch size   rows/s   memory")
        for trial in sweep(session, task, rows, media, [*tried, None]):
            trials.append(trial)
            note = "" if trial.fits else "   ran out of memory, and shrank"
            print(
                f"{trial.size or 'auto':>10} {trial.rate:8.2f} {trial.memory / 1e9:5.1f} GB{note}", flush=True
            )
    best = recommended(trials)
    hours = 1e6 / best.rate / 3600
    print(
        f"Recommended: --batch-size {best.size or 'auto'}. A million such rows take about {hours:,.1f} hours."
    )
