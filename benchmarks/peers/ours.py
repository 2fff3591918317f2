from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.common import records, rows
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask


@contextmanager
def contestant(model: str, dtype: Any, detail: Any = "low", **options: Any) -> Iterator[Any]:
    def answer(files: list[str], prompts: list[str], max_tokens: int) -> list[str]:
        found = records(session, Ask(prompts, max_tokens=max_tokens), rows(files))
        return [one["answer"] for record in found for one in record["answers"]]

    with Session(ModelOptions(model, dtype=dtype, detail=detail, **options)) as session:
        yield answer
