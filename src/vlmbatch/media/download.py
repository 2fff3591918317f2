"""Download a URL within limits of time and size, and retry where that may help."""

import itertools
import random
import re
import tempfile
import threading
import time
import urllib.parse
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from typing import IO, Any, cast

import httpx

import vlmbatch
from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.names import scheme_of
from vlmbatch.inputs.redaction import redacted
from vlmbatch.media import limits, transport
from vlmbatch.media.views import View

_CHUNK = 2**20
_BINARY = re.compile(rb"%PDF|[\0-\x08]")
_ZLIB_METHODS = bytes(range(0x08, 0x80, 0x10))
_WITH_HOSTS = ("ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs", "webdav")  # where others name a bucket
_IN_MEMORY = 4 * 2**20
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)


class _TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Download(tempfile.SpooledTemporaryFile[bytes]):
    """A downloaded file, which is gone once closed. Closing it ends an attempt at the next write."""

    is_known_whole = False  # the server said where it would end, so a broken connection would have shown

    def __init__(self, limit: int) -> None:
        super().__init__(_IN_MEMORY)
        self.limit, self.size = limit, 0
        self.identity, self._lock = object(), threading.Lock()

    def append(self, chunk: bytes) -> None:
        self.size += len(chunk)
        limits.check_bytes(self.size, self.limit)
        try:
            self.write(chunk)
        except OSError as error:
            raise RowError("fetch", f"it cannot be saved to a temporary file ({error.strerror})") from error

    def view(self) -> IO[bytes]:
        """Give one of several threads a position of its own."""
        return cast(IO[bytes], View(self, self._lock))

    def is_doubtful(self) -> bool:
        """Tell whether it may have been cut short, or be a server's message rather than the media."""
        return not self.is_known_whole or not _BINARY.search(self.view().read(1024))


class Downloader:
    def __init__(self, user_agent: str | None = None) -> None:
        self._user_agent = user_agent or f"vlmbatch/{vlmbatch.__version__}"
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._connections = transport.Connections()
        self._held: dict[str, Download] = {}  # by URL
        self._holders: Counter[str] = Counter()

    def fetch(self, url: str, limit: int) -> IO[bytes]:
        """Return the content in a temporary file that is gone once closed."""
        held = self._held.get(url)
        return held.view() if held else self._download(url, limit)

    @contextmanager
    def holding(self, url: str, limit: int) -> Iterator[None]:
        """Let every `fetch` within the block read the same download."""
        with self._lock:
            self._holders[url] += 1
        try:
            if url not in self._held:
                download = self._download(url, limit)
                if self._held.setdefault(url, download) is not download:  # another row was quicker
                    download.close()
            yield
        finally:
            with self._lock:
                self._holders -= Counter([url])
                if url not in self._holders and url in self._held:
                    self._held.pop(url).close()

    def close(self) -> None:
        self._closed.set()
        self._connections.close()

    def _download(self, url: str, limit: int) -> Download:
        copy = self._copy_http if is_http(url) else self._copy_chain
        attempt = 1
        while True:
            try:
                return self._attempt(copy, url, limit)
            except _TransientError as error:
                if error.retry_after > limits.RETRY_AFTER_SECONDS:
                    raise RowError("fetch", f"{error}, and asks to wait {error.retry_after:.0f} s") from error
                if attempt >= limits.ATTEMPTS:
                    raise RowError("fetch", f"{error}, in {attempt} attempts") from error
                backoff = limits.BACKOFF_SECONDS * 2 ** (attempt - 1) * random.SystemRandom().uniform(0.5, 1)
                self._closed.wait(max(backoff, error.retry_after))
            attempt += 1

    def _attempt(self, copy: Callable[[str, Download], None], url: str, limit: int) -> Download:
        # Socket timeouts start again with each byte, and do not cover name lookup or fsspec.
        # Only watching from another thread puts a bound on all of them.
        self._require_open()
        download, started = Download(limit), time.monotonic()
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                copy(url, download)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="vlmbatch-download", daemon=True).start()
        try:
            while not wait([outcome], timeout=0.1).done:
                self._require_open()
                elapsed = time.monotonic() - started
                if elapsed > limits.DOWNLOAD_SECONDS + download.size / limits.SLOWEST_RATE:
                    raise RowError(
                        "fetch", f"the download is too slow ({download.size:,} bytes in {elapsed:.0f} s)"
                    )
            outcome.result()
            download.seek(0)
        except BaseException as error:
            download.close()
            if isinstance(error, RowError | _TransientError) or not isinstance(error, Exception):
                raise
            raise RowError("fetch", _failure(error, url)) from None
        return download

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise RowError("fetch", "the download was cancelled")

    def _copy_http(self, url: str, download: Download) -> None:
        try:
            with closing(self._follow(url)) as response:
                _check_status(response)
                length = response.headers.get("content-length", "")
                limits.check_bytes(int(length) if length.isdecimal() else 0, download.limit)
                for chunk in _body(response):
                    download.append(chunk)
                download.is_known_whole = bool(length) or "transfer-encoding" in response.headers
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise RowError("fetch", "it is not a valid URL") from None
        except httpx.TimeoutException:
            raise _TransientError("the server timed out") from None
        except httpx.TransportError as error:
            raise _TransientError(_failure(error, url)) from None

    def _copy_chain(self, url: str, download: Download) -> None:
        """Hold each link of an fsspec URL, such as `zip://a.jpg::https://host/a.zip`, to the same rules."""
        links, settings = url.split("::"), {}
        for place, link in enumerate(links):
            if is_http(link):
                with closing(self._follow(link)) as response:
                    links[place] = str(response.url)
                    settings[response.url.scheme] = {"allow_redirects": False}
            elif scheme_of(link) in _WITH_HOSTS and (host := urllib.parse.urlsplit(link).hostname):
                transport.allowed(host, transport.look_up_if_known(host))
        _copy_fsspec("::".join(links), settings, download)

    def _follow(self, url: str) -> httpx.Response:
        # httpx can follow redirects itself, but it reads each one's body, however large, into memory.
        # Each download has a client of its own, so that cookies last through its redirects and no longer.
        client = httpx.Client(
            transport=transport.GuardedTransport(self._connections),
            headers={b"User-Agent": self._user_agent.encode(), b"Accept-Encoding": b"identity"},
            timeout=httpx.Timeout(limits.SILENCE_SECONDS, connect=limits.CONNECT_SECONDS),
        )
        request = client.build_request("GET", url)
        for _ in range(limits.REDIRECTS + 1):
            response = client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            request = response.next_request
            if request.url.scheme not in ("http", "https"):
                raise RowError("not_allowed", f"it redirects to a {request.url.scheme}: URL")
        raise RowError("fetch", f"it redirects more than {limits.REDIRECTS} times")


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _failure(error: Exception, url: str) -> str:
    return f"the download failed ({redacted(describe(error), url)})"


def _check_status(response: httpx.Response) -> None:
    status = response.status_code
    if response.is_success:
        return
    message = f"the server answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
    if status in _TRANSIENT_STATUSES:
        raise _TransientError(message, transport.retry_after(response.headers))
    raise RowError("not_found" if status in (404, 410) else "fetch", message)


def _body(response: httpx.Response) -> Iterator[bytes]:
    """Yield the content in bounded pieces; httpx would inflate each read whole, before a cap could act."""
    if response.headers.get("content-encoding", "").strip().lower() not in ("gzip", "x-gzip", "deflate"):
        yield from response.iter_raw()
        return
    chunks, head = response.iter_raw(), b""
    while len(head) < 2 and (chunk := next(chunks, None)) is not None:
        head += chunk
    # "deflate" should have a zlib header, but some servers send the bare stream.
    has_header = head[:2] == b"\x1f\x8b" or (int.from_bytes(head[:2]) % 31 == 0 and head[:1] in _ZLIB_METHODS)
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    for chunk in itertools.chain([head], chunks):
        yield inflater.decompress(chunk, _CHUNK)
        while inflater.unconsumed_tail and not inflater.eof:
            yield inflater.decompress(inflater.unconsumed_tail, _CHUNK)
        if inflater.eof:
            return
    yield inflater.flush()
    if not inflater.eof:
        raise _TransientError("the download was cut short")


def _copy_fsspec(url: str, settings: dict[str, Any], download: Download) -> None:
    scheme = scheme_of(url)
    try:
        import fsspec

        if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise RowError("unsupported", f"{scheme}: is not a known kind of URL")
        filesystem, path = fsspec.core.url_to_fs(scheme + url[len(scheme) :], **settings)
    except ImportError as error:
        raise RowError(
            "fetch",
            f"{scheme}: URLs need an fsspec driver; 'vlmbatch[cloud]' has those for S3, GCS and Azure",
        ) from error
    try:
        with filesystem.open(path, "rb") as file:
            size = getattr(file, "size", None)
            limits.check_bytes(size if isinstance(size, int) else 0, download.limit)
            while chunk := file.read(_CHUNK):
                download.append(chunk)
            download.is_known_whole = download.size == size
    except FileNotFoundError:
        raise RowError("not_found", "there is no such object") from None
    except (ConnectionError, TimeoutError) as error:
        raise _TransientError(_failure(error, url)) from None
