from pathlib import Path
from typing import Annotated

from vlmbatch.cli.flags import Embeddings, TextColumn, UnusedMaxTokens, flag, switch
from vlmbatch.cli.running import RunFlags


def classify(
    *,
    labels: Annotated[
        str, flag("A file with a label, or `name: description`, on each line; or a list.", value="FILE|a,b,c")
    ],
    prompt: Annotated[str | None, flag("The question that the labels answer.", value="TEXT")] = None,
    text_column: TextColumn = None,
    multi_label: Annotated[
        bool, switch("--multi-label", "Judge each label alone; a row may get several.")
    ] = False,
    top_k: Annotated[int | None, flag("Keep only the K best scores.", value="K", min=1)] = None,
    min_score: Annotated[
        float | None, flag("Below this probability, give no label.", value="P", min=0, max=1)
    ] = None,
    truth_column: Annotated[str | None, flag("Print the accuracy against this column.", value="NAME")] = None,
    system: Annotated[str | None, flag("A system prompt.", value="TEXT")] = None,
    embeddings: Embeddings = False,
    max_tokens: UnusedMaxTokens = None,
    flags: RunFlags,
) -> None:
    """Give each row one of your labels, with probabilities.

    \b
    Examples:
      vlmbatch classify photos/ --labels cat,dog,bird
      vlmbatch classify posts.csv --labels labels.txt --text-column title -o out.parquet
      vlmbatch classify test.csv --labels labels.txt --truth-column label -o out.jsonl
    """
    from vlmbatch.tasks.classify import Classify
    from vlmbatch.tasks.labels import read_labels

    task = Classify(
        read_labels(labels),
        prompt=prompt,
        text_column=text_column,
        multi_label=multi_label,
        top_k=top_k,
        min_score=min_score,
        system=system,
        embeddings=embeddings,
    )
    flags.run(task, truth_column=truth_column, also_reads=(Path(labels),))
