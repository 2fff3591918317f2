import logging
from dataclasses import replace
from itertools import islice
from typing import Annotated

import typer

from vlmbatch.cli import values
from vlmbatch.cli.caption import Style
from vlmbatch.cli.config import unless_beaten
from vlmbatch.cli.flags import Config, InputFlags, MediaFlags, ModelFlags, flag
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.options import GenerationOptions

_DEFAULTS = {"cpu": ([1, 4, 16], 32), "gpu": ([8, 32, 128], 512)}  # sizes, and rows


def bench(
    *,
    context: typer.Context,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Your data, as for `caption`.", show_default=False),
    ] = None,
    sizes: Annotated[
        str | None, flag("Batch sizes to try, beside auto. The default suits the device.", value="N,N,...")
    ] = None,
    limit: Annotated[
        int | None, flag("Rows to time at each size. Default: 32 on a CPU, 512 on a GPU.", value="N", min=1)
    ] = None,
    prompt: Annotated[str | None, flag("The prompt that you will use.", value="TEXT")] = None,
    style: Annotated[Style | None, flag("Or a ready one. Default: short.", case_sensitive=False)] = None,
    max_tokens: Annotated[int | None, flag("Most tokens in an answer.", value="N", min=1)] = None,
    model: ModelFlags,
    reading: InputFlags,
    loading: MediaFlags,
    config: Config = None,
) -> None:
    """Time captions of your own data at several batch sizes, and recommend one.

    \b
    Examples:
      vlmbatch bench photos/
      vlmbatch bench photos/ --style detailed --sizes 8,32 --limit 64
    """
    from vlmbatch.inputs import open_inputs
    from vlmbatch.models import devices
    from vlmbatch.session import Session
    from vlmbatch.sweep import recommended, sweep
    from vlmbatch.tasks.caption import Caption

    prompt, style = unless_beaten(context, "prompt", prompt), unless_beaten(context, "style", style)
    task, options = Caption(prompt, style, GenerationOptions(max_tokens)), model.options()
    usual, count = _DEFAULTS[devices.pick(options.device)]
    asked = {*_sizes(sizes), options.batch_size} - {None}
    with open_inputs(inputs or (), reading.options()) as dataset:
        rows = list(islice(dataset, limit or count))
    if not rows:
        raise VlmbatchError("The input has no rows to time.")
    tried = sorted(size for size in asked or usual if size and (asked or size <= len(rows)))
    with Session(replace(options, batch_size=None, cache=None)) as session:
        used, trials = session.options, []
        logging.getLogger("vlmbatch").info(
            f"Model: {used.model}, {used.dtype}, {used.detail} detail. Timing {len(rows)} rows at each size."
        )
        print("batch size   rows/s   memory")
        for trial in sweep(session, task, rows, loading.options(), [*tried, None]):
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


def _sizes(text: str | None) -> list[int | None]:
    try:
        return [values.batch_size(word) for word in (text or "").replace(",", " ").split()]
    except typer.BadParameter as error:
        raise UsageError(f"--sizes takes numbers such as 1,8,32, and was given {text!r}.") from error
