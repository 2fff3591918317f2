"""A message as the text that mlx-vlm's chat template makes of it."""

from dataclasses import dataclass
from typing import Any

from mlx_vlm import prompt_utils
from mlx_vlm.generate.video import processor_handles_video

from vlmbatch.errors import RowError, describe


@dataclass(frozen=True)
class Turn:
    """The user's turn. Videos and sounds stand where the model's template puts them."""

    parts: list[str | None]  # defused text, or None for an image
    videos: int = 0
    sounds: int = 0


class Template:
    def __init__(self, processor: Any, config: Any) -> None:
        self._processor, self._config = processor, config
        model_type = str(config.model_type).lower()
        self.takes_one_image = model_type in {*prompt_utils.SINGLE_IMAGE_ONLY_MODELS, "florence2"}
        # mlx-vlm leaves out the media of a model that it does not list, though its template may have places.
        self._is_unlisted = model_type not in prompt_utils.MODEL_CONFIG
        holders = (processor, getattr(processor, "tokenizer", None))
        self._has_turns = any(getattr(holder, "chat_template", None) for holder in holders)
        self.takes_video = processor_handles_video(processor) and self._has_place(Turn(["."], videos=1))

    def text(self, turn: Turn, system: str | None) -> str:
        """The model's turn is left open. With no system turn to go in, `system` leads the user's text."""
        if system:
            if self._has_turns and system.strip() in (text := self._try(turn, system)):
                return text
            first = next((at for at, part in enumerate(turn.parts) if part is not None), len(turn.parts))
            parts = [*turn.parts[:first], f"{system}\n\n", *turn.parts[first:]]
            turn = Turn(parts, turn.videos, turn.sounds)
        try:
            return self._render(turn, None)
        except Exception as error:
            raise RowError(
                "unsupported", f"The model's chat template refuses it: {describe(error)}."
            ) from error

    def _has_place(self, turn: Turn) -> bool:
        return self._try(turn, None) not in ("", self._try(Turn(["."]), None))

    def _try(self, turn: Turn, system: str | None) -> str:
        try:
            return self._render(turn, system)
        except Exception:
            return ""

    def _render(self, turn: Turn, system: str | None) -> str:
        content: list[dict[str, str]] = []
        for part in turn.parts:
            if part is None:
                content.append({"type": "image"})
            elif content and "text" in content[-1]:
                content[-1]["text"] += part
            else:
                content.append({"type": "text", "text": part})
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": content})
        if self._is_unlisted and self._has_turns and None in turn.parts:
            return str(prompt_utils.get_chat_template(self._processor, messages, True, enable_thinking=False))
        return str(
            prompt_utils.apply_chat_template(
                self._processor,
                self._config,
                messages,
                num_images=turn.parts.count(None),
                num_audios=turn.sounds,
                enable_thinking=False,
                **({"video": ["video"] * turn.videos} if turn.videos else {}),
            )
        )
