"""The ready-made prompts for captions."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from vlmbatch.errors import RowError
from vlmbatch.models.prompter import Prompter
from vlmbatch.rows import MediaKind


@dataclass(frozen=True)
class StylePrompt:
    prompt: str
    max_tokens: int
    length: str  # which of its caption prompts to use, for a model that knows only fixed tasks
    tidy: Callable[[str], str] = str

    def prompt_for(self, model: Prompter, kinds: list[MediaKind]) -> str:
        if not kinds:
            raise RowError("manifest", "The row has neither media nor a prompt.")
        noun = "sound" if kinds[0] == "audio" else kinds[0]
        subject = f"this {noun}" if len(kinds) == 1 else f"these {noun}s"
        prompt = re.sub("shown|seen", "heard", self.prompt) if noun == "sound" else self.prompt
        return model.caption_prompts.get(self.length) or prompt.format(subject)


def _tags(text: str) -> str:
    """Small models write lists in many shapes. All come out as `a, b, c`."""
    tags = (
        re.sub(r"^\s*(\d+[.)]|[-*•#])", "", tag).strip(" .\"'[]")
        for tag in re.split(r"(?:,? and |[,;\n])", text)
    )
    return ", ".join(dict.fromkeys(tag.lower() for tag in tags if tag))


STYLES = {
    "short": StylePrompt("What is shown in {}? Answer in one sentence.", 64, "brief"),
    "detailed": StylePrompt("Describe {} in detail.", 384, "long"),
    "alt-text": StylePrompt("Write one sentence of alt text for {}.", 96, "brief"),
    "tags": StylePrompt("Which objects can be seen in {}? Give a very brief answer.", 64, "tags", _tags),
}
