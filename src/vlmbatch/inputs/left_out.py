"""The kinds of files that a walk leaves out, and the options that would take them."""

from collections import Counter

from vlmbatch.errors import option_name
from vlmbatch.inputs.names import KINDS, extension
from vlmbatch.options import InputOptions

HIDDEN = "/hidden"  # no extension can be this
_KINDS_NAMED = 3


def kind_left_out(name: str, is_hidden: bool, has_signature: bool) -> str:
    """Return the extension under which a file is counted, HIDDEN, or "" for a file of no clear kind."""
    ending = extension(name.rpartition("/")[2])
    return HIDDEN if is_hidden else ending if has_signature and ending.isalnum() and len(ending) <= 10 else ""


def describe_left_out(left_out: Counter[str], options: InputOptions) -> list[str]:
    """Put the kinds that an option would take first, then the commonest extensions, then the rest."""
    kinds: Counter[tuple[str, str]] = Counter()  # by noun, and by what would take them
    others: Counter[str] = Counter()
    for ending, count in left_out.items():
        if ending == "pdf" and not options.pages:
            kinds["PDF", option_name("pages")] += count
        elif KINDS.get(ending) == "audio":
            kinds["audio file", "a manifest"] += count
        elif ending in KINDS:
            kinds[KINDS[ending], option_name("media", "all")] += count
        elif ending not in ("", HIDDEN):
            others[ending] += count
    phrases = [
        f"{_counted(count, noun)} ({taker} takes {'it' if count == 1 else 'them'})"
        for (noun, taker), count in kinds.most_common()
    ]
    named = others.most_common(_KINDS_NAMED)
    for ending, count in named:
        advice = " (read only when named)" if ending in ("parquet", "tar") else ""
        phrases.append(_counted(count, f".{ending} file") + advice)
    rest = left_out[""] + others.total() - sum(count for _, count in named)
    counts = {"other file": rest, "hidden or system item": left_out[HIDDEN]}
    return phrases + [_counted(count, noun) for noun, count in counts.items() if count]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
