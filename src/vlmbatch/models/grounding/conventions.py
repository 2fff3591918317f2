"""Each family's prompt and coordinate space. They follow from the model's type, never from the numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlmbatch.errors import RowError
from vlmbatch.models.grounding import syntax

if TYPE_CHECKING:
    from vlmbatch.models.prompter import PreparedMedia

Edges = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the original


@dataclass(frozen=True, slots=True)
class Convention:
    markup: str  # the prompt, with `{}` for the phrase
    scale: int | None  # the number that stands for the far edge; None for pixels of the resized image
    reader: Callable[[str], list[syntax.Numbers]] = syntax.in_brackets
    y_first: bool = False
    may_use_shares: bool = False  # the family's own scorer takes 0 to 1 as well
    max_tokens: int = 1024
    takes_questions: bool = True  # False for a model that knows only its fixed tasks

    def boxes(self, text: str, phrase: str, prepared: PreparedMedia) -> list[Edges] | None:
        """The answer's boxes, clamped, repeats included. None if it neither gives nor denies any."""
        answer = syntax.conclusion(text)
        if found := self.reader(answer):
            boxes = [self._edges(numbers, prepared) for numbers in found]
            return [box for box in boxes if box[0] < box[2] and box[1] < box[3]]
        return [] if syntax.says_absent(answer, phrase) else None

    def _edges(self, numbers: syntax.Numbers, prepared: PreparedMedia) -> Edges:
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
    "paligemma": Convention("detect {}", 1024, syntax.in_tokens, y_first=True),
    "florence2": Convention("<OPEN_VOCABULARY_DETECTION>{}", 1000, syntax.in_tokens, takes_questions=False),
    **dict.fromkeys(["internvl", "internvl_chat"], _INTERNVL),
    **dict.fromkeys(["glm4v", "glm4v_moe"], _GLM),
    "deepseek_vl_v2": Convention("<|ref|>{}<|/ref|>.", 999),
    **dict.fromkeys(["gemma4", "gemma4_unified"], _GEMMA4),
}


def convention_of(model_type: str) -> Convention | None:
    return _CONVENTIONS.get(model_type)


def why_no_boxes(model_type: str) -> str:
    """Completes a sentence about a model that has no convention."""
    if model_type.startswith("molmo"):
        return "gives points, not boxes"
    if model_type.startswith("moondream"):
        return "is loaded by mlx-vlm without the weights that give boxes"
    return "has no known way to write boxes"
