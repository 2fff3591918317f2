"""The forward passes and the time of `ocr --markdown`, with drafted tokens and without.

python -m benchmarks.drafts [--dtype float32] [--together] [PDF ...]

Exits 1 if the two write different text. The time is that of the prompt and the answer, without the tower.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import DATA, print_table, rows
from benchmarks.timing import timed
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ocr import Ocr

MODEL = "ibm-granite/granite-docling-258M"
PAGES = [DATA / "pages" / f"{name}.pdf" for name in ("earnings", "mathfuncs")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=PAGES, help="of each, the first page is read")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--together", action="store_true", help="run the pages in one batch")
    asked, lines = parser.parse_args(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        Session(ModelOptions(MODEL, dtype=asked.dtype, detail="high", cache=Path(folder))) as session,
    ):
        runner = session.service.engine.runner
        timed(session, Ocr(markdown=True, max_tokens=8), rows(asked.files[:1]))  # it compiles the kernels
        for files in [asked.files] if asked.together else [[file] for file in asked.files]:
            runs = []
            for runner.can_rewind in (True, False):
                runs.append(timed(session, Ocr(markdown=True), rows(files)))
            passes = [one.tokens["steps"] for one in runs]
            seconds = [one.stages["language"] + one.stages["logits"] for one in runs]
            lines.append(
                [
                    ", ".join(file.stem for file in files),
                    f"{passes[0]} of {passes[1]} ({passes[0] / passes[1]:.2f})",
                    f"{seconds[0]:.1f} of {seconds[1]:.1f} s ({seconds[0] / seconds[1]:.2f})",
                    runs[0].records == runs[1].records,
                ]
            )
    print_table(["Pages", "Passes", "Time in the language model", "Equal"], lines)
    return int(not all(line[-1] for line in lines))


if __name__ == "__main__":
    sys.exit(main())
