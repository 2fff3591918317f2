from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.common import records, rows
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.localize import Localize
from vlmbatch.tasks.ocr import Ocr

_LOW_SCORE = 0.005  # the peers name their best box however low it scores


@contextmanager
def contestant(
    model: str, dtype: Any, detail: Any = "low", task: str = "ask", **options: Any
) -> Iterator[Any]:
    def answer(files: list[str], prompts: list[str], max_tokens: int, schema: Any = None) -> list[str]:
        if task == "markdown":  # the peers are given each page as a picture
            pages = rows(Path(file).with_suffix(".pdf") for file in files)
            return [one["text"] for one in records(session, Ocr(markdown=True, max_tokens=max_tokens), pages)]
        if schema:
            found = records(session, Ask(prompts, schema=schema, max_tokens=max_tokens), rows(files))
            return [record["answers"][0]["answer"] for record in found]
        if task == "classify":
            return [record["label"] for record in records(session, Classify(prompts), rows(files))]
        if task == "localize":
            found = records(session, Localize(queries=tuple(prompts), min_score=_LOW_SCORE), rows(files))
            best = [max(record["boxes"], key=lambda box: box["score"], default={}) for record in found]
            return [box.get("label", "") for box in best]
        found = records(session, Ask(prompts, max_tokens=max_tokens), rows(files))
        return [one["answer"] for record in found for one in record["answers"]]

    with Session(ModelOptions(model, dtype=dtype, detail=detail, **options)) as session:
        yield answer
