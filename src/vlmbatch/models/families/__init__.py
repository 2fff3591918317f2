"""The families that the engine batches: our own, and those that other packages register."""

import importlib
import logging
from importlib.metadata import entry_points

from vlmbatch.errors import describe
from vlmbatch.models.family import Family

ENTRY_POINTS = "vlmbatch.families"
_OWN = ("smolvlm:SmolVlm",)


def families() -> list[type[Family]]:
    """Registered ones come first, so that they can take the place of ours."""
    found = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            found.append(entry.load())
        except Exception as error:
            logging.getLogger("vlmbatch").warning(
                "The family %s cannot be loaded: %s.", entry.name, describe(error)
            )
    for module, name in (own.split(":") for own in _OWN):
        found.append(getattr(importlib.import_module(f"{__name__}.{module}"), name))
    return found


def family_of(model_type: str) -> type[Family] | None:
    return next((family for family in families() if model_type in family.model_types), None)
