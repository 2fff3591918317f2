"""`classify` and `localize` against their peers, with the default dual encoder and detector.

`comparison.py` has the method. Each tool gives every photo's best label, or the phrase of its best box.
"""

import sys

from benchmarks.common import photos
from benchmarks.comparison import Comparison, Contestant, choices, comparison_arguments, open_vino, report
from vlmbatch.models import devices

TASKS = {
    "classify": (
        "google/siglip2-base-patch16-224",
        ["person", "cat", "dog", "train", "bus", "pizza", "kitchen", "bathroom", "giraffe", "street"],
    ),
    "localize": ("google/owlvit-base-patch32", ["person", "chair", "car"]),
}


def main() -> None:
    parser = comparison_arguments(__doc__, count=32)
    parser.set_defaults(model=None, max_tokens=0)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    settings = parser.parse_args()
    chosen, is_gpu = settings.model, devices.has_gpu()
    batches = choices(batch=(1, 8, 32))
    for task in settings.tasks:
        model, prompts = TASKS[task]
        settings.model, setup = chosen or model, {"task": task}
        precisions = [{"dtype": dtype} for dtype in (("float16",) if is_gpu else ("float32",))]
        contestants = [
            Contestant("vlmbatch, defaults", "ours", [{"dtype": "auto"}], setup=setup),
            *([] if is_gpu else [open_vino(photos(settings.photos, sys.maxsize), [{"batch": 1}])]),
            Contestant("transformers", "hugging_face", precisions, batches, setup=setup),
        ]
        print(f"\n{task}, with {settings.model}")
        report(Comparison(settings, photos(settings.photos, settings.count + 1), prompts).run(contestants))


if __name__ == "__main__":
    main()
