"""The likeliest of given labels for each row."""

from vlmbatch.tasks.classify.task import Classify

__all__ = ["Classify"]
