from typing import Annotated, Literal

from vlmbatch.cli.flags import TextColumn, UnusedMaxTokens, flag
from vlmbatch.cli.running import RunFlags

Pool = Literal["vision", "mean", "last"]


def embed(
    *,
    pool: Annotated[
        Pool,
        flag(
            "vision, the default: the vision tower. mean, last: the language model, with the row's text.",
            case_sensitive=False,
        ),
    ] = "vision",
    prompt: Annotated[
        str | None, flag("Text to embed with each row. {name} is filled from its column.", value="TEXT")
    ] = None,
    text_column: TextColumn = None,
    max_tokens: UnusedMaxTokens = None,
    flags: RunFlags,
) -> None:
    """Give each row a vector of length 1, for search and clustering.

    \b
    Examples:
      vlmbatch embed photos/ -o vectors.parquet
      vlmbatch embed posts.csv --pool mean --text-column title -o vectors.parquet
    """
    from vlmbatch.tasks.embed import Embed

    flags.run(Embed(pool, prompt, text_column))
