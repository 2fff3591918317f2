import json
from pathlib import Path
from typing import Annotated

import typer

from vlmbatch.cli.flags import switch
from vlmbatch.results.terminal import printable

_STATES = {
    "interrupted": "interrupted; run the same command to go on",
    "unknown": "unknown, as it has no journal beside it",
}


def status(
    output: Annotated[Path, typer.Argument(metavar="OUT", help="The .jsonl or .parquet file of a run.")],
    as_json: Annotated[bool, switch("--json", "Print one JSON object.")] = False,
) -> None:
    """Show an output's settings, counts and errors, also during a run.

    \b
    Examples:
      vlmbatch status captions.parquet
      vlmbatch status captions.parquet --json | jq .failed
    """
    from vlmbatch.store.status import read_status

    found = read_status(output)
    if as_json:
        print(json.dumps(found))
        return
    lines = [
        f"output: {found['output']}",
        f"state: {_STATES.get(found['state'], found['state'])}",
        *(f"{name}: {found[name]}" for name in ("rows", "succeeded", "failed")),
        *(f"  {kind}: {count}" for kind, count in found["errors"].items()),
        *(["settings:"] if found["settings"] else []),
    ]
    for name, value in (found["settings"] or {}).items():
        if value is not None and value != []:
            lines.append(
                f"  {name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            )
    print("\n".join(map(printable, lines)))
