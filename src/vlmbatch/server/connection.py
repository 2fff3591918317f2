"""One HTTP exchange with a server, and what each kind of failure means. No secret gets past this module."""

import asyncio
import base64
import functools
import ipaddress
import json
import os
import re
import ssl
import urllib.request
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote

import httpx

from vlmbatch.errors import UsageError, describe
from vlmbatch.inputs.redaction import redacted
from vlmbatch.media.transport import proxy_for, retry_after
from vlmbatch.options.servers import shown

FaultKind = Literal[
    "busy",  # it asks us to wait
    "down",  # no connection, or a proxy finds nothing behind it
    "denied",  # the key, the model's name or the address is wrong
    "refused",  # something in this request is wrong
    "failed",  # an error of its own, or a reply that makes no sense
    "lost",  # the connection broke, or the reply never ended
    "slow",  # no reply in time
]
_KINDS: dict[int, FaultKind] = {
    **dict.fromkeys([429, 503, 529], "busy"),
    **dict.fromkeys([502, 521, 522, 523], "down"),
    **dict.fromkeys([*range(300, 400), 401, 402, 403, 404, 405, 407], "denied"),
    **dict.fromkeys([408, 504, 524], "lost"),
}
_MOST_BYTES = 32 << 20  # 20 alternatives for each of 8,000 tokens are half of this
_CONNECT_SECONDS = 10
_SHORTEST_SECRET = 4  # a shorter one would match parts of ordinary words
_PLACEHOLDER = re.compile(
    r"[A-Za-z]{,12}|[\d-]{,10}|.{,7}"
)  # a key such as `ollama` may be a word of an answer


class ServerFault(Exception):
    """`message` follows "The server ...", and has no full stop."""

    def __init__(self, kind: FaultKind, message: str, status: int = 0, wait: float = 0.0) -> None:
        super().__init__(message)
        self.kind, self.message, self.status, self.wait = kind, message, status, wait


class Connection:
    """It follows no redirect, and keeps no cookie. Use it on one event loop."""

    def __init__(self, url: str, key_variable: str) -> None:
        given, self.address = httpx.URL(url), shown(url)
        path = given.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        base = given.copy_with(username=None, password=None, fragment=None)
        self._url = functools.cache(lambda endpoint: base.copy_with(path=f"{path}/{endpoint}"))
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._key_variable, key = key_variable, os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{key_variable} must be one line of ASCII text.")
        if given.userinfo:
            key = base64.b64encode(f"{given.username}:{given.password}".encode()).decode()
        if key:
            self._headers["Authorization"] = f"{'Basic' if given.userinfo else 'Bearer'} {key}"
        found = {key, given.password or given.username, given.query.decode(), *given.params.values()}
        self._secrets = sorted({*found, *map(unquote, found)}, key=len, reverse=True)
        # A proxy would read the key and the pictures of a plain request. It only tunnels an encrypted one.
        is_direct = given.scheme == "http" or _is_loopback(given.host)
        self._proxy = None if is_direct else proxy_for(given, urllib.request.getproxies())
        # httpx's pool takes time in the square of its size for each request, so each has one connection.
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def exchange(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Posts `body`, or gets. It raises a ServerFault for anything but a JSON object with no error."""
        request = httpx.Request(
            "GET" if body is None else "POST",
            self._url(path),
            headers=self._headers,
            content=None if body is None else json.dumps(body).encode(),
            extensions={"timeout": {"connect": _CONNECT_SECONDS}},
        )
        try:
            response, content = await self._send(request)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ServerFault("down", f"cannot be reached ({self._clean(_root_cause(error))})") from None
        except (httpx.RequestError, OSError) as error:
            raise ServerFault("lost", f"broke the connection ({self._clean(_root_cause(error))})") from None
        return self._read(response, self._clean(content.decode(errors="replace"), is_answer=True))

    async def close(self) -> None:
        await asyncio.gather(*(one.aclose() for one in self._idle), return_exceptions=True)

    async def _send(self, request: httpx.Request) -> tuple[httpx.Response, bytearray]:
        transport = self._idle.pop() if self._idle else self._open()
        try:
            response, content = await transport.handle_async_request(request), bytearray()
            try:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > _MOST_BYTES:
                        raise ServerFault("lost", f"sent a reply of over {_MOST_BYTES >> 20} MiB")
            finally:
                await response.aclose()
            return response, content
        finally:
            self._idle.append(transport)

    def _open(self) -> httpx.AsyncHTTPTransport:
        # Servers commonly close an idle connection after five seconds, which a request must not race.
        return httpx.AsyncHTTPTransport(self._tls, proxy=self._proxy, limits=httpx.Limits(keepalive_expiry=2))

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        is_plain = self.address.startswith("http:")  # then loading the certificates is a waste
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else httpx.create_ssl_context()

    def _read(self, response: httpx.Response, text: str) -> dict[str, Any]:
        reply, status = None, response.status_code
        with suppress(ValueError, RecursionError):
            reply = json.loads(text)
        if response.is_success:
            if not isinstance(reply, dict):
                raise ServerFault("failed", "sent a reply that is not a JSON object")
            if not (error := reply.get("error")):
                return reply
            code = error.get("code") if isinstance(error, dict) else None
            status = code if isinstance(code, int) and code >= 400 else 500
        kind = _KINDS.get(status, "refused" if status < 500 else "failed")
        cause = _message_in(reply) or ("" if text.lstrip().startswith("<") else text)
        if response.has_redirect_location:
            cause = f"it redirects to {response.headers['location']}, which is not followed"
        cause = self._clean(cause).strip() or httpx.codes.get_reason_phrase(status) or "no reason"
        cause = redacted(describe(Exception(cause)))
        message = f"answers {response.status_code} ({cause})"
        if status in (401, 403):
            message += f"; {self._advice_on_key()}"
        raise ServerFault(kind, message, status, max(0.0, retry_after(response.headers)))

    def _advice_on_key(self) -> str:
        if "Authorization" not in self._headers:
            return f"put its key in {self._key_variable}"
        is_basic = self._headers["Authorization"].startswith("Basic")
        return f"check {'the password in its URL' if is_basic else self._key_variable}"

    def _clean(self, text: str, is_answer: bool = False) -> str:
        """A server may quote the key, in an error or even in an answer."""
        for secret in self._secrets:
            if len(secret) >= _SHORTEST_SECRET and not (is_answer and _PLACEHOLDER.fullmatch(secret)):
                for spelling in {secret, json.dumps(secret)[1:-1], secret.replace("/", "\\/")}:
                    text = text.replace(spelling, "...")
        return text


def _message_in(reply: Any) -> str:
    """Servers nest it under different keys."""
    if isinstance(reply, dict):
        return next((_message_in(reply[key]) for key in ("error", "message", "detail") if reply.get(key)), "")
    return "" if reply is None else str(reply)


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return "no reply" if isinstance(error, asyncio.CancelledError) else describe(error)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")
