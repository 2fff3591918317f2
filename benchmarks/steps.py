"""What three questions add to a caption, as steps of one job on the default model.

python -m benchmarks.steps [--count 8] [--rounds 3]
"""

import statistics
import time

import vlmbatch
from benchmarks.common import QUESTIONS, arguments, photos

CAPTION = {"name": "alt", "task": "caption"}
ASKED = [{"name": f"q{at}", "task": "ask", "question": text} for at, text in enumerate(QUESTIONS[:3])]


def seconds(model, steps, inputs):
    for session in model._sessions.loaded.values():
        session.service.engine.encoder.forget()
    start = time.perf_counter()
    if not all(result.ok for result in list(model.run(steps, inputs))):
        raise SystemExit("A row failed.")
    return time.perf_counter() - start


def main():
    parser = arguments(__doc__, 8)
    parser.set_defaults(model=None)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    files = photos(asked.photos, asked.count)
    with vlmbatch.Model(asked.model) as model:
        seconds(model, [CAPTION, *ASKED], files[:1])
        ratios = [
            seconds(model, [CAPTION, *ASKED], files) / seconds(model, [CAPTION], files)
            for _ in range(asked.rounds)
        ]
    spread = f"{min(ratios):.2f}-{max(ratios):.2f} in {len(ratios)} rounds"
    print(f"A caption and three questions take {statistics.median(ratios):.2f} times a caption ({spread}).")


if __name__ == "__main__":
    main()
