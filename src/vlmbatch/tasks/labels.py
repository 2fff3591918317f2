"""The labels to choose from."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from vlmbatch.errors import UsageError
from vlmbatch.tasks.lists import read_list


class Label(NamedTuple):
    name: str
    description: str = ""


def read_labels(value: str) -> list[Label]:
    if os.path.exists(value):
        return as_labels(line for _, line in read_list(value, ("label", "labels")))
    if "," not in value:
        raise UsageError(f"There is no label file {value}; give a file, or labels with commas between them.")
    return as_labels(filter(str.strip, value.split(",")))


def as_labels(labels: Iterable) -> list[Label]:
    return sorted(
        one if isinstance(one, Label) else Label(*map(str.strip, one.split(": ", 1))) for one in labels
    )
