"""How long the real command takes for one photo: with an empty cache folder, and then again.

The models must be downloaded already. `--baseline` adds the caption of another checkout to the rounds.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import arguments, photos, print_table
from benchmarks.timing import in_turns, seconds_of


def seconds(command: list[str], **variables: str) -> float:
    environment = os.environ | variables
    return seconds_of(partial(subprocess.run, command, env=environment, check=True, capture_output=True))


def main() -> None:
    parser = arguments(__doc__, count=1)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier version")
    settings = parser.parse_args()
    program, files = [settings.python, "-m", "vlmbatch"], photos(settings.photos, settings.count)
    commands = {
        f"caption, {settings.model}": [*program, "caption", *files, "-m", settings.model],
        "caption": [*program, "caption", *files],
        "classify": [*program, "classify", *files, "--labels", "cat,dog,horse"],
        "localize": [*program, "localize", *files, "-q", "person"],
        "search": [*program, "search", *files, "-q", "a person"],
    }
    first, runs = {}, {}
    with tempfile.TemporaryDirectory() as homes:
        for number, (name, command) in enumerate(commands.items()):
            runs[name] = partial(seconds, command, VLMBATCH_CACHE_HOME=f"{homes}/{number}")
            first[name] = f"{runs[name]():.1f}"
        if settings.baseline:
            name, command = next(iter(commands.items()))
            runs[f"baseline {name}"] = partial(seconds, command, PYTHONPATH=str(settings.baseline / "src"))
        later = in_turns(runs, settings.rounds)
    print_table(
        ["Command", "First run, s", "Later runs, s", "Range"],
        [
            [
                name,
                first.get(name, ""),
                f"{statistics.median(times):.1f}",
                f"{min(times):.1f}-{max(times):.1f}",
            ]
            for name, times in later.items()
        ],
    )


if __name__ == "__main__":
    main()
