import json
from typing import Annotated, Any

from vlmbatch.cli.flags import switch

_HEADINGS = ("Family", "model_type", "Video frames", "Boxes", "Run on real weights")
_NOTES = """
All of these are batched, and do every task on one image, several images, video or text. None hears audio.
Any other model that mlx-vlm loads runs too, row by row and more slowly."""


def models(as_json: Annotated[bool, switch("--json", "Print a JSON list.")] = False) -> None:
    """List the families of models that are batched, and what each can do.

    \b
    Examples:
      vlmbatch models
      vlmbatch models --json | jq '.[].model_types'
    """
    found = _describe()
    if as_json:
        print(json.dumps(found))
        return
    rows = [_HEADINGS, *map(_cells, found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print(_NOTES)


def _describe() -> list[dict[str, Any]]:
    from vlmbatch.models.families import families
    from vlmbatch.models.grounding import convention_of

    found, taken = [], set[str]()
    for family in families():
        if own := [name for name in family.model_types if name not in taken]:
            taken.update(own)
            found.append(
                {
                    "family": family.title,
                    "model_types": own,
                    "video": family.video,
                    "boxes": "native" if convention_of(own[0]) else "relevance",
                    # What is known of a family says nothing about one that is derived from it.
                    "real_weights": vars(family).get("has_run_on_real_weights", False),
                }
            )
    return found


def _cells(one: dict[str, Any]) -> tuple[str, ...]:
    proven = "yes" if one["real_weights"] else "no"
    return one["family"], ", ".join(one["model_types"]), one["video"], one["boxes"], proven
