"""A message as the text that a model's chat template makes of it."""

import functools
from typing import Any

from vlmbatch.errors import RowError, describe


class Chat:
    def __init__(self, processor: Any, placeholder: str, **variables: Any) -> None:
        """`placeholder` is what the template writes for an image. `variables` go to the template."""
        self._renderer = processor if getattr(processor, "chat_template", None) else processor.tokenizer
        self._placeholder, self._variables = placeholder, variables
        self._frame = functools.lru_cache(maxsize=256)(self._render)

    def text(self, parts: list[tuple[bool, str]], system: str | None) -> str:
        """Each part is media's markup (True) or defused text. The model's turn is left open."""
        shape = tuple(None if is_media else text for is_media, text in parts)
        markups = [text for is_media, text in parts if is_media]
        pieces = self._frame(shape, system)
        return "".join(piece + markup for piece, markup in zip(pieces, [*markups, ""], strict=True))

    def _render(self, shape: tuple[str | None, ...], system: str | None) -> list[str]:
        content = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in shape]
        turns = [("system", [{"type": "text", "text": system}])] if system else []
        messages = [{"role": role, "content": parts} for role, parts in [*turns, ("user", content)]]
        try:
            text = self._renderer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._variables
            )
        except Exception as error:
            raise RowError(
                "unsupported", f"The model's chat template refuses it: {describe(error)}."
            ) from error
        pieces: list[str] = text.split(self._placeholder)
        if len(pieces) != shape.count(None) + 1:
            raise RowError(
                "unsupported", f"The model's chat template has no place for {shape.count(None)} images."
            )
        return pieces
