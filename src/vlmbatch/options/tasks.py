"""Each task's own options. The task's class derives from its group."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from vlmbatch.options.declare import Option, Options, Setting, absolute_path
from vlmbatch.options.run import AllowPaths, Encoding, NoRemote, Seed


def _not_empty(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("a string or a list of strings, and not empty")
    return str(value)


System = Annotated[str | None, Setting("A system prompt.", "TEXT")]
MaxTokens = Annotated[
    int | None, Setting("Most tokens in an answer. The default suits the task.", "N", least=1)
]
Embeddings = Annotated[bool, Setting("Add the model's vector of each row, at no second encoding.")]
TextColumn = Annotated[str | None, Setting("The column with each row's accompanying text.", "NAME")]
CaptionPrompt = Annotated[
    str | None,
    Setting(
        "Your own prompt, or with --style an addition to it. {name} is filled from the row's column.",
        "TEXT",
        group="prompt",
        has_column=True,
    ),
]
CaptionStyle = Annotated[
    Literal["short", "detailed", "alt-text", "lora", "tags"] | None,
    Setting("A ready prompt. Default: short.", group="prompt", has_column=True),
]


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options):
    """The options of the tasks in which the model writes text."""

    max_tokens: MaxTokens = None
    temperature: Annotated[float, Setting("0 takes the likeliest token.", "T", least=0)] = 0.0
    top_p: Annotated[
        float, Setting("Sample from the likeliest tokens that add up to this.", "P", above=0, most=1)
    ] = 1.0
    seed: Seed = 0
    system: System = None
    stop: Annotated[tuple[str, ...], Setting("End an answer at this text.", "TEXT", parse=_not_empty)] = ()
    repetition_penalty: Annotated[float, Setting("Above 1 discourages repeats.", "X", above=0)] = 1.0
    logprobs: Annotated[bool, Setting("Add each token's log-probability.")] = False
    embeddings: Embeddings = False
    columns_win: bool = False  # a row's own prompt, question or query beats the task's

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_without("temperature", "top_p")

    def settings(self) -> dict[str, Any]:
        # The seed of a preview must not tie its output to it.
        return super().settings() | ({} if self.temperature else {"seed": 0})


@dataclass(frozen=True)
class CaptionOptions(GenerationOptions):
    prompt: CaptionPrompt = None
    style: CaptionStyle = None


@dataclass(frozen=True)
class ClassifyOptions(Options):
    labels: Annotated[
        Any,
        Setting(
            "A file with a label, or `name: description`, on each line; or a list.",
            "FILE|a,b,c",
            may_be_path=True,
        ),
    ] = None
    other: Annotated[str | None, Setting("The label for rows that no label fits.", "NAME")] = None
    examples: Annotated[
        Path | None,
        Setting(
            "Learn from a folder for each label, or a manifest or corrected result with a label column.",
            "DIR|MANIFEST",
            parse=absolute_path,
        ),
    ] = None
    precision: Annotated[
        float | None,
        Setting("Label only the rows for which --examples can promise this precision.", "P", above=0, most=1),
    ] = None
    prompt: Annotated[str | None, Setting("The question that the labels answer.", "TEXT")] = None
    text_column: TextColumn = None
    multi_label: Annotated[bool, Setting("Judge each label alone; a row may get several.")] = False
    top_k: Annotated[int | None, Setting("Keep only the K best scores.", "K", least=1)] = None
    min_score: Annotated[
        float | None, Setting("Below this probability, give no label.", "P", least=0, most=1)
    ] = None
    truth_column: Annotated[
        str | None, Option("Print the accuracy against this column.", "NAME", only="cli")
    ] = None
    system: System = None
    embeddings: Embeddings = False
    encoding: Encoding = None
    no_remote: NoRemote = False  # the examples are fetched under the same limits as the rows
    allow_paths: AllowPaths = ()


@dataclass(frozen=True)
class AskOptions(GenerationOptions):
    questions: Annotated[
        tuple[str, ...],
        Setting(
            "What to ask. Default: the row's question or questions column.",
            "TEXT",
            ("-q", "--question"),
            group="questions",
            has_column=True,
        ),
    ] = ()
    schema: Annotated[Any, Setting("A JSON Schema that every answer must fit.", "FILE", may_be_path=True)] = (
        None
    )
    questions_file: Annotated[
        Path | None,
        Option(
            "A file with a question on each line.",
            "FILE",
            ("--questions",),
            group="questions",
            has_column=True,
            only="cli",
        ),
    ] = None
    encoding: Encoding = None
    ocr: Annotated[
        Literal["auto", "always", "never"],
        Setting(
            "Give the model the picture's text too. auto: where there is print, or a question is about it."
        ),
    ] = "auto"


@dataclass(frozen=True)
class LocalizeOptions(GenerationOptions):
    queries: Annotated[
        tuple[str, ...],
        Setting(
            "What to find. Default: the row's query column.", "PHRASE", ("-q", "--query"), has_column=True
        ),
    ] = ()
    method: Annotated[
        Literal["auto", "detector", "native", "relevance"],
        Setting("detector: a model made for boxes. native: a generative model's own. relevance: coarse."),
    ] = "auto"
    min_score: Annotated[
        float | None, Setting("Keep only the boxes with at least this score.", "P", least=0, most=1)
    ] = None
    draw: Annotated[
        Path | None, Setting("Write each image here, with its boxes.", "DIR", parse=absolute_path)
    ] = None
    heatmaps: Annotated[
        Path | None, Setting("Write each image here, with its relevance map.", "DIR", parse=absolute_path)
    ] = None
    box_format: Annotated[
        Literal["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma4", "internvl", "glm4v"] | None,
        Setting("The family whose boxes the model writes. Default: known from its type or name."),
    ] = None


@dataclass(frozen=True)
class EmbedOptions(Options):
    pool: Annotated[
        Literal["vision", "mean", "last"],
        Setting(
            "vision: the vision tower, or a dual encoder. mean, last: the language model, with the text."
        ),
    ] = "vision"
    prompt: Annotated[
        str | None, Setting("Text to embed with each row. {name} is filled from its column.", "TEXT")
    ] = None
    text_column: TextColumn = None


@dataclass(frozen=True)
class InspectOptions(Options):
    """It has none."""


@dataclass(frozen=True)
class OcrOptions(Options):
    markdown: Annotated[bool, Setting("Write headings, lists and tables, with a document model.")] = False
    max_tokens: MaxTokens = None


TASK_OPTIONS: dict[str, type[Options]] = {
    "caption": CaptionOptions,
    "classify": ClassifyOptions,
    "ask": AskOptions,
    "localize": LocalizeOptions,
    "embed": EmbedOptions,
    "ocr": OcrOptions,
    "inspect": InspectOptions,
}
