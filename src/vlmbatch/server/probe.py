"""Finds out what a server takes and whether its model sees, with a few small requests about a colour."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from PIL import Image

from vlmbatch.engine.requests import Generate
from vlmbatch.media.decoded import Picture
from vlmbatch.models.documents import style_of
from vlmbatch.server.chat import ChatPrompt, ChatReply, Dialect
from vlmbatch.server.connection import ServerFault
from vlmbatch.server.prompter import ServerPrompter

Send = Callable[[Dialect, ChatPrompt, Generate], Awaitable[ChatReply]]

_QUESTION = "What colour is this image? Answer in one word."
_COLOURS = {"green": (0, 170, 0), "red": (230, 0, 0)}
_SWITCHES = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
_KEEP_TAGS = {"skip_special_tokens": False}
_ALTERNATIVES = (20, 5, 0)
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": ["blue", "green", "red"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
_GOAL = Generate(24, logprobs=True, alternatives=True)
_IMAGE_TOKENS = 8  # fewer are only the mark that is left in a picture's place
_GUESS = re.compile(
    r"\A\W*(?:red|green|blue|black|white|gr[ae]y|yellow|orange|purple|pink|brown|none|unknown)\W*\Z"
    r"|(?:\bno|not|n['’]t|unable)\b.*\b(?:see|view|images?|pictures?|attached)\b|\btext[- ](?:only|based)",
    re.IGNORECASE | re.DOTALL,
)


def question(colour: str | None = "green", text: str = _QUESTION) -> ChatPrompt:
    model = ServerPrompter("", "low")
    images = [Image.new("RGB", (256, 256), _COLOURS[colour])] if colour else []
    return model.prompt([*(model.preprocess(Picture.of(one, one.size)) for one in images), text])


class ServerProbe:
    """`send` waits for a server that is busy or down. Any ServerFault that `run` raises ends the run."""

    def __init__(self, model: str, send: Send) -> None:
        self._model, self._send = model, send
        self._switches = _SWITCHES | (_KEEP_TAGS if style_of(model).form == "doctags" else {})

    async def run(self) -> tuple[Dialect, ChatReply]:
        """Also gives its first reply."""
        dialect = Dialect(self._model, switches=self._switches, alternatives=_ALTERNATIVES[0])
        if not (reply := await self._try(dialect)):
            dialect, reply = await self._negotiate()
        if reply.is_cut_off:  # perhaps in the middle of its thinking
            reply = await self._try(replace(dialect, thinks=True)) or reply
        dialect = replace(dialect, thinks=reply.has_thought, starts_thinking=reply.started_thinking)
        if not reply.tokens:
            dialect = replace(dialect, alternatives=None)
        # The question does not ask for JSON, so only the server can bring that about.
        held, goal, prompt = (
            replace(dialect, follows_schemas=True),
            replace(_GOAL, max_tokens=96, schema=_SCHEMA),
            question("red"),
        )
        second = await self._try(held, prompt, goal)
        value = None
        with suppress(ValueError):
            value = json.loads(second.answer() or second.reasoning) if second else None
        if isinstance(value, dict) and list(value) == ["colour"]:
            dialect = held
        if not (second and "green" in reply.answer().lower() and "red" in second.answer().lower()):
            await self._check_sight(dialect, reply)
        return dialect, reply

    async def _try(
        self, dialect: Dialect, prompt: ChatPrompt | None = None, goal: Generate = _GOAL
    ) -> ChatReply | None:
        """Gives None if the server will not take it. An error of its own may pass, so it is tried twice."""
        for _ in range(2):
            try:
                return await self._send(dialect, prompt or question(), goal)
            except ServerFault as fault:
                if fault.kind not in ("refused", "failed"):
                    raise
                self._fault = fault
                if fault.kind == "refused":
                    break
        return None

    async def _negotiate(self) -> tuple[Dialect, ChatReply]:
        """Starts from the barest request, and keeps each addition that the server takes."""
        dialect = Dialect(self._model)
        if not (reply := await self._try(dialect)):
            fault, newer = self._fault, replace(dialect, limit_name="max_completion_tokens")
            if not (reply := await self._try(newer)):
                if await self._try(dialect, question(None)) or await self._try(newer, question(None)):
                    raise self._blind(f"the server {fault.message}")
                raise fault
            dialect = newer
        for name, value in self._switches.items():
            if better := await self._try(
                wider := replace(dialect, switches=dialect.switches | {name: value})
            ):
                dialect, reply = wider, better
        for count in _ALTERNATIVES:
            if better := await self._try(wider := replace(dialect, alternatives=count)):
                return wider, better
        return dialect, reply

    async def _check_sight(self, dialect: Dialect, green: ChatReply) -> None:
        """A model for documents may have no word for a colour, so a wrong answer alone proves nothing."""
        red, bare = await self._try(dialect, question("red")), await self._try(dialect, question(None))
        if red is None or red.answer() != green.answer():
            return
        if _GUESS.search(red.answer()):
            raise self._blind(f"of both a green one and a red one, it says {red.answer()[:80]!r}")
        if bare and green.prompt_tokens < bare.prompt_tokens + _IMAGE_TOKENS:
            longer = await self._try(dialect, question(None, f"{_QUESTION} {_QUESTION}"))
            if longer and longer.prompt_tokens > bare.prompt_tokens:  # so the counts are true
                raise self._blind("the server leaves them out of the prompt")

    def _blind(self, cause: str) -> ServerFault:
        return ServerFault("denied", f"has a model {self._model} that does not see pictures: {cause}")
