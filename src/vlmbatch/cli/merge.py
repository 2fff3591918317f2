import logging
from pathlib import Path
from typing import Annotated

import typer

from vlmbatch.cli.flags import flag, switch


def merge(
    parts: Annotated[
        list[Path],
        typer.Argument(metavar="PART", help="Every shard's output, with its journal beside it."),
    ],
    output: Annotated[Path, flag("A .jsonl or .parquet file.", "-o", "--output", value="FILE")],
    overwrite: Annotated[bool, switch("--overwrite", "Start the output afresh.")] = False,
    force: Annotated[
        bool, switch("--force", "Merge although shards are missing, unfinished or unlike.")
    ] = False,
) -> None:
    """Join the outputs of --shard K/N, in input order.

    \b
    Example:
      vlmbatch caption photos/ --shard 0/2 -o part-0.parquet
      vlmbatch caption photos/ --shard 1/2 -o part-1.parquet
      vlmbatch merge part-*.parquet -o captions.parquet
    """
    from vlmbatch.job.progress import counted
    from vlmbatch.store import merge as merging

    count, kept = merging.merge(parts, output, overwrite, force)
    others = (
        f" It keeps {counted(kept, 'older row')} that no part has; --overwrite drops them." if kept else ""
    )
    logging.getLogger("vlmbatch").info(f"Merged {counted(count, 'row')} into {output}.{others}")
