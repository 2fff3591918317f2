"""Flag values that are more than a number or a word."""

import math
import re
from collections.abc import Callable

import typer

from vlmbatch.job.spec import Shard

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def size(text: str) -> int:
    """`2GB` is 2 * 1000**3 bytes, and `2GiB` 2 * 1024**3."""
    if match := _SIZE.fullmatch(text.strip()):
        power = " kmgt".index((match[2] or " ").lower())
        if (count := float(match[1]) * (1024 if match[3] else 1000) ** power) >= 1 and (
            power or count >= 1000
        ):
            return round(count)
    raise typer.BadParameter(f"{text!r} is not a size with a unit, such as 500MB or 2GB.")


def batch_size(text: str) -> int | None:
    if text.strip().lower() == "auto":
        return None
    if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*", text):
        raise typer.BadParameter(f"{text!r} is neither auto nor a whole number from 1.")
    return int(text)


def shard(text: str) -> Shard:
    match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if match is None or not int(match[1]) < int(match[2]):
        raise typer.BadParameter(f"{text!r} is not K/N with K from 0 to N-1, such as 0/4.")
    return Shard(int(match[1]), int(match[2]))


def positive(number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise typer.BadParameter(f"{number} is not a number above 0.")
    return number


def checked(parse: Callable[[str], object]) -> Callable[[str | None], str | None]:
    """A flag's callback, so that a bad value is refused under the flag's name."""

    def check(text: str | None) -> str | None:
        if text is not None:
            parse(text)
        return text

    return check
