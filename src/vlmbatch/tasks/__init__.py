"""One file for each task: from a row to requests, and from their results to columns."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlmbatch.tasks.base import Task


def task_class(name: str) -> "type[Task]":
    """Imports only the task that is asked for."""
    return getattr(importlib.import_module(f"{__name__}.{name}"), name.capitalize())
