from typing import Annotated, Literal

import typer

from vlmbatch.cli.config import is_flag, unless_beaten
from vlmbatch.cli.flags import Embeddings, GenerationFlags, flag
from vlmbatch.cli.running import RunFlags

Style = Literal["short", "detailed", "alt-text", "tags"]


def caption(
    *,
    context: typer.Context,
    prompt: Annotated[
        str | None, flag("Your own prompt. {name} is filled from the row's column.", value="TEXT")
    ] = None,
    style: Annotated[Style | None, flag("A ready prompt. Default: short.", case_sensitive=False)] = None,
    embeddings: Embeddings = False,
    generation: GenerationFlags,
    flags: RunFlags,
) -> None:
    """Describe each image or video.

    \b
    Examples:
      vlmbatch caption photos/
      vlmbatch caption photos/ --style detailed -o captions.parquet
      vlmbatch caption products.csv --prompt "Describe this {category}." -o out.jsonl
      find . -name '*.heic' -print0 | vlmbatch caption -
    """
    from vlmbatch.tasks.caption import Caption

    columns_win = not (is_flag(context, "prompt") or is_flag(context, "style"))
    task = Caption(
        unless_beaten(context, "prompt", prompt),
        unless_beaten(context, "style", style),
        generation.options(flags.seed),
        embeddings,
        columns_win,
    )
    flags.run(task, columns_win=columns_win)
