"""The families that the engine batches: our own, and those that other packages register."""

import inspect
import logging
from importlib.metadata import entry_points
from typing import Any

from vlmbatch.errors import describe
from vlmbatch.models.families.gemma3 import Gemma3
from vlmbatch.models.families.gemma4 import Gemma4
from vlmbatch.models.families.llava import Llava, LlavaNext
from vlmbatch.models.families.paligemma import PaliGemma
from vlmbatch.models.families.qwen import Qwen2Vl, Qwen3Vl, Qwen3VlMoe, Qwen25Vl, Qwen35, Qwen35Moe
from vlmbatch.models.families.smolvlm import SmolVlm, SmolVlm2
from vlmbatch.models.family import Family

ENTRY_POINTS = "vlmbatch.families"
_BUILT_IN = (
    SmolVlm,
    SmolVlm2,
    Qwen2Vl,
    Qwen25Vl,
    Qwen3Vl,
    Qwen3VlMoe,
    Qwen35,
    Qwen35Moe,
    Gemma3,
    Gemma4,
    PaliGemma,
    Llava,
    LlavaNext,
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
    return [*found, *_BUILT_IN]


def family_of(model_type: str) -> type[Family] | None:
    return next((family for family in families() if model_type in family.model_types), None)


def _checked(family: Any) -> type[Family]:
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError("it is not a subclass of Family")
    if unused := [name for name in dir(family) if name == "least_size" or name.startswith("show_")]:
        raise TypeError(f"nothing calls its {unused[0]}; the release notes give that method's name")
    missing = [
        name for name in ("title", "model_types", "placeholder", "fillers") if not hasattr(family, name)
    ]
    if missing or inspect.isabstract(family):
        raise TypeError(f"it lacks {', '.join(missing + sorted(family.__abstractmethods__))}")
    return family
