"""The options of `duplicates`."""

from dataclasses import dataclass
from typing import Annotated

from vlmbatch.options.declare import Option, Options


@dataclass(frozen=True)
class DuplicatesOptions(Options):
    min_score: Annotated[
        float,
        Option("How alike a copy is to its keeper, where 1 is identical.", "P", above=0, most=1),
    ] = 0.8
    include_unique: Annotated[bool, Option("Give each file that has no copy too, as a group of one.")] = False
