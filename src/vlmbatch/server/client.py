"""Gets each answer from a server that may be busy, restart or hang. All of it runs on one event loop."""

import asyncio
import logging
import re
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from vlmbatch.engine.requests import Generate, Text
from vlmbatch.errors import RowError, VlmbatchError, option_name
from vlmbatch.options import ModelOptions
from vlmbatch.server.chat import ChatPrompt, ChatReply, Dialect
from vlmbatch.server.connection import Connection, ServerFault
from vlmbatch.server.pace import Pace, Ticket
from vlmbatch.server.probe import ServerProbe, question

log = logging.getLogger("vlmbatch")

# Seconds to wait for a server that has never answered, that has gone, and that asks us to wait.
PATIENCE = {"at first": 15.0, "down": 60.0, "busy": 180.0}
FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
LEAST_SECONDS, _LOADING_SECONDS, _USUAL_MOST_SECONDS = 20.0, 300.0, 600.0  # for one reply
_SLOWER = 8  # a request hangs once it is so many times slower than any other of late
_ATTEMPTS = 4
_LIST_SECONDS = 10
_TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|\bn_ctx|max[-_ ](?:kv|model)[-_ ](?:size|len)|too (?:long|large)"
    r"|longer than",
    re.IGNORECASE,
)


class Client:
    """A failure is put down to a row only once the server has shown that it works."""

    dialect: Dialect  # once it is open

    def __init__(self, options: ModelOptions, is_patient: bool = True) -> None:
        assert options.server
        self._options, self._is_patient = options, is_patient
        self._connection = Connection(options.server, options.key_variable)
        self.address, self.pace = self._connection.address, Pace(options.batch_size)
        self.tokens: Counter[str] = Counter()  # "prompt" and "output", of every reply
        self.models: list[str] | None = None  # that the server lists
        self.stand_in: str | None = None  # the server's only model, which answers to any name
        self._served: str | None = None  # what each reply must come from
        self._recent: deque[tuple[float, int]] = deque(maxlen=64)  # the seconds and tokens of replies
        self._queue: deque[tuple[asyncio.Future[Ticket], bool]] = deque()
        self._at_once, self._is_alone = 0, False
        self._paused_until, self._pauses = 0.0, 0
        self._failing_since: float | None = None
        self._check: asyncio.Task[None] | None = None
        self._has_answered = self._has_said_waiting = False

    async def open(self) -> None:
        try:
            if (name := self._options.model) is None:
                self.models = await self._listed(may_fail=False)
                return
            self.dialect, reply = await ServerProbe(name, self._send_patiently).run()
        except ServerFault as fault:
            if fault.kind != "down" and fault.status in (400, 404, 422, 500) and self._options.model:
                self.models = await self._listed()
            raise self._stopped(fault) from None
        self.models = await self._listed()
        self._note_model(name, reply.model)

    async def close(self) -> None:
        await self._connection.close()

    def forgive(self) -> None:
        """Starts the wait for the server afresh."""
        self._failing_since, self._paused_until = None, 0.0

    def remarks(self) -> list[str]:
        """Says what the server cannot do."""
        dialect, remarks = self.dialect, []
        if dialect.alternatives is None:
            remarks.append("It gives no log-probabilities, so scores and confidences are null.")
        if not dialect.follows_schemas:
            remarks.append("It does not enforce schemas, so an answer that does not fit is an error.")
        if dialect.thinks:
            remarks.append("Its model cannot be kept from thinking, which takes more time and tokens.")
        return remarks

    async def answer(self, prompt: ChatPrompt, goal: Generate) -> tuple[Text, int]:
        """Also gives the prompt's tokens. It raises a RowError, or a VlmbatchError that ends the run."""
        failures, refusals, refused_since = 0, 0, None
        while True:
            dialect = self.dialect
            try:
                # A row that crashes the server fails its neighbours too, so the last attempt has none.
                reply = await self._send_in_turn(prompt, goal, is_last=failures >= _ATTEMPTS - 1)
            except ServerFault as fault:
                log.debug(f"The server {fault.message}.")
                if fault.kind == "busy":
                    refusals, refused_since = refusals + 1, refused_since or time.monotonic()
                    self._give_up_if_hopeless(fault)
                    if refusals > _ATTEMPTS and self._is_overdue(refused_since, fault):  # unlike the others
                        await self._until_it_works()
                        raise _row_error(fault) from None
                    await asyncio.sleep(_pause(refusals - 1))
                    continue
                is_too_long = fault.status == 413 or bool(fault.status and _TOO_LONG.search(fault.message))
                if fault.kind == "refused":
                    raise _row_error(fault, is_too_long) from None
                await self._until_it_works()
                failures += {"down": int(bool(fault.status)), "slow": _ATTEMPTS - 1}.get(fault.kind, 1)
                if failures >= _ATTEMPTS:
                    raise _row_error(fault, is_too_long) from None
                await asyncio.sleep(_pause(failures))
                continue
            if reply.is_cut_off and reply.has_thought and not dialect.thinks:
                self.dialect = replace(dialect, thinks=True)
                continue
            return reply.text(prompt, goal, dialect), reply.prompt_tokens

    async def _send_in_turn(self, prompt: ChatPrompt, goal: Generate, is_last: bool) -> ChatReply:
        async with self._turn(is_alone=is_last) as ticket:
            start = time.monotonic()
            try:
                reply = await self._send(self.dialect, prompt, goal, 3 if is_last else 1)
            except ServerFault as fault:
                if fault.kind in ("busy", "slow"):
                    self.pace.refused(ticket)
                if fault.kind == "busy":
                    self._hold_back(fault.wait)
                raise
            self.pace.answered(ticket, time.monotonic() - start)
            return reply

    async def _send(self, dialect: Dialect, prompt: ChatPrompt, goal: Generate, slack: int = 1) -> ChatReply:
        body, start = dialect.body(prompt, goal), time.monotonic()
        exchange = asyncio.ensure_future(self._connection.exchange("chat/completions", body))
        try:
            # What counts as too long changes as other replies come in.
            while (left := start + self._allowed(body[dialect.limit_name], slack) - time.monotonic()) > 0:
                if (await asyncio.wait([exchange], timeout=min(left, LEAST_SECONDS)))[0]:
                    break
                if not self._has_answered:
                    self._say_waiting("has not answered yet")
            else:
                self._failing_since = self._failing_since or (None if self._has_answered else start)
                flag, waited = option_name("server_timeout"), time.monotonic() - start
                raise ServerFault("slow", f"gave no answer in {waited:.0f} s, a limit that {flag} changes")
        finally:
            exchange.cancel()
        reply = ChatReply.of(exchange.result())
        self.tokens.update(prompt=reply.prompt_tokens, output=reply.output_tokens)
        if self._served and reply.model and _last_part(reply.model) != self._served:
            raise VlmbatchError(f"The server {self.address} now runs {reply.model}, and not {self._served}.")
        self._recent.append((time.monotonic() - start, reply.output_tokens))
        self._has_answered = True
        self._failing_since, self._pauses, self._has_said_waiting = None, 0, False
        return reply

    def _allowed(self, max_tokens: int, slack: int) -> float:
        """Gives the seconds that a reply may take, going by the others and by how long it may be."""
        if self._options.server_timeout or not self._recent:
            return self._options.server_timeout or _LOADING_SECONDS
        seconds, tokens = map(max, zip(*self._recent, strict=True))
        expected = _SLOWER * seconds * max(1, max_tokens / max(tokens, 8))
        return slack * (LEAST_SECONDS + min(expected, _USUAL_MOST_SECONDS + 2 * seconds))

    @asynccontextmanager
    async def _turn(self, is_alone: bool) -> AsyncIterator[Ticket]:
        turn: asyncio.Future[Ticket] = asyncio.get_running_loop().create_future()
        self._queue.append((turn, is_alone))
        self._admit()
        try:
            yield await turn
        finally:
            if not turn.cancel() and not turn.cancelled():
                self._at_once, self._is_alone = self._at_once - 1, False
            asyncio.get_running_loop().call_soon(self._admit)  # once a failure has started its check

    def _admit(self) -> None:
        while self._queue and not self._check and time.monotonic() >= self._paused_until:
            turn, is_alone = self._queue[0]
            if not turn.cancelled():
                if self._at_once >= (1 if is_alone or self._is_alone else self.pace.limit):
                    return
                self._at_once, self._is_alone = self._at_once + 1, is_alone
                turn.set_result(self.pace.ticket(self._at_once))
            self._queue.popleft()

    def _hold_back(self, asked: float) -> None:
        """Sends nothing new for a while, which grows with each refusal that follows a pause."""
        now = time.monotonic()
        self._pauses += now >= self._paused_until
        if (until := now + (asked or _pause(self._pauses - 1))) > self._paused_until:
            self._paused_until = until
            asyncio.get_running_loop().call_later(until - now + 0.002, self._admit)

    async def _until_it_works(self) -> None:
        """All rows wait for one small request to succeed."""

        async def check() -> None:
            try:
                await self._send_patiently(self.dialect, question(), Generate(1), waits_for_errors=True)
            except ServerFault as fault:
                raise self._stopped(fault) from None
            finally:
                self._check = None
                self._admit()

        self._check = self._check or asyncio.ensure_future(check())
        await asyncio.shield(self._check)

    async def _send_patiently(
        self, dialect: Dialect, prompt: ChatPrompt, goal: Generate, waits_for_errors: bool = False
    ) -> ChatReply:
        attempts = 0
        while True:
            try:
                return await self._send(dialect, prompt, goal)
            except ServerFault as fault:
                is_error = fault.kind in ("refused", "failed")
                if fault.kind == "denied" or (is_error and not waits_for_errors) or not self._is_patient:
                    raise
                self._give_up_if_hopeless(fault)
                await asyncio.sleep(fault.wait or _pause(attempts := attempts + 1))

    def _give_up_if_hopeless(self, fault: ServerFault) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if self._is_overdue(self._failing_since, fault):
            wait = f", and asks for a wait of {fault.wait:.0f} s" if fault.wait > 1 else ""
            raise self._stopped(ServerFault(fault.kind, fault.message + wait))
        if fault.wait > 2 or time.monotonic() - self._failing_since > 2:
            self._say_waiting(fault.message)

    def _say_waiting(self, state: str) -> None:
        if not self._has_said_waiting:
            log.info(f"The server {self.address} {state}. Waiting for it.")
            self._has_said_waiting = True

    def _is_overdue(self, since: float, fault: ServerFault) -> bool:
        state = "busy" if fault.kind == "busy" else "down" if self._has_answered else "at first"
        return time.monotonic() + fault.wait - since > (self._options.server_timeout or PATIENCE[state])

    async def _listed(self, may_fail: bool = True) -> list[str] | None:
        """Not every server has a list."""
        try:
            with suppress(LookupError, TypeError, TimeoutError):
                reply: Any = await asyncio.wait_for(self._connection.exchange("models"), _LIST_SECONDS)
                return [str(one["id"]) for one in reply["data"] or ()]
        except ServerFault:
            if not may_fail:
                raise
        return None

    def _note_model(self, name: str, answered_as: str) -> None:
        """llama-server and LM Studio answer to any name, with whatever model they have loaded."""
        models, served = self.models or [], _last_part(answered_as)
        if served == _last_part(name):
            self._served = served
        elif name not in models and answered_as in models and not served.startswith(_last_part(name)):
            if len(models) > 1:
                raise self._stopped(
                    ServerFault("denied", f"answers with {answered_as} in the place of {name}")
                )
            self.stand_in = self._served = served

    def _stopped(self, fault: ServerFault) -> VlmbatchError:
        message, name = f"The server {self.address} {fault.message}.", self._options.model
        if self.models and name not in self.models:
            message += f" It lists no model {name}, but {listing(self.models)}."
        elif fault.status == 404 and self.models is None:
            message += " Check the model's name, and that the URL is the API's base, such as .../v1."
        return VlmbatchError(message)


def listing(models: list[str]) -> str:
    return ", ".join(sorted(models)[:20]) + (f" and {len(models) - 20} more" if len(models) > 20 else "")


def _pause(attempts: int) -> float:
    return min(_LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** min(attempts, 20))


def _last_part(model: str) -> str:
    """A server may give a path, or add a tag or a revision."""
    return PurePosixPath(model).name.partition("@")[0].removesuffix(":latest")


def _row_error(fault: ServerFault, is_too_long: bool = False) -> RowError:
    message = f"The server {fault.message}."
    if is_too_long:
        return RowError("too_large", message)
    return RowError("model" if fault.kind in ("refused", "failed") else "fetch", message)
