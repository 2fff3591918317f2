"""What it costs to choose rows: a step that a `when` keeps to a fifth of them, and `inspect`.

python -m benchmarks.choosing [--only when|inspect] [--count 20] [--rounds 3]

It exits 1 if the job costs more than its cheap step and a quarter of its costly one, or if `inspect` reads
12-megapixel JPEGs more slowly than `classify`.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import vlmbatch
from benchmarks.common import arguments, photos, print_table
from benchmarks.steps import seconds
from benchmarks.timing import in_turns
from benchmarks.workloads import enlarged

CHEAP = {"name": "kind", "task": "classify", "labels": ["person", "animal", "food", "vehicle", "room"]}
COSTLY = {"name": "second", "task": "ask", "question": "Is there a person in the image?"}


def timed(model, jobs, inputs, rounds):
    for steps in jobs.values():
        seconds(model, steps, inputs[:2])
    times = in_turns({name: partial(seconds, model, steps, inputs) for name, steps in jobs.items()}, rounds)
    print_table(["Job", "Seconds"], ([name, f"{statistics.median(own):.2f}"] for name, own in times.items()))
    return times.values()


def meets(title, ratios):
    spread = f"{min(ratios):.2f}-{max(ratios):.2f} in {len(ratios)} rounds"
    print(f"\n{title}: {statistics.median(ratios):.2f} ({spread})")
    return statistics.median(ratios) <= 1


def with_a_condition(model, files, rounds):
    scores = sorted(result.steps["kind"].score for result in model.run([CHEAP], files))
    limit = statistics.mean(scores[len(files) // 5 - 1 :][:2])
    job = [CHEAP, COSTLY | {"when": f"kind_score < {limit}"}]
    times = timed(
        model, {"The cheap step": [CHEAP], "The costly step": [COSTLY], "The job": job}, files, rounds
    )
    ratios = [both / (cheap + costly / 4) for cheap, costly, both in zip(*times, strict=True)]
    return meets("The job's time to that of the cheap step and a quarter of the costly one", ratios)


def inspecting(model, files, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        large = enlarged(files, Path(scratch))
        times = timed(model, {"inspect": [{"task": "inspect"}], "classify": [CHEAP]}, large, rounds)
    return meets("The time of inspect to that of classify", [a / b for a, b in zip(*times, strict=True)])


def main():
    parser = arguments(__doc__, 20)
    parser.set_defaults(model=None)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("when", "inspect"))
    asked = parser.parse_args()
    files, parts = photos(asked.photos, asked.count), {"when": with_a_condition, "inspect": inspecting}
    with vlmbatch.Model(asked.model) as model:
        met = [part(model, files, asked.rounds) for name, part in parts.items() if asked.only in (None, name)]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
