"""The ready-made prompts for captions, and how their answers are tidied."""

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
    is_checked: bool = False  # it keeps only what the model confirms

    @property
    def is_prose(self) -> bool:
        return self.tidy is not tags.tidy

    def prompt_for(self, model: Prompter, kinds: list[MediaKind]) -> str:
        if not kinds:
            raise RowError("manifest", "The row has neither media nor a prompt.")
        noun = "sound" if kinds[0] == "audio" else kinds[0]
        subject = f"this {noun}" if len(kinds) == 1 else f"these {noun}s"
        prompt = re.sub("shown|seen", "heard", self.prompt) if noun == "sound" else self.prompt
        return model.caption_prompts.get(self.length) or prompt.format(subject)


STYLES = {
    "short": StylePrompt("What is shown in {}? Answer in one sentence.", 64, "brief"),
    "detailed": StylePrompt("Describe {} in detail.", 384, "long"),
    "alt-text": StylePrompt("Write one sentence of alt text for {}.", 96, "brief", is_checked=True),
    "lora": StylePrompt(
        "Describe {} in two sentences.",
        160,
        "brief",
        sentences.first_two,
        is_complete=sentences.is_past_two,
        is_checked=True,
    ),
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
