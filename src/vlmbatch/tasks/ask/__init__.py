"""Answers to questions about each row, free or held to a JSON schema."""

from vlmbatch.tasks.ask.task import Ask

__all__ = ["Ask"]
