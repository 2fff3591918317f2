"""CIDEr of short captions on the COCO photos, in the default precision and in float32."""

import re
import time
from pathlib import Path

from pycocoevalcap.cider.cider import Cider

from benchmarks.common import DATA, arguments, coco_truth, print_table, records, rows
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.caption import Caption


def cider(captions: list[str], references: list[list[str]]) -> float:
    def words(text: str) -> str:
        return " ".join(re.findall(r"[a-z0-9']+", text.lower()))

    truth = {number: list(map(words, own)) for number, own in enumerate(references)}
    return 100 * float(Cider().compute_score(truth, {n: [words(text)] for n, text in enumerate(captions)})[0])


def main() -> None:
    parser = arguments(__doc__, count=80)
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float32"])
    parser.add_argument("--cache", type=Path, help="keep vision features here; the rates then mean nothing")
    settings = parser.parse_args()
    truth, lines = coco_truth()[: settings.count], []
    for dtype in settings.dtypes:
        with Session(
            ModelOptions(settings.model, dtype=dtype, detail="low", cache=settings.cache)
        ) as session:
            start = time.perf_counter()
            found = records(session, Caption(), rows(DATA / "coco" / photo["file"] for photo in truth))
            rate = len(found) / (time.perf_counter() - start)
        score = cider([record["caption"] for record in found], [photo["captions"] for photo in truth])
        unfinished = sum(record["finish_reason"] != "stop" for record in found)
        lines.append([session.options.dtype, f"{score:.1f}", unfinished, f"{rate:.2f}"])
    print_table(["Precision", "CIDEr", "Cut off or looped", "Images/s"], lines)


if __name__ == "__main__":
    main()
