"""The chat API: the body of a request, and the answer in its reply, with no thinking in it."""

import ast
import codecs
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from vlmbatch.engine.requests import FinishReason, Generate, Prompt, Text
from vlmbatch.errors import RowError
from vlmbatch.models.vocabulary import THINKING
from vlmbatch.server.connection import ServerFault

THINKING_TOKENS = 2048  # on top of the answer's, for a model that cannot be kept from thinking
_MOST_STOPS = 4
_ENDINGS: dict[str, FinishReason] = {"length": "length", "max_tokens": "length", "repetition": "repetition"}
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_JSON_START = re.compile(r"[{\[]")
_LONG_PROMPT = 500  # tokens; no server has a smaller context

Turn = dict[str, Any]


@dataclass(frozen=True, eq=False, slots=True)
class ChatPrompt(Prompt):
    """The server applies the template, so there are no tokens here."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    turns: tuple[Turn, ...] = ()
    text: str = ""  # all that the turns say

    @property
    def key(self) -> bytes:
        return self.text.encode()


@dataclass(frozen=True, slots=True)
class Dialect:
    """What a server takes, and what it does with it."""

    model: str
    limit_name: str = "max_tokens"
    switches: dict[str, Any] = field(default_factory=dict)  # such as those that turn thinking off
    alternatives: int | None = None  # the most that it gives for a token; None with no log-probabilities
    follows_schemas: bool = False
    thinks: bool = False  # in spite of the switches
    starts_thinking: bool = False  # its template opens the thinking, so only the end of that is marked

    def body(self, prompt: ChatPrompt, goal: Generate) -> dict[str, Any]:
        # Servers have defaults of their own for sampling.
        body = {"model": self.model, "messages": prompt.turns, "temperature": goal.temperature}
        body |= {self.limit_name: goal.max_tokens + THINKING_TOKENS * self.thinks, "stream": False}
        if goal.temperature:
            body |= {"top_p": goal.top_p, "seed": goal.seed % 2**31}
        if goal.stop and not self.thinks:  # or it might end the thinking
            body["stop"] = goal.stop[:_MOST_STOPS]
        if (goal.logprobs or goal.schema is not None) and self.alternatives is not None:
            body["logprobs"] = True
            if self.alternatives:  # some servers give nothing for none
                body["top_logprobs"] = self.alternatives if goal.alternatives else 1
        if goal.schema is not None and self.follows_schemas:
            schema = {"name": "answer", "schema": goal.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body | self.switches


class _ReplyToken(NamedTuple):
    text: str
    logprob: float
    alternatives: dict[str, float]


@dataclass(frozen=True, slots=True)
class ChatReply:
    content: str
    reasoning: str
    finish_reason: str
    refusal: str
    model: str
    prompt_tokens: int  # 0 where the server does not say
    output_tokens: int
    tokens: list[_ReplyToken]

    @classmethod
    def of(cls, reply: dict[str, Any]) -> "ChatReply":
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            message, ending = choice["message"], choice.get("finish_reason") or "stop"
            if ending in ("abort", "error"):
                raise ServerFault("failed", f"ended the answer with {ending!r}")
            return cls(
                _text_of(message.get("content")),
                _text_of(message.get("reasoning_content") or message.get("reasoning")),
                str(ending),
                _text_of(message.get("refusal")),
                str(reply.get("model") or ""),
                int(usage.get("prompt_tokens") or 0),
                int(usage.get("completion_tokens") or 0),
                _tokens_of(choice.get("logprobs")),
            )
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise ServerFault("failed", "sent a reply that is no chat completion") from None

    @property
    def is_cut_off(self) -> bool:
        return _ENDINGS.get(self.finish_reason) == "length"

    @property
    def has_thought(self) -> bool:
        return bool(self.reasoning.strip()) or self.answer() != self.content.strip()

    @property
    def started_thinking(self) -> bool:
        return any(end in self.content and start not in self.content for start, end in THINKING.items())

    def answer(self, starts_thinking: bool = False) -> str:
        """Gives the content less any thinking. JSON may quote the marks of that."""
        text = self.content.strip()
        if not _is_json(text):
            for opening, closing in THINKING.items():
                if closing in text:
                    return text.rpartition(closing)[2].strip()
                if text.startswith(opening):
                    return ""
        return "" if starts_thinking and self.finish_reason != "stop" else text

    def text(self, prompt: ChatPrompt, goal: Generate, dialect: Dialect) -> Text:
        """Raises a RowError where there is no answer to the whole prompt."""
        self._check_nothing_was_cut(prompt)
        answer, reason = self.answer(dialect.starts_thinking), _ENDINGS.get(self.finish_reason, "stop")
        if goal.schema is not None:
            # LM Studio takes a schema's whole answer for thinking.
            is_misplaced = not answer and reason == "stop" and _is_json(self.reasoning)
            answer = self.reasoning.strip() if is_misplaced else _json_in(answer)
            reason = "stop" if _is_json(self.content) else reason  # only white space was cut off
        if (end := _early_end(answer, goal, reason)) is not None:
            answer, reason = answer[:end].strip(), "stop"
        elif self.finish_reason == "content_filter" or (self.refusal and not answer):
            raise RowError("parse", f"The server declined to answer: {self.refusal or 'its content filter'}.")
        elif not answer and self.is_cut_off:
            raise RowError("parse", "The model used up its tokens before it answered; raise --max-tokens.")
        elif not answer:
            raise RowError("parse", "The model's answer is empty.")
        tokens = self._spelling(answer)
        pieces, logprobs = [one.text for one in tokens], [one.logprob for one in tokens]
        others = [one.alternatives for one in tokens]
        return Text(answer, reason, self.output_tokens, pieces, logprobs, logprobs, alternatives=others)

    def _spelling(self, answer: str) -> list[_ReplyToken]:
        """Gives the tokens of the answer alone, as servers may list those of the thinking too."""
        whole = "".join(token.text for token in self.tokens)
        if not answer or (start := whole.rfind(answer)) < 0:
            return []
        stop, ends = start + len(answer), list(accumulate(len(token.text) for token in self.tokens))
        return [
            token._replace(text=whole[max(first, start) : min(last, stop)])
            for token, first, last in zip(self.tokens, [0, *ends], ends, strict=False)
            if first < stop and (last > start or first == start)
        ]

    def _check_nothing_was_cut(self, prompt: ChatPrompt) -> None:
        """Ollama cuts a text to its context, which is a power of two, and does not say so."""
        read = self.prompt_tokens
        is_full = any((read + spare).bit_count() == 1 for spare in (0, 1)) and read > 2000
        if read >= _LONG_PROMPT and (
            read < len(prompt.text.split()) or (is_full and len(prompt.text) > 2 * read)
        ):
            cause = f"The server read only {read:,} tokens of the prompt"
            raise RowError("too_large", f"{cause}; give it a longer context.")


def _text_of(content: Any) -> str:
    """Some servers give a list of parts, of which some are thinking."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return (content or "").encode(errors="replace").decode()  # a lone surrogate cannot be stored


def _tokens_of(logprobs: Any) -> list[_ReplyToken]:
    """Gives none, where they are not as they should be. A token may be only part of a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    try:
        return [
            _ReplyToken(
                decoder.decode(bytes(one["bytes"])) if one.get("bytes") else _text_of(one["token"]),
                _logprob(one["logprob"]),
                _alternatives(one),
            )
            for one in logprobs["content"]
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []


def _alternatives(token: dict[str, Any]) -> dict[str, float]:
    others = (one for one in reversed(token.get("top_logprobs") or ()) if one["token"] != token["token"])
    return {str(one["token"]): _logprob(one["logprob"]) for one in others if one["logprob"] is not None}


def _logprob(value: Any) -> float:
    if math.isnan(value):
        raise ValueError
    return max(-9999.0, min(0.0, float(value)))


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False


def _json_in(answer: str) -> str:
    """A model that is held to no schema puts a fence or a remark around its JSON, or writes Python."""
    if not _is_json(answer) and (fenced := _FENCED.search(answer)):
        answer = fenced[1]
    if not answer.startswith('"') and (start := _JSON_START.search(answer)):
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(answer, start.start())[1]
            if not _JSON_START.search(answer, end):  # of two values, neither is the answer
                return answer[start.start() : end]
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            end = max(map(answer.rfind, "]}")) + 1
            if "\\" not in answer and not _JSON_START.search(answer, end):
                return json.dumps(ast.literal_eval(answer[start.start() : end]), ensure_ascii=False)
    return answer


def _early_end(answer: str, goal: Generate, reason: FinishReason) -> int | None:
    """Gives the place at which our own engine would have ended the answer."""
    ends = [answer.index(stop) for stop in goal.stop if stop in answer]
    if goal.is_complete and reason != "stop" and not ends:
        breaks = (found.end() for found in re.finditer(r"\w+|\S", answer))
        return next((end for end in breaks if goal.is_complete(answer[:end])), None)
    return min(ends, default=None)
