import json
from typing import Annotated

import typer

from vlmbatch.cli.flags import switch
from vlmbatch.results.terminal import printable


def doctor(as_json: Annotated[bool, switch("--json", "Print one JSON object.")] = False) -> None:
    """Show the device, memory, kernels and model cache, and what would be faster.

    It needs no network. The exit code is 1 if no model could run.

    \b
    Examples:
      vlmbatch doctor
      vlmbatch doctor --json | jq .advice
    """
    from vlmbatch.diagnosis import diagnose

    found = diagnose()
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
            lines.append("Nothing to install: this machine is used at its best.")
        print("\n".join(map(printable, lines)))
    raise typer.Exit(1 if found.faults else 0)
