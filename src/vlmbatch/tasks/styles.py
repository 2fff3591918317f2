"""The ready-made prompts for captions, and how their answers are tidied.

An output goes on in the version of its style that it began with, so a released version never changes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from vlmbatch.errors import RowError
from vlmbatch.models.prompter import Prompter
from vlmbatch.rows import MediaKind
from vlmbatch.tasks import sentences, tags


@dataclass(frozen=True)
class StylePrompt:
    prompt: str
    max_tokens: int
    length: str  # which of its caption prompts to use, for a model that knows only fixed tasks
    tidy: Callable[[str, bool], str] = sentences.tidy  # is given the text, and whether it was cut off
    settled: Callable[[str], str] = sentences.settled  # the part of a growing text that `tidy` will keep
    lead: str = ""  # the start of the model's answer
    is_complete: Callable[[str], bool] | None = None

    @property
    def is_prose(self) -> bool:
        return self.tidy is sentences.tidy

    def prompt_for(self, model: Prompter, kinds: list[MediaKind]) -> str:
        if not kinds:
            raise RowError("manifest", "The row has neither media nor a prompt.")
        noun = "sound" if kinds[0] == "audio" else kinds[0]
        subject = f"this {noun}" if len(kinds) == 1 else f"these {noun}s"
        prompt = re.sub("shown|seen", "heard", self.prompt) if noun == "sound" else self.prompt
        return model.caption_prompts.get(self.length) or prompt.format(subject)


def _first_tags(text: str, is_cut_off: bool) -> str:
    """Small models write lists in many shapes. All come out as `a, b, c`."""
    found = (
        re.sub(r"^\s*(\d+[.)]|[-*•#])", "", tag).strip(" .\"'[]")
        for tag in re.split(r"(?:,? and |[,;\n])", text)
    )
    return ", ".join(dict.fromkeys(tag.lower() for tag in found if tag))


def _as_written(text: str, is_cut_off: bool) -> str:
    return text


def _nothing(text: str) -> str:
    return ""


_FIRST_STYLES = {
    "short": StylePrompt("What is shown in {}? Answer in one sentence.", 64, "brief", _as_written, str),
    "detailed": StylePrompt("Describe {} in detail.", 384, "long", _as_written, str),
    "alt-text": StylePrompt("Write one sentence of alt text for {}.", 96, "brief", _as_written, str),
    "tags": StylePrompt(
        "Which objects can be seen in {}? Give a very brief answer.", 64, "tags", _first_tags, _nothing
    ),
}
STYLES = {
    "short": StylePrompt("What is shown in {}? Answer in one sentence.", 64, "brief"),
    "detailed": StylePrompt("Describe {} in detail.", 384, "long"),
    "alt-text": StylePrompt("Write one sentence of alt text for {}.", 96, "brief"),
    "tags": StylePrompt(
        "Write keywords for {}, separated by commas.",
        96,
        "tags",
        tags.tidy,
        tags.settled,
        lead="Keywords:",
        is_complete=tags.is_complete,
    ),
}
STYLE_VERSIONS = {1: _FIRST_STYLES, 2: STYLES}
LATEST_VERSION = max(STYLE_VERSIONS)
