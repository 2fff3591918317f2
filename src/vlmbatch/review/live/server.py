"""Serves a session on the loopback address, to whoever has its token."""

import asyncio
import logging
import math
import secrets
import socket
import sqlite3
import threading
import time
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlmbatch import machine
from vlmbatch.errors import RowError, VlmbatchError, describe
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.options.review import ReviewOptions
from vlmbatch.results.values import json_line
from vlmbatch.review.live.session import ReviewSession, playable
from vlmbatch.review.originals import has_picture
from vlmbatch.review.page import data_blocks, page
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Record
from vlmbatch.store import read_status
from vlmbatch.store.lock import is_running

log = logging.getLogger("vlmbatch")

_LOOPBACK = "127.0.0.1"
_SIDES = {"card": 480, "large": 1600, "full": 4096}
_IDLE_SECONDS = 0.2
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",  # the token is in the address
    "x-content-type-options": "nosniff",
}


def serve(path: Path, options: ReviewOptions, announce: Callable[[str], object]) -> None:
    """Serves until a signal stops it. `announce` gets the page's address once requests are taken."""
    try:
        listener = socket.create_server((_LOOPBACK, options.port or 0))
    except OSError as error:
        cause = (error.strerror or describe(error)).partition(" (while")[0]
        raise VlmbatchError(
            f"Cannot listen on port {options.port}: {cause}; name another with --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    with listener, closing(ReviewServer(_first_session(path, options), listener.getsockname()[1])) as server:
        announce(server.gate.address)
        if not options.no_browser:
            threading.Thread(target=webbrowser.open, args=[server.gate.invitation()], daemon=True).start()
        server.run(listener)


def _first_session(path: Path, options: ReviewOptions) -> ReviewSession:
    """A run that has only just begun has no rows yet, nor does it know their columns."""
    if is_running(path) and not _has_rows(path):
        log.info(f"Waiting for the first row of {path}.")
        while is_running(path) and not _has_rows(path):
            time.sleep(_IDLE_SECONDS)
    return ReviewSession(path, options)


def _has_rows(path: Path) -> bool:
    with suppress(VlmbatchError):
        return path.exists() or bool(read_status(path)["rows"])
    return False


class Gate:
    """Lets in only requests that have the token, are meant for this server, and come from its own page.

    The token is in the path, as a browser would send a cookie to every other port of this machine too.
    """

    def __init__(self, port: int) -> None:
        self.token, self._invitation = secrets.token_urlsafe(24), ""
        self._root = f"http://{_LOOPBACK}:{port}"
        self.address = f"{self._root}/{self.token}/"
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in (_LOOPBACK, "localhost")}

    def invitation(self) -> str:
        """Gives an address that works once, for a browser's command line, which other users can read."""
        self._invitation = secrets.token_urlsafe(24)
        return f"{self._root}/{self._invitation}/"

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    headers = MutableHeaders(scope=message)
                    for name, value in _HEADERS.items():
                        headers.setdefault(name, value)
                await send(message)

            if scope["type"] == "lifespan":
                return await app(scope, receive, send)
            await (self._refusal(scope) or app)(scope, receive, send_with_headers)

        return guarded

    def _refusal(self, scope: Scope) -> Response | None:
        headers, given = Headers(scope=scope), scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        own_origin = f"http://{headers.get('host')}"
        if headers.get("host") in self._hosts and set(headers.getlist("origin")) <= {own_origin}:
            if secrets.compare_digest(given, self.token.encode()):
                return None
            if self._invitation and secrets.compare_digest(given, self._invitation.encode()):
                self._invitation = ""
                return RedirectResponse(f"/{self.token}/")
        return Response(status_code=403)


class ReviewServer:
    """One thread has the session, so requests and its own work take turns. Others decode pictures."""

    def __init__(self, session: ReviewSession, port: int) -> None:
        self._session, self.gate = session, Gate(port)
        self._turns = ThreadPoolExecutor(1, "session")
        self._decoders = ThreadPoolExecutor(min(4, machine.cores() + 1), "picture")
        calls = {"rows": session.rows, "edit": session.edit, "last-edited": session.last_edited}
        routes = [
            Route("/", self._page),
            Route("/state", self._call(lambda _: session.state()), methods=["POST"]),
            *(Route(f"/{name}", self._call(call), methods=["POST"]) for name, call in calls.items()),
            Route("/picture/{key}", self._picture),
            Route("/video/{key}", self._video),
        ]
        app = Starlette(routes=[Mount(f"/{self.gate.token}", routes=routes)], lifespan=self._working)
        config = uvicorn.Config(
            self.gate.around(app),
            interface="asgi3",
            ws="none",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        self._server.run([listener])

    def stop(self) -> None:
        self._server.should_exit = True

    def close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        self._turns.shutdown()
        self._session.close()

    async def _turn(self, call: Callable[..., Any], *arguments: object) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._turns, call, *arguments)
        except sqlite3.Error as error:  # the journal explains its own faults
            self._session.discard_index()
            raise VlmbatchError(
                f"Cannot keep the page's index: {describe(error)}. Start it again."
            ) from error

    @asynccontextmanager
    async def _working(self, _: Starlette) -> AsyncIterator[None]:
        async def work() -> None:
            while True:
                try:
                    await asyncio.sleep(0 if await self._turn(self._session.work) else _IDLE_SECONDS)
                except Exception as error:
                    self._session.fault = _explained(error)
                    await asyncio.sleep(10)

        task = asyncio.create_task(work())
        yield
        task.cancel()

    def _call(self, call: Callable[[Record], Record]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                answer, status = await self._turn(call, await request.json()), 200
            except Exception as error:
                answer, status = {"fault": _explained(error)}, 400
            return Response(json_line(answer), status, media_type="application/json")

        return endpoint

    async def _page(self, _: Request) -> Response:
        try:
            about = await self._turn(self._session.about)
        except Exception as error:
            return Response(_explained(error), 500, media_type="text/plain")
        return HTMLResponse(b"".join(page("review", data_blocks("about", [about]))))

    async def _row(self, request: Request) -> ReviewRow | None:
        """A request names a row, and never a file."""
        key = request.path_params["key"]
        return self._session.shown.get(key) or await self._turn(self._session.row, key)

    async def _picture(self, request: Request) -> Response:
        row, asked = await self._row(request), request.query_params
        with suppress(ValueError, KeyError, RowError):
            at, side = float(asked["time"]) if "time" in asked else None, _SIDES[asked.get("size", "card")]
            if row is not None and has_picture(row) and math.isfinite(at or 0):
                originals, loop = self._session.originals, asyncio.get_running_loop()
                data = await loop.run_in_executor(self._decoders, originals.jpeg_of, row, at, side)
                lasts = {"cache-control": "private, max-age=86400"}
                return Response(data, media_type="image/jpeg", headers=lasts)
        return Response(status_code=404)

    async def _video(self, request: Request) -> Response:
        path = (row := await self._row(request)) and playable(row)
        return FileResponse(path) if path else Response(status_code=404)


def _explained(error: Exception) -> str:
    if isinstance(error, VlmbatchError):
        return without_secrets(str(error))
    log.debug("A request failed.", exc_info=error)
    return without_secrets(f"Unexpected {type(error).__name__}: {describe(error)}. --debug shows where.")
