"""In float32, whether captions equal those of transformers, and those of another batch size."""

from itertools import combinations
from pathlib import Path

from benchmarks.common import arguments, photos, print_table
from benchmarks.peers import Worker, ours
from vlmbatch.tasks.styles import STYLES


def main() -> None:
    parser = arguments(__doc__, count=32)
    parser.add_argument("--detail", choices=["low", "high"], default="low")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    parser.add_argument(
        "--cache", type=Path, help="share vision features, so that only the language model is compared"
    )
    settings, style = parser.parse_args(), STYLES["short"]
    job = photos(settings.photos, settings.count), [style.prompt.format("this image")], style.max_tokens
    captions = {}
    for size in settings.batch_sizes:
        with ours.contestant(
            settings.model, "float32", settings.detail, batch_size=size, cache=settings.cache
        ) as answer:
            captions[f"batch size {size}"] = answer(*job)
    if not settings.no_peer:
        # In a process of its own, as mlx-vlm changes which processor transformers loads.
        peer = Worker("hugging_face", model=settings.model, dtype="float32", detail=settings.detail)
        captions["transformers"] = peer.run(files=job[0], prompts=job[1], max_tokens=job[2], batch=1)[1]
        peer.close()
    print_table(
        ["Captions", "Equal"],
        [
            [f"{one} and {other}", f"{sum(map(str.__eq__, captions[one], captions[other]))} of {len(job[0])}"]
            for one, other in combinations(captions, 2)
        ],
    )


if __name__ == "__main__":
    main()
