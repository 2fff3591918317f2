"""How the families with grounding training are asked for boxes, and how their answers are read.

A family's coordinate space follows from the model's type, never from the numbers.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlmbatch.errors import RowError

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia

Edges = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the original
Numbers = tuple[float, ...]  # a box's four numbers, in the order in which they are written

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


@dataclass(frozen=True, slots=True)
class Convention:
    markup: str  # the prompt, with `{}` for the phrase
    scale: int | None  # the number that stands for the far edge; None for pixels of the resized image
    reader: Callable[[str], list[Numbers]] = in_brackets
    y_first: bool = False
    may_use_shares: bool = False  # the family's own scorer takes 0 to 1 as well
    max_tokens: int = 1024
    takes_questions: bool = True  # False for a model that knows only its fixed tasks

    def boxes(self, text: str, phrase: str, prepared: PreparedMedia) -> list[Edges] | None:
        """The answer's boxes, clamped, repeats included. None if it neither gives nor denies any."""
        answer = conclusion(text)
        if found := self.reader(answer):
            boxes = [self._edges(numbers, prepared) for numbers in found]
            return [box for box in boxes if box[0] < box[2] and box[1] < box[3]]
        return [] if says_absent(answer, phrase) else None

    def _edges(self, numbers: Numbers, prepared: PreparedMedia) -> Edges:
        if self.may_use_shares and max(numbers) <= 1:
            width = height = 1
        elif self.scale:
            width = height = self.scale
        elif prepared.seen_size:
            width, height = prepared.seen_size
        else:
            raise RowError("model", "The model's processor does not say to what size it resized the image.")
        xs, ys = (numbers[1::2], numbers[::2]) if self.y_first else (numbers[::2], numbers[1::2])
        left, top, right, bottom = prepared.content
        x1, x2 = sorted(_share(x / width, left, right) for x in xs)
        y1, y2 = sorted(_share(y / height, top, bottom) for y in ys)
        return x1, y1, x2, y2


def _share(place: float, start: float, end: float) -> float:
    return min(1.0, max(0.0, (place - start) / (end - start)))


_QWEN3 = Convention(
    'Locate every object that matches the description "{}" in the image. '
    "Report bbox coordinates in JSON format.",
    1000,
)
_INTERNVL = Convention(
    "Please provide the bounding box coordinate of the region this sentence describes: <ref>{}</ref>",
    1000,
    may_use_shares=True,
)
_GLM = Convention("Help me to locate {} in the image and give me its bounding boxes.", 1000, max_tokens=4096)
_GEMMA4 = Convention(
    'Detect every "{}" in the image. Give the bounding boxes as a JSON list with "box_2d" and "label".',
    1000,
    y_first=True,
)
_CONVENTIONS = {
    "qwen2_vl": Convention("Find <|object_ref_start|>{}<|object_ref_end|>", 1000),
    "qwen2_5_vl": Convention("Locate {} in this image and output the bbox coordinates in JSON format.", None),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _QWEN3),
    "paligemma": Convention("detect {}", 1024, in_tokens, y_first=True),
    "florence2": Convention("<OPEN_VOCABULARY_DETECTION>{}", 1000, in_tokens, takes_questions=False),
    **dict.fromkeys(["internvl", "internvl_chat"], _INTERNVL),
    **dict.fromkeys(["glm4v", "glm4v_moe"], _GLM),
    "deepseek_vl_v2": Convention("<|ref|>{}<|/ref|>.", 999),
    **dict.fromkeys(["gemma4", "gemma4_unified"], _GEMMA4),
}


def convention_of(model_type: str) -> Convention | None:
    return _CONVENTIONS.get(model_type)
