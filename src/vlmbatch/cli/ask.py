from pathlib import Path
from typing import Annotated

import typer

from vlmbatch.cli.config import is_flag, unless_beaten
from vlmbatch.cli.flags import Embeddings, GenerationFlags, absolute, flag
from vlmbatch.cli.running import RunFlags


def ask(
    *,
    context: typer.Context,
    question: Annotated[
        list[str] | None,
        flag(
            "Repeatable. Default: the row's question or questions column.", "-q", "--question", value="TEXT"
        ),
    ] = None,
    questions: Annotated[Path | None, flag("A file with a question on each line.", value="FILE")] = None,
    schema: Annotated[Path | None, flag("A JSON Schema that every answer must fit.", value="FILE")] = None,
    embeddings: Embeddings = False,
    generation: GenerationFlags,
    flags: RunFlags,
) -> None:
    """Answer questions about each row, as text or as typed data.

    \b
    Examples:
      vlmbatch ask photos/ -q "Is it indoors?" -q "How many people are there?"
      vlmbatch ask questions.jsonl -o answers.jsonl
      vlmbatch ask receipts/ --schema receipt.json -o receipts.parquet
    """
    from vlmbatch.tasks.ask import Ask
    from vlmbatch.tasks.lists import read_questions
    from vlmbatch.tasks.schema import read_schema

    asked = list(unless_beaten(context, "question", question) or ())
    questions, schema = absolute(unless_beaten(context, "questions", questions)), absolute(schema)
    columns_win = not (is_flag(context, "question") or is_flag(context, "questions"))
    task = Ask(
        [*asked, *(read_questions(questions) if questions else ())],
        read_schema(schema) if schema else None,
        generation.options(flags.seed),
        embeddings,
        columns_win,
    )
    flags.run(task, columns_win=columns_win, also_reads=tuple(path for path in (questions, schema) if path))
