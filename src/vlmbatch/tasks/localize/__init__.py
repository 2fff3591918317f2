"""Boxes around the things that phrases name."""

from vlmbatch.tasks.localize.task import Localize

__all__ = ["Localize"]
