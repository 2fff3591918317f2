"""Keeps an English caption to what can be seen: no guess at its meaning, and no thing that is not there.

A small model goes on to name what usually belongs in such a scene. Asked about each thing, it mostly knows.
"""

import re
from collections.abc import Collection

from vlmbatch.tasks import sentences

_GUESS = re.compile(
    r"\b(?:suggest\w*|indicating|impl(?:y|ies|ying)|symboliz\w*|evok\w*|convey(?:s|ing)|hint(?:s|ing)|likely"
    r"|possibly|probably|perhaps|presumably|might|may be|could be|seem\w*|appears?|as if|creating|adding"
    r"|giving (?:it|the|off)|making it|showcasing|highlighting|emphasizing|inviting|ready (?:to|for)"
    r"|(?:perfect|ideal|known) for|native to|atmosphere|ambiance)\b",
    re.IGNORECASE,
)
_COLOUR = r"(?:black|white|gr[ae]y|silver|gold|red|orange|yellow|green|blue|purple|pink|brown|beige|tan)"
_COLOURS = rf"{_COLOUR}(?:(?:,? and|,) {_COLOUR})+"  # which belong to one thing
_NO_PART_OF_A_NAME = (
    r"(?:an?|the|and|or|but|with|in|on|at|of|to|by|for|from|near|next|under|over|above|below|behind|beside"
    r"|around|against|along|across|through|down|up|into|onto|inside|outside|atop|among|while|as|that|which"
    r"|who|is|are|has|have|can|its?|his|her|their|them|there|he|she|they|one|some|lot|nearby|visible"
    r"|sits?|stands?|lies|rests?|holds?|rides?|walks?|hangs?"
    r"|(?!(?:build|ceil|cloth|paint|rail|din|liv|park|cutt)ing)\w{2,}ing"
    r"|(?!red\b|bed\b)\w+ed(?= (?:an?|the|in|on|with|by|at|to|around)\b))\b"
)
_NUMBER = r"(?:a few|an?|two|three|four|some|several|many) "
_THING = re.compile(
    rf"\b{_COLOURS}|(?:\b{_NUMBER}|(?:,|\b(?:with|and|(?:hold|wear|carry|rid|us|includ)ing)) (?:{_NUMBER})?)"
    rf"(?P<thing>(?:(?!{_NO_PART_OF_A_NAME})(?:{_COLOURS}|[\w'’-]+)\b ?){{1,4}})",
    re.IGNORECASE,
)
_ASIDE = re.compile(
    rf"{_COLOURS}|(?P<start>,| (?:and|with|while|which|that|near|next to|in front of|beside|behind) )"
)
_PLACE = re.compile(r" (?:around|on|at|in|under|by) (?:an?|two|some) \Z")  # that ends before a thing
_LAST_OF_A_LIST = re.compile(r", (?=an? [\w-]+(?: [\w-]+){0,2}\Z)")
# The words that led on to what is cut, as in "a street lined".
_LEADS_ON = re.compile(r"(?:,| (?:is|are|being|that|which|and|\w{3,}ed|set|sits?|stands?))+\Z")


def things_in(caption: str, known: str = "") -> list[str]:
    """Leaves out those whose noun is in the `known` text, such as a product's name."""
    words, things = set(re.findall(r"[\w'’-]+", known.lower())), map(_name, _named(caption))
    return list(dict.fromkeys(thing for thing in things if thing.split()[-1] not in words))


def only_visible(caption: str, missing: Collection[str]) -> str:
    """Drops each sentence that guesses or names a `missing` thing. The first only ends before that part."""
    first, *others = sentences.split(caption) or [""]
    for doubt in _doubts(first, missing):
        asides = [one.start() for one in _ASIDE.finditer(first) if one["start"] and one.end() <= doubt]
        asides = asides or [one.start() for one in _PLACE.finditer(first[:doubt])]
        # What comes before those is the caption's subject, which has nothing to stand in for it.
        if asides and len(first[: asides[-1]].split()) > 2:
            kept = _LAST_OF_A_LIST.sub(" and ", _LEADS_ON.sub("", first[: asides[-1]]))
            return f"{kept}."  # the other sentences may speak of what is gone
    return "".join([first, *(one for one in others if not _doubts(one, missing))])


def _doubts(sentence: str, missing: Collection[str]) -> list[int]:
    """Gives where a sentence guesses, names what is missing, or starts to list the same thing again."""
    places, named = [one.start() for one in _GUESS.finditer(sentence)], set()
    for found in _named(sentence):
        if _name(found) in missing or (_name(found) in named and found[0].startswith(",")):
            places.append(found.start("thing"))
        named.add(_name(found))
    return sorted(places)


def _named(text: str) -> list[re.Match[str]]:
    return [found for found in _THING.finditer(text) if found["thing"]]


def _name(found: re.Match[str]) -> str:
    return found["thing"].strip().lower()
