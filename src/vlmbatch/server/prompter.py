"""A server's model as the tasks see it. Media becomes plain JPEGs of its pixels, and nothing else of it."""

import base64
import math
import re
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Generate, Prompt, Visual
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size
from vlmbatch.models.grounding import Convention, convention_of
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter, visuals_of
from vlmbatch.models.vocabulary import LONGEST_TEXT
from vlmbatch.options import Detail
from vlmbatch.server.chat import ChatPrompt, Turn

_PIXELS = {"low": 512**2, "medium": 1024**2, "high": 2048**2}
_QUALITY = 90
_LEAST_SIDE, _LONGEST_SIDE = 32, 8000  # servers refuse others
# Qwen2.5-VL's boxes are in pixels of what it sees. No server resizes a picture that keeps to these.
_PATCH, _MOST_PATCHES = 28, 1280
_BOX_FORMATS = {  # by the model's name
    r"qwen[-_ ]?3([-_ ]?vl|[._]5(?!b))": "qwen3_vl",
    r"qwen[-_ ]?2[._]?5[-_ ]?vl": "qwen2_5_vl",
    r"qwen[-_ ]?2[-_ ]?vl": "qwen2_vl",
    r"(?<![a-z])gemma[-_ ]?4(?!b)": "gemma4",
    r"internvl": "internvl",
    r"glm[-_ ]?4\.\dv": "glm4v",
}
# A server reads these in any text as the special tokens that they spell.
_SPECIAL = re.compile(
    r"<(?=[|｜]|\w+\|>|/?(?:s|bos|eos|image|video|audio|think|img|IMG_CONTEXT)>|__\w+__>"
    r"|(?:start|end)_of_\w+>|\w*image\w*>)|\[(?=/?(?:INST|IMG|THINK)\]|img-\d+\])"
)


class ServerPrompter(Prompter):
    is_remote, can_score, gives_attention = True, False, False
    vision_width = language_width = None
    context = LONGEST_TEXT  # only the server knows
    follows_schemas = gives_logprobs = False  # until the server has shown otherwise

    def __init__(self, name: str, detail: Detail) -> None:
        self.model_type, self.detail = name, detail

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        scale = min(1, math.sqrt(_PIXELS[detail or self.detail] / (width * height)))
        return max(1, round(width * scale)), max(1, round(height * scale))

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        size = self.min_size(picture.width, picture.height, detail)
        scale = min(max(1, _LEAST_SIDE / min(size)), _LONGEST_SIDE / max(size))
        width, height = (max(_LEAST_SIDE, round(side * scale)) for side in size)
        return _as_jpeg(picture, (width, height))

    def preprocess_for_boxes(self, picture: Picture, convention: Convention) -> PreparedMedia:
        if convention.scale:
            return self.preprocess(picture)
        size = self.min_size(picture.width, picture.height)
        scale = min(1 / _PATCH, math.sqrt(_MOST_PATCHES / math.prod(size)))
        width, height = (_PATCH * max(3, int(side * scale)) for side in size)
        return _as_jpeg(picture, (width, height))

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        frames = [self.preprocess_picture(frame, "low") for frame in clip.frames]
        times = ", ".join(f"{time:.1f}" for time in clip.times)
        return PreparedMedia("video", visuals_of(frames), f"These are frames of a video, at {times} seconds:")

    def prompt(
        self, message: Message, system: str | None = None, answer: str = "", markup: str = ""
    ) -> ChatPrompt:
        """The API has no way to begin the model's turn, so `answer` is left out."""
        parts: list[Turn] = []
        for place, part in enumerate(message, 1):
            text = _as_text(part) if isinstance(part, str) else part.markup
            text = markup.replace("{}", text) if markup and place == len(message) else text
            parts += [{"type": "text", "text": text}] if text else []
            for visual in visuals_of([part]):
                parts.append({"type": "image_url", "image_url": visual.pixels})
        visuals, texts = visuals_of(message), [part["text"] for part in parts if "text" in part]
        turns: list[Turn] = [{"role": "system", "content": _as_text(system)}] if system else []
        turns.append({"role": "user", "content": parts if visuals else "".join(texts)})
        return ChatPrompt(
            visuals=visuals, turns=tuple(turns), text="\n".join([_as_text(system or ""), *texts])
        )

    def fitted(self, prompt: Prompt, goal: Generate) -> Generate:
        return goal

    def check_schema(self, schema: dict[str, Any]) -> None:
        """Any answer can be checked against it afterwards."""

    @property
    def box_convention(self) -> Convention | None:
        formats = (one for name, one in _BOX_FORMATS.items() if re.search(name, self.model_type.lower()))
        return convention_of(next(formats, ""))


def _as_jpeg(picture: Picture, size: Size) -> PreparedMedia:
    """Pillow's encoder would hold the interpreter's lock, and can write metadata."""
    image = (
        picture.image if picture.image.size == size else picture.image.resize(size, Image.Resampling.BICUBIC)
    )
    file = imagecodecs.jpeg8_encode(np.asarray(image), level=_QUALITY)
    url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
    return PreparedMedia("image", (Visual(picture.digest, 0, 0, {"url": url}),), seen_size=size)


def _as_text(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise RowError("too_large", f"The prompt is over the limit of {LONGEST_TEXT:,} characters.")
    return _SPECIAL.sub("\\g<0>\u200b", text.encode(errors="replace").decode())
