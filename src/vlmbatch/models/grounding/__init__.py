"""How the families with grounding training are asked for boxes, and how their answers are read."""

from vlmbatch.models.grounding.conventions import Convention, Edges, convention_of, why_no_boxes

__all__ = ["Convention", "Edges", "convention_of", "why_no_boxes"]
