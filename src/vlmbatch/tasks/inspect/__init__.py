"""Facts about each file, with no model."""

from vlmbatch.tasks.inspect.task import Inspect

__all__ = ["Inspect"]
