"""Short captions against the peers. `comparison.py` has the method."""

import argparse
import sys

from benchmarks import comparison
from benchmarks.common import CAPTION_MODEL, photos
from benchmarks.comparison import Comparison, Contestant, choices, comparison_arguments, report
from vlmbatch.models import devices
from vlmbatch.tasks.styles import STYLES


def contestants(settings: argparse.Namespace) -> list[Contestant]:
    is_gpu, exact = devices.has_gpu(), choices(dtype=["float32"])
    batches = choices(batch=(8, 32, 128) if is_gpu else (4, 8, 16))
    stock = (choices(dtype=("bfloat16", "float16")), batches) if is_gpu else (exact, [{"batch": 1}], 1)
    return [
        comparison.defaults(),
        Contestant("vlmbatch, float32", "ours", exact),
        *([] if is_gpu else [comparison.open_vino(photos(settings.photos, sys.maxsize), batches)]),
        Contestant("transformers, float32", "hugging_face", exact, batches),
        comparison.hugging_face(batches, resize_once=True),
        comparison.llama_cpp(batches[::2]),
        Contestant("mlx-vlm", "stock_mlx", *stock),  # type: ignore[arg-type]
    ]


def main() -> None:
    parser = comparison_arguments(__doc__, count=32)
    parser.set_defaults(model=CAPTION_MODEL)
    parser.add_argument("--max-tokens", type=int, default=STYLES["short"].max_tokens)
    settings = parser.parse_args()
    files, prompt = photos(settings.photos, settings.count + 1), STYLES["short"].prompt.format("this image")
    report(Comparison(settings, files, [prompt]).run(contestants(settings)))


if __name__ == "__main__":
    main()
