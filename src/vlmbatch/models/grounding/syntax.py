"""The ways to write a box. Each reader gives the complete boxes of a text, as four numbers in its order."""

import re

Numbers = tuple[float, ...]

_NUMBER = r"""["']?(-?(?:\d{1,9}(?:\.\d*)?|\.\d+))["']?"""
_FOUR = r"\s*,\s*".join([_NUMBER] * 4)
_TWO = rf"{_NUMBER}\s*,\s*{_NUMBER}"
_IN_BRACKETS = re.compile(rf"[\[(<]\s*{_FOUR}\s*[\])>]|[\[(]\s*{_TWO}\s*[\])]\s*,\s*[\[(]\s*{_TWO}\s*[\])]")
_LABEL = re.compile(r'"label"\s*:\s*"(?:[^"\\]|\\.)*"|<\|ref\|>.*?<\|/ref\|>|<ref>.*?</ref>')
_BIN = re.compile(r"<loc_?(\d{1,4})>")
_BINS = re.compile(r"(<poly>)?((?:<loc_?\d{1,4}>\s*)+)(</poly>|<sep>)?")
_REASONING = re.compile(r"\A.*</think>|<think>.*\Z|<\|channel>.*?(?:<channel\|>|\Z)", re.DOTALL)
_FINAL = re.compile(r"<\|begin_of_box\|>(.*?)(?:<\|end_of_box\|>|\Z)", re.DOTALL)
_DRESSING = re.compile(r"```(?:json)?|<[^<>\s]{1,40}>")
_EMPTY = re.compile(r"""\W*(?:(?:null|none|n/?a|\w+["']?\s*:)\W*)*""", re.IGNORECASE)
_DENIAL = re.compile(
    r"\b(?:no|not|none|cannot|unable|nothing|absent)\b|n['’]t\b|没有|未找到|不存在", re.IGNORECASE
)


def conclusion(text: str) -> str:
    """The answer without the reasoning, in which a model may try boxes that it then rejects."""
    text = _REASONING.sub("", text)
    return " ".join(_FINAL.findall(text)) or text


def in_brackets(text: str) -> list[Numbers]:
    """`[1, 2, 3, 4]` in JSON or prose, or `(1,2),(3,4)`. JSON that was cut off is read as far as it goes."""
    found = _IN_BRACKETS.findall(_LABEL.sub("", text))
    return [tuple(float(number) for number in numbers if number) for numbers in found]


def in_tokens(text: str) -> list[Numbers]:
    """Four `<loc12>` tokens a box. A polygon gives the box around it."""
    boxes: list[Numbers] = []
    for opening, run, closing in _BINS.findall(text):
        bins = [float(number) for number in _BIN.findall(run)]
        if not (opening or closing):
            boxes += [tuple(bins[first : first + 4]) for first in range(0, len(bins) - 3, 4)]
        elif closing and len(bins) >= 4:
            boxes.append((min(bins[::2]), min(bins[1::2]), max(bins[::2]), max(bins[1::2])))
    return boxes


def says_absent(text: str, phrase: str) -> bool:
    """Whether an answer without boxes means that there are none: it is empty, an echo, or a denial."""
    if _BIN.search(text):
        return False
    plain = _DRESSING.sub(" ", _LABEL.sub("", text))
    plain = re.sub(rf"(?<!\w){re.escape(phrase)}(?!\w)", " ", plain, flags=re.IGNORECASE)
    if re.search(r"\d\s*,\s*\d", plain) or plain.count("[") != plain.count("]"):
        return False  # a broken box
    return bool(_EMPTY.fullmatch(plain) or _DENIAL.search(plain))
