"""Turns messages into text and tokens, and back. Users' text never becomes a special token."""

import bisect
import functools
import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vlmbatch.engine.requests import Grammar
from vlmbatch.errors import RowError, describe

LONGEST_TEXT = 1_000_000  # characters; tokenising takes about a second and 200 MB for as many
_BREAK = "\ufdd0"  # a noncharacter: it spoils the match of a special token, and is then normalised away
_SPACE = "\u200b"  # of no width, where the break would be gone before tokens are matched
THINKING = {
    "<think>": "</think>",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "[THINK]": "[/THINK]",
}
_PROBE = "A probe"

ChatTurn = dict[str, Any]  # its "role", and its "content": a string or a list of parts


class Vocabulary:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int], reserved: Iterable[str] = ()) -> None:
        """`reserved` are placeholders that the tokenizer may not count as special."""
        from tokenizers import Tokenizer, normalizers

        self.stop_tokens = frozenset(stop_tokens)
        self._original, self._lock = tokenizer, threading.Lock()
        added = tokenizer.added_tokens_decoder.values()
        self._breaks = dict.fromkeys(
            [*reserved, *(token.content for token in added if token.special)], _SPACE
        )
        template = str(getattr(tokenizer, "chat_template", ""))
        self._thinks = any(mark in template for marks in THINKING.items() for mark in marks)
        self._own = None
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # A copy, as other callers of the original change its padding and truncation.
            self._own = own = Tokenizer.from_str(backend.to_str())
            own.no_padding()
            own.no_truncation()
            own.normalizer = normalizers.Sequence(
                [normalizers.Replace(_BREAK, ""), *filter(None, [own.normalizer])]
            )
            raw = {token.content for token in added if not token.normalized}
            self._breaks.update(dict.fromkeys(raw & self._breaks.keys(), _BREAK))
        spellings = [re.escape(token) for token in self._breaks if len(token.strip()) > 1]
        self._special = re.compile(f"(?=({'|'.join(spellings) or '(?!)'})).", re.DOTALL)
        self.encode = functools.lru_cache(maxsize=64)(self._encode)

    def escape_special_tokens(self, text: str, for_processor: bool = False) -> str:
        """Makes users' text safe in a template. Set `for_processor` if it will not go through `encode`."""
        if len(text) > LONGEST_TEXT:
            raise RowError("too_large", f"The prompt is over the limit of {LONGEST_TEXT:,} characters.")
        text = text.replace(_BREAK, "").encode(errors="replace").decode()  # lone surrogates cannot be encoded
        return self._special.sub(
            lambda found: found[0] + (_SPACE if for_processor else self._breaks[found[1]]), text
        )

    def continuation(self, before: str, text: str) -> tuple[int, ...]:
        """Gives the tokens of plain `text` where it follows `before`, which may change how it begins."""
        head, both = (
            self._encode(self.escape_special_tokens(part)).tolist() for part in (before, before + text)
        )
        return tuple(
            both[len(head) :]
            if both[: len(head)] == head
            else self._encode(self.escape_special_tokens(text)).tolist()
        )

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        return str((self._own or self._original).decode(list(tokens), skip_special_tokens=not keep_special))

    def answer(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        """Decodes what the model wrote, less any thinking that it did although that is switched off.

        JSON, and the answers of models that never think, may quote the mark that ends it.
        """
        text = self.decode(tokens, keep_special=True)
        for opening, closing in THINKING.items():
            is_opened = text.lstrip().startswith(opening)
            if closing in text and (is_opened or (self._thinks and not text.startswith(("{", "[")))):
                ends = range(len(tokens) + 1)
                end = bisect.bisect(ends, False, key=lambda end: closing in self.decode(tokens[:end], True))
                # The token that ends the mark may go on into the answer.
                start = self.decode(tokens[:end], True).partition(closing)[2]
                return start + self.decode(tokens[end:], keep_special)
            if is_opened:
                return ""
        return text if keep_special else self.decode(tokens)

    def has_token(self, spelling: str) -> bool:
        return len(self._encode(spelling)) == 1

    def token(self, spelling: str) -> int:
        return int(self._original.convert_tokens_to_ids(spelling))

    def grammar(self, schema: dict[str, Any]) -> Callable[[], Grammar]:
        """Gives a factory of each answer's own grammar state, for a JSON schema."""
        from vlmbatch.models.grammar import json_grammar

        return json_grammar(self._grammar_tokenizer, json.dumps(schema))

    @functools.cached_property
    def _grammar_tokenizer(self) -> Any:
        from vlmbatch.models.grammar import llguidance_tokenizer

        with self._lock:
            return llguidance_tokenizer(self._original, self.stop_tokens)

    def _encode(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        if self._own:
            return np.array(self._own.encode(text, add_special_tokens=add_special_tokens).ids, np.int64)
        with self._lock:
            return np.array(self._original.encode(text, add_special_tokens=add_special_tokens), np.int64)


class Chat:
    """Writes turns in the form that a model's chat template takes, with thinking switched off."""

    def __init__(self, processor: Any, placeholder: str) -> None:
        """`placeholder` is what the template writes for an image."""
        tokenizer = getattr(processor, "tokenizer", processor)
        template = getattr(processor, "chat_template", None)
        # Some of mlx-vlm's processors rewrite the turns before they render them.
        self._renderer = processor if template and template != tokenizer.chat_template else tokenizer
        self._placeholder = placeholder
        self._frame = functools.lru_cache(maxsize=256)(self._pieces)
        self._takes_only_strings = functools.cache(self._find_takes_only_strings)

    def text(self, parts: list[tuple[bool, str]], system: str | None) -> str:
        """Each part is media's markup (True) or escaped text. The model's turn is left open."""
        shape = tuple(None if is_media else text for is_media, text in parts)
        markups = [text for is_media, text in parts if is_media]
        pieces = self._frame(shape, system)
        return "".join(piece + markup for piece, markup in zip(pieces, [*markups, ""], strict=True))

    def is_misread(self, turn: ChatTurn) -> bool:
        """Tells whether a turn is a list of parts, where the template takes only a string."""
        return isinstance(turn["content"], list) and self._takes_only_strings(turn["role"])

    def render(self, turns: Sequence[ChatTurn]) -> str:
        """Gives the text of turns, the last of which is the user's."""
        *before, last = turns
        before = [self._as_string(turn, "") if self.is_misread(turn) else turn for turn in before]
        if not self.is_misread(last):
            return self._apply([*before, last])
        text = self._apply([*before, self._as_string(last, "")])
        if self._placeholder not in text:
            return self._apply([*before, self._as_string(last, self._placeholder)])
        # The template writes one place for an image, whatever the turn holds.
        images = sum(part["type"] == "image" for part in last["content"])
        return text.replace(self._placeholder, self._placeholder * images, 1)

    def _pieces(self, shape: tuple[str | None, ...], system: str | None) -> list[str]:
        content = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in shape]
        turns = [("system", [{"type": "text", "text": system}])] if system else []
        try:
            text = self.render([{"role": role, "content": own} for role, own in [*turns, ("user", content)]])
        except Exception as error:
            raise RowError(
                "unsupported", f"The model's chat template refuses it: {describe(error)}."
            ) from error
        pieces = without_thinking(text).split(self._placeholder)
        if len(pieces) != shape.count(None) + 1:
            raise RowError(
                "unsupported", f"The model's chat template has no place for {shape.count(None)} images."
            )
        return pieces

    def _find_takes_only_strings(self, role: str) -> bool:
        """A template for strings fails on a list, writes it as Python does, or leaves it out."""
        user: ChatTurn = {"role": "user", "content": [{"type": "text", "text": "."}]}
        after = [] if role == "user" else [self._as_string(user, "") if self.is_misread(user) else user]

        def is_written(content: str | list[dict[str, str]]) -> bool:
            try:
                text = self._apply([{"role": role, "content": content}, *after])
            except Exception:
                return False
            return _PROBE in text and repr(_PROBE) not in text

        return not is_written([{"type": "text", "text": _PROBE}]) and is_written(_PROBE)

    def _as_string(self, turn: ChatTurn, image: str) -> ChatTurn:
        texts = (image if part["type"] == "image" else part.get("text", "") for part in turn["content"])
        return turn | {"content": "".join(texts)}

    def _apply(self, turns: list[ChatTurn]) -> str:
        settings = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self._renderer.apply_chat_template(turns, **settings))


def without_thinking(text: str) -> str:
    """Closes the thinking that a template opens, as tasks read and score an answer from its first token."""
    for opening, closing in THINKING.items():
        if text.rstrip().endswith(opening):
            return f"{text}\n{closing}\n\n" if text.endswith("\n") else text + closing
    return text
