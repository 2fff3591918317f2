"""Tells from an English question's form what it asks for, and what it takes for granted.

A question that fits none of these forms, or is in another language, is put to the model as it is.
"""

import re
from dataclasses import dataclass
from typing import Literal

from vlmbatch.tasks.yes_no import presence_question

_PARTS = re.compile(
    r"(?P<context>(?:[^?]*(?:[.!:]\s+|\n))?(?:(?:in|on|from|looking|based|judging) [^,?]*, )?)"
    r"(?P<question>[^?\n]+?) ?(?:\?(?P<after>[^?]*)|\.?)",
    re.IGNORECASE,
)
_BRIEF = re.compile(  # an instruction that a bare answer follows
    r"(?:\W*\b(?:please|answer|reply|respond|say|give|just|only|with|in|as|using|an?|the|one|single|word|very"
    r"|yes|or|no|brief|briefly|short|number|integer|digits?|count)\b)*\W*",
    re.IGNORECASE,
)
_CLOSED = re.compile(
    r"(?:is|are|was|were|does|did|has|should|(?:do|have|can|could|will|would)(?! you\b(?! see\b))) ",
    re.IGNORECASE,
)
_NOT_ONLY_CLOSED = re.compile(r"\b(?:or|what|which|who|where|when|why|how|if)\b", re.IGNORECASE)
_OPTION = r"(?:an? )?[\w-]+"
_ALTERNATIVES = re.compile(
    r"(?P<stem>(?:is|are|was|were) (?:it|they|this|(?:this|the) [\w-]+)(?: taken)?) "
    rf"(?P<options>(?:{_OPTION}, )*{_OPTION},? or (?!not\b){_OPTION})",
    re.IGNORECASE,
)
_IN_VIEW = r"(?:visible|shown|seen|present|pictured|depicted|there)"
_PICTURE = re.compile(
    rf"(?: {_IN_VIEW})*(?: in total)?"
    r"(?: (?:in|on) (?:the|this) (?:image|photo|photograph|picture|frame|scene))?\Z",
    re.IGNORECASE,
)
_COUNT = re.compile(
    r"how many (?P<things>.+?)(?: (?:(?:are|is)(?: there)?|(?:can|do) you (?:see|count)|can be seen|appear)"
    r"(?P<rest>| .+)| (?P<verb>do|does) (?P<owner>.+) (?P<have>have|show|contain)(?P<place>| .+))?",
    re.IGNORECASE,
)
_THING = r"the (?P<thing>(?:[\w{}-]+ ){0,2}?[\w{}-]+)"
_DOING = "do|hold|wear|carry|eat|drink|rid|look|read|play|us|sitt|stand|ly|go|say|show|mak|watch|driv"
_END = r"(?: (?:in|on|at|near|next|behind|under|by|with|made|located)\b.*)?"
_PRESUPPOSING = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:what|who|where|why) (?P<verb>is|are) {_THING} (?:{_DOING})ing\b.*",
        rf"what (?:is|are) (?:the \w+(?: \w+)? of {_THING}{_END})",
        rf"what (?:is|are) {_THING}['’]s .+",
        rf"(?:where|(?:what|which|how) \w+) (?P<verb>is|are) {_THING}{_END}",
        rf"what (?P<verb>does|do) {_THING} \w+",
        r"(?:what|which) (?:kind|type|breed|species) of (?P<thing>[\w{}-]+(?: \w+)??) (?P<verb>is|are) .+",
    )
]
# What every picture has, although a model may deny it.
_ALWAYS_THERE = re.compile(
    r"\b(?:main|image|photo|photograph|picture|video|clip|scene|frame|shot|view|subject|object|item|product"
    r"|thing|background|foreground|weather|light|lighting|place|location|setting|environment|event|activity"
    r"|content|quality|colou?r|mood|style|camera|material|day)s?\b",
    re.IGNORECASE,
)
_UNITS = re.compile(  # which are counted, but not seen
    r"\b(?:calorie|year|month|week|day|hour|minute|second|time|degree|gram|kilo\w*|\w*met(?:er|re)|inche|feet"
    r"|mile|pound|dollar|euro|cent|point|pixel|serving|statu|clas)s?\b",
    re.IGNORECASE,
)
_COUNTED = re.compile(
    r"(?:(?:the |total )*(?:number|count|num|no\.?) of|num|n|count) (?P<things>.+)"
    r"|(?P<thing>.+) count",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Form:
    kind: Literal["closed", "choice", "count", "open"]  # a closed question asks for yes or no
    is_plain: bool = False  # it asks for the yes, the no or the number, and nothing more
    question: str = ""  # the text up to its question mark; empty where it asks several
    premise: str = ""  # a closed question: whether what it asks about is there
    denial: str = ""  # the answer where that is not there
    options: tuple[tuple[str, str], ...] = ()  # of a choice: each with its own closed question


def form_of(text: str) -> Form:
    if text.count("?") > 1 or not (parts := _PARTS.fullmatch(text.strip())):
        return Form("open")
    context, asked, after = parts["context"], parts["question"], parts["after"]
    is_plain, question = bool(_BRIEF.fullmatch(after or "")), f"{context}{asked}?"
    if is_plain and "yes" not in (after or "").lower() and (choice := _ALTERNATIVES.fullmatch(asked)):
        options = re.split(r",? or |, ", choice["options"])
        closed = tuple((one[0].upper() + one[1:], f"{context}{choice['stem']} {one}?") for one in options)
        return Form("choice", True, question, options=closed)
    if _CLOSED.match(asked) and (after is not None or asked.lower().startswith(("is ", "are ", "does "))):
        is_only_closed = "yes or no" in (after or "").lower() or not _NOT_ONLY_CLOSED.search(asked)
        return Form("closed", is_plain and is_only_closed, question)
    if count := _COUNT.fullmatch(asked):
        if re.search(r"\b(?:what|which|where|how)\b", asked[8:]):
            return Form("open", question=question)
        if count["owner"]:
            premise = "{verb} {owner} {have} any {things}{place}?".format_map(count)
        else:
            premise = _are_there_any(count["things"] + (count["rest"] or ""))
        premise = "" if _UNITS.search(count["things"]) else context + premise[0].upper() + premise[1:]
        return Form("count", is_plain, question, premise, "0")
    for pattern in _PRESUPPOSING:
        if (found := pattern.fullmatch(asked)) and not _ALWAYS_THERE.search(thing := found["thing"]):
            is_plural = (found.groupdict().get("verb") or "").lower() in ("are", "do")
            denial = f"There {'are' if is_plural else 'is'} no {thing}."
            return Form(
                "open", False, question, context + presence_question(thing, is_plural or None), denial
            )
    return Form("open", question=question if after is not None else text)


def count_question(name: str, description: str) -> str:
    """Gives the question for a whole number that counts things, going by its description or its name."""
    names_nothing = not description or re.match(
        r"how many(?: (?:are|is|can|do)\b|\W*\Z)", description.lower()
    )
    if not names_nothing and (form := form_of(description)).kind == "count":
        return form.question
    for text in ("" if names_nothing else description.rstrip(". "), name):
        if found := _COUNTED.fullmatch(text):
            things = found["things"] or _plural(found["thing"])
            return f"How many {_PICTURE.sub('', things, count=1)} are there?"
    is_plural = name.endswith(("s", "people", "children", "men")) and not _UNITS.search(name)
    return f"How many {name} are there?" if is_plural and names_nothing else ""


def _are_there_any(things: str) -> str:
    return presence_question(_PICTURE.sub("", things, count=1), is_plural=True)


def _plural(thing: str) -> str:
    if thing.endswith(("person", "people")):
        return f"{thing[:-6]}people"
    return f"{thing}es" if thing.endswith(("us", "ss", "x", "ch", "sh")) else f"{thing.removesuffix('s')}s"
