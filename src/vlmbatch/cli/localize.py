from pathlib import Path
from typing import Annotated, Literal

import typer

from vlmbatch.cli.config import is_flag
from vlmbatch.cli.flags import Embeddings, GenerationFlags, absolute, flag
from vlmbatch.cli.running import RunFlags

Method = Literal["auto", "native", "relevance"]


def localize(
    *,
    context: typer.Context,
    query: Annotated[
        list[str] | None,
        flag("What to find. Repeatable. Default: the row's query column.", "-q", "--query", value="PHRASE"),
    ] = None,
    method: Annotated[
        Method,
        flag("native: the model's own boxes. relevance: coarse ones, from any model.", case_sensitive=False),
    ] = "auto",
    draw: Annotated[Path | None, flag("Write each image here, with its boxes.", value="DIR")] = None,
    heatmaps: Annotated[
        Path | None, flag("Write each image here, with its relevance map.", value="DIR")
    ] = None,
    embeddings: Embeddings = False,
    generation: GenerationFlags,
    flags: RunFlags,
) -> None:
    """Find things, and give their boxes in pixels.

    \b
    Examples:
      vlmbatch localize photos/ -q dog -q "red car" --draw boxes/
      vlmbatch localize manifest.jsonl -o boxes.parquet
    """
    from vlmbatch.tasks.localize import Localize

    draw, heatmaps = absolute(draw), absolute(heatmaps)
    columns_win = not is_flag(context, "query")
    task = Localize(
        query or (),
        method,
        draw,
        heatmaps,
        generation.options(flags.seed),
        embeddings,
        columns_win,
    )
    flags.run(task, columns_win=columns_win, draws_in=tuple(folder for folder in (draw, heatmaps) if folder))
