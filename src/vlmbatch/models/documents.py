"""How each known document model is asked to write a page out, and in what form it answers."""

import re
from typing import Literal, NamedTuple


class DocumentStyle(NamedTuple):
    prompt: str
    form: Literal["doctags", "markdown"] = "markdown"  # Markdown may have its tables in HTML


DOCTAGS = DocumentStyle("Convert this page to docling.", "doctags")
_GENERAL = DocumentStyle(
    "Write out all the text of this page as Markdown, in reading order, with its headings, lists and tables. "
    "Write formulas in LaTeX. Add nothing of your own."
)
# By the model's name or type. The prompts are those that the models were trained with.
_STYLES = {
    "docling": DOCTAGS,
    "ovis.?ocr": DocumentStyle(
        "\nExtract all readable content from the image in natural human reading order and output the result "
        "as a single Markdown document. For charts or images, represent them using an HTML image tag: "
        '<img src="images/bbox_{left}_{top}_{right}_{bottom}.jpg" />, where left, top, right, bottom are '
        "bounding box coordinates scaled to [0, 1000). Format formulas as LaTeX. Format tables as HTML: "
        "<table>...</table>. Transcribe all other text as standard Markdown. Preserve the original text "
        "without translation or paraphrasing."
    ),
    "nanonets.?ocr": DocumentStyle(
        "Extract the text from the above document as if you were reading it naturally. Return the tables in "
        "html format. Return the equations in LaTeX representation."
    ),
    "glm.?ocr": DocumentStyle("Text Recognition:"),
    "paddle.?ocr.?vl": DocumentStyle("OCR:"),
}


def style_of(name: str) -> DocumentStyle:
    return next((style for pattern, style in _STYLES.items() if re.search(pattern, name.lower())), _GENERAL)
