"""How often an `enum` in `ask --schema` is right, beside `classify --prompt` with the same question.

It leaves out the first photo of each class, as the way to score choices was chosen on those.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import label_sets
from benchmarks.common import print_table, records
from benchmarks.quality import MODEL
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.classify import Classify

QUESTION = "What is the main subject of this photo?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--each", type=int, default=2, help="photos of each class")
    parser.add_argument("--cache", type=Path, help="keep vision features here")
    settings = parser.parse_args()
    known = label_sets.classes(each=settings.each + 1)
    chosen = [n for n in range(1, len(known.rows)) if known.truths[n] == known.truths[n - 1]]
    rows, truths = [known.rows[n] for n in chosen], [known.truths[n] for n in chosen]
    schema = {"type": "object", "properties": {"subject": {"enum": known.labels}}, "required": ["subject"]}

    def line(name: str, answers: list[tuple[str, float]]) -> list[str]:
        marked = [(label in truth, score) for (label, score), truth in zip(answers, truths, strict=True)]
        sure = [is_right for is_right, score in marked if score >= 0.8]
        return [name, f"{sum(one for one, _ in marked)} of {len(rows)}", f"{sum(sure)} of {len(sure)}"]

    def lines(session: Session) -> Iterator[list[str]]:
        found = records(session, Ask([QUESTION], schema), rows)
        yield line("`enum`", [(one["data"]["subject"], one["confidence"]["subject"]) for one in found])
        found = records(session, Classify(known.labels, prompt=QUESTION), rows)
        yield line("`classify --prompt`", [(one["label"], one["score"]) for one in found])

    with (
        tempfile.TemporaryDirectory() as folder,
        Session(ModelOptions(settings.model, detail="low", cache=settings.cache or Path(folder))) as session,
    ):
        print_table(["Method", "Right", "Right where the probability is at least 0.8"], lines(session))


if __name__ == "__main__":
    main()
