"""The thread that talks to a server. Any thread may hand it requests, as it would to the engine's service."""

import asyncio
import atexit
import contextvars
import logging
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from PIL import Image

from vlmbatch.engine.requests import Branch, Completion, Generate, Request, Text
from vlmbatch.errors import RowError, UsageError, VlmbatchError, describe, option_name
from vlmbatch.options import Detail, ModelOptions
from vlmbatch.server.chat import ChatPrompt
from vlmbatch.server.client import Client, listing
from vlmbatch.server.pace import MOST_AT_ONCE
from vlmbatch.server.prompter import ServerPrompter

USUAL_DETAIL: Detail = "medium"
_LEAST_WAITING = 4
_KEPT_BLOCKS = 8  # of Pillow's, each as large as a picture and at most 16 MB


class ServerService:
    def __init__(self, options: ModelOptions, is_patient: bool = True) -> None:
        """It returns once the server has been probed. Without a model's name, it only lists the models."""
        self.client, self.rows = Client(options, is_patient), options.batch_size or MOST_AT_ONCE
        self._changed = threading.Condition()
        self._unfinished: set[Future[Completion]] = set()
        self._branches, self._counted = 0, Counter[str]()
        self._ended: VlmbatchError | None = None
        self._is_closed = False
        self._loop, self._context = asyncio.new_event_loop(), contextvars.copy_context()
        self._thread = threading.Thread(target=self._serve, name="server", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self._start(self.client.open()).result()
        except BaseException:
            self.close()
            raise

    def submit(self, request: Request) -> Future[Completion]:
        """Cancelling the future closes the row's connections."""
        future: Future[Completion] = Future()
        with self._changed:
            if self._ended:
                raise self._ended
            self._unfinished.add(future)
            self._branches += (count := len(request.branches))
            work = self._start(self._complete(request, future))

        def forget(_: Future[Completion]) -> None:
            with suppress(RuntimeError):  # the loop is closed
                work.cancel()
            with self._changed:
                self._unfinished.discard(future)
                self._branches -= count
                self._changed.notify_all()

        future.add_done_callback(forget)
        return future

    def wait_for_room(self, give_up: Callable[[], bool]) -> None:
        """Holds back a worker while there is enough in hand for the limit to double."""

        def has_room() -> bool:
            return self._branches < 2 * self.client.pace.limit + _LEAST_WAITING

        with self._changed:
            self._changed.wait_for(lambda: self._ended or give_up() or has_room())

    def take_tokens(self) -> Counter[str]:
        """Gives the tokens that were used since the last call."""
        with self._changed:
            before, self._counted = self._counted, Counter(dict(self.client.tokens))
            return self._counted - before

    def try_again(self) -> None:
        """A server that stopped one run may be back for the next."""
        with self._changed:
            if not (self._is_closed or self._unfinished):
                self._ended = None
                self.client.forgive()

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._end(VlmbatchError("The model is closed."))
            self._loop.call_soon_threadsafe(self._loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        # In the creator's context, so that messages name options as it does.
        return self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            # Such as the failure of a request that nobody waits for any more.
            self._loop.set_exception_handler(
                lambda _, about: logging.getLogger("vlmbatch").debug(about["message"])
            )
            runner.get_loop().run_forever()
            runner.run(self._wind_up())

    async def _wind_up(self) -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        await self.client.close()

    async def _complete(self, request: Request, future: Future[Completion]) -> None:
        tasks = [asyncio.ensure_future(self._answer(branch)) for branch in request.branches]
        with suppress(InvalidStateError):  # cancelled meanwhile
            try:
                answers = await asyncio.gather(*tasks)
            except RowError as error:
                future.set_exception(error.with_traceback(None))
            except Exception as error:
                is_explained = isinstance(error, VlmbatchError)
                failure = VlmbatchError(
                    str(error) if is_explained else f"The client stopped: {describe(error)}."
                )
                failure.__cause__ = error
                self._end(failure)
            else:
                future.set_result(
                    Completion([text for text, _ in answers], [], [count for _, count in answers])
                )
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, branch: Branch) -> tuple[Text, int]:
        assert isinstance(branch.prompt, ChatPrompt) and isinstance(branch.goal, Generate)
        text, count = await self.client.answer(branch.prompt, branch.goal)
        if branch.goal.on_text:
            branch.goal.on_text(text.text)
        return text, count

    def _end(self, reason: VlmbatchError) -> None:
        with self._changed:
            self._ended = ended = self._ended or reason
            unfinished = list(self._unfinished)
            self._changed.notify_all()
        for future in unfinished:
            with suppress(InvalidStateError):
                future.set_exception(ended)


def connect(options: ModelOptions) -> tuple[ServerService, ServerPrompter, ModelOptions]:
    """Also gives the options as an output records them."""
    service = ServerService(options)
    client = service.client
    try:
        if options.model is None:
            listed = f"; it has {listing(client.models)}" if client.models else ""
            raise UsageError(f"Name the model of {client.address} with {option_name('model')}{listed}.")
        if options.revision and client.stand_in and client.stand_in != options.revision:
            cause = (
                f"runs {client.stand_in} as {options.model}, but the output was made with {options.revision}"
            )
            raise VlmbatchError(f"The server {client.address} {cause}.")
    except VlmbatchError:
        service.close()
        raise
    # Decoding is most of the work here, and a third of that would go on mapping fresh memory.
    Image.core.set_blocks_max(max(_KEPT_BLOCKS, Image.core.get_blocks_max()))
    if options.detail == "auto":
        options = options.inheriting(detail=USUAL_DETAIL)
    model, dialect = ServerPrompter(options.model or "", options.detail), client.dialect
    model.follows_schemas, model.gives_logprobs = dialect.follows_schemas, dialect.alternatives is not None
    return service, model, options.inheriting(revision=options.revision or client.stand_in)
