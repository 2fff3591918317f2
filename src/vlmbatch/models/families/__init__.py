"""The families that the engine batches: our own, and those that other packages register."""

import importlib
import inspect
import logging
from importlib.metadata import entry_points
from typing import Any

from vlmbatch.errors import describe
from vlmbatch.models.family import Family

ENTRY_POINTS = "vlmbatch.families"
_OWN = (
    "smolvlm:SmolVlm",
    "smolvlm:SmolVlm2",
    "qwen2_vl:Qwen2Vl",
    "qwen2_5_vl:Qwen25Vl",
    "qwen3_vl:Qwen3Vl",
    "qwen3_5:Qwen35",
    "gemma3:Gemma3",
    "paligemma:PaliGemma",
    "llava:Llava",
    "llava_next:LlavaNext",
)


def families() -> list[type[Family]]:
    """Registered ones come first, so that they can take the place of ours."""
    found = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            found.append(_checked(entry.load()))
        except Exception as error:
            logging.getLogger("vlmbatch").warning(
                "The family %s cannot be loaded: %s.", entry.name, describe(error)
            )
    for module, name in (own.split(":") for own in _OWN):
        found.append(getattr(importlib.import_module(f"{__name__}.{module}"), name))
    return found


def family_of(model_type: str) -> type[Family] | None:
    return next((family for family in families() if model_type in family.model_types), None)


def _checked(family: Any) -> type[Family]:
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError("it is not a subclass of Family")
    missing = [
        name for name in ("title", "model_types", "placeholder", "fillers") if not hasattr(family, name)
    ]
    if missing or inspect.isabstract(family):
        raise TypeError(f"it lacks {', '.join(missing + sorted(family.__abstractmethods__))}")
    return family
