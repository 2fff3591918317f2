import base64
import gzip
import io
import re
import threading
import time
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, limits
from vlmbatch.media.download import Downloader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def test_redirects_and_compression(load, server, red_png):
    server.replies = [
        (302, b"", {"Location": "/there"}),
        (200, gzip.compress(red_png), {"Content-Encoding": "gzip"}),
    ]
    assert load(server.url).image.getpixel((0, 0)) == (255, 0, 0)
    assert [request.path for request in server.requests] == ["/media", "/there"]


@pytest.mark.parametrize(
    ("reply", "kind", "cause", "requests"),
    [
        ((404,), "not_found", "404", 1),
        ((403,), "fetch", "403 Forbidden", 1),
        ((503,), "fetch", "503", 4),
        ((429, b"", {"Retry-After": "86400"}), "fetch", "86400 s", 1),
        ((200, b"half", {"Content-Length": 8}), "fetch", "4 attempts", 4),
        ((200, b"not gzip", {"Content-Encoding": "gzip"}), "fetch", "download failed", 1),
        ((200, b"<html>Sign in</html>"), "fetch", "web page", 1),
        ((200, b"", {"Content-Length": 2**40}), "too_large", "limit", 1),
        ((302, b"", {"Location": "/again"}), "fetch", "redirects", 11),
        ((302, b"", {"Location": "file:///no/such.png"}), "not_allowed", "file:", 1),
        ((302, b"", {"Location": "memory://bucket/a.png"}), "not_allowed", "memory:", 1),
    ],
)
def test_failures_name_the_cause_and_no_secret(failure, server, reply, kind, cause, requests):
    server.replies = [reply]
    error = failure(server.url.replace("//", "//ann:hunter2@") + "?token=sesame")
    assert (error.kind, len(server.requests)) == (kind, requests)
    assert server.url in error.message and cause in error.message
    assert "hunter2" not in error.message and "sesame" not in error.message
    assert server.requests[0].headers["Authorization"] == "Basic " + base64.b64encode(b"ann:hunter2").decode()


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "7"},
        {"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT", "Date": "Sun, 06 Nov 1994 08:49:30 GMT"},
    ],
)
def test_retry_after_then_backoff(server, red_png, monkeypatch, headers):
    monkeypatch.setattr(limits, "BACKOFF_SECONDS", 0.5)
    server.replies = [(429, b"", headers), (500, b"", {"Retry-After": "soon"}), (502,), (200, red_png)]
    pauses = []
    with closing(Downloader()) as downloader:
        downloader._closed.wait = pauses.append
        with downloader.fetch(server.url, 1000) as file:
            assert file.read() == red_png
    assert pauses[0] == 7 and 0.5 <= pauses[1] <= 1 <= pauses[2] <= 2


@pytest.mark.parametrize("compressed", [False, True])
def test_the_size_cap_needs_no_header_and_little_memory(failure, server, monkeypatch, compressed):
    monkeypatch.setattr(limits, "IMAGE_BYTES", 100_000)
    body = bytes(30 * 10**6)
    encoding = {"Content-Encoding": "gzip"} if compressed else {"Content-Length": None}
    server.replies = [(404,), (200, gzip.compress(body) if compressed else body, encoding)]
    failure(server.url)  # imports are not to be counted
    tracemalloc.start()
    error = failure(server.url)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error.kind == "too_large" and peak < 10**7


@pytest.mark.parametrize("opening", [b"HTTP/1.0 200 OK\r\nX-Slow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_trickle_meets_the_deadline(failure, server, monkeypatch, opening):
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.2)
    done = threading.Event()

    def trickle(request):
        request.wfile.write(opening)
        while not done.wait(0.01):
            request.wfile.write(b"x")

    server.replies = [trickle]
    error = failure(server.url)
    done.set()
    assert error.kind == "fetch" and "too slow" in error.message


def test_silence_times_out(failure, server, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.03)
    server.replies = [lambda request: request.rfile.read(1)]
    assert "timed out, in 4 attempts" in failure(server.url).message


def test_closing_cancels_a_wait(server):
    server.replies = [(503, b"", {"Retry-After": "100"})]
    loader = MediaLoader(MediaOptions())
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(loader.load, Media("image", server.url))
        while not (server.requests or loading.done()):
            time.sleep(0.005)
        loader.close()
        assert "cancelled" in loading.exception(timeout=20).message


def test_downloads_run_side_by_side(server, red_png):
    meeting = threading.Barrier(4, timeout=10)
    server.replies = [lambda request: (meeting.wait(), request.answer(200, red_png))]
    with closing(MediaLoader(MediaOptions())) as loader, ThreadPoolExecutor(4) as pool:
        assert [p.width for p in pool.map(loader.load, [Media("image", server.url)] * 4)] == [6] * 4


def test_a_download_is_kept_until_its_last_holder_leaves(server, red_png):
    server.replies = [(200, red_png)]
    media = Media("image", server.url)
    with closing(MediaLoader(MediaOptions())) as loader, ExitStack() as first, ExitStack() as second:
        for holder in (first, second):
            holder.enter_context(loader.holding(media))
        for holder, requests in ((first, 1), (second, 2)):
            holder.close()
            assert loader.load(media).width == 6 and len(server.requests) == requests


def test_a_maintenance_page_that_is_held_is_tried_again(server):
    server.replies = [(200, b"<html>Back soon</html>")]
    media = Media("image", server.url)
    with (
        closing(MediaLoader(MediaOptions())) as loader,
        loader.holding(media),
        pytest.raises(RowError) as caught,
    ):
        loader.load(media)
    assert caught.value.kind == "fetch"


@pytest.mark.parametrize("bits", [15, -15], ids=["zlib", "raw"])
def test_deflate(load, server, red_png, bits):
    server.replies = [(200, zlib.compress(red_png, wbits=bits), {"Content-Encoding": "deflate"})]
    assert load(server.url).width == 6


def test_a_cookie_lasts_through_one_downloads_redirects(server, red_png):
    def gate(request):
        if request.headers["Cookie"] == "seen=1":
            request.answer(200, red_png)
        else:
            request.answer(302, b"", {"Location": "/media", "Set-Cookie": "seen=1"})

    server.replies = [gate]
    with closing(MediaLoader(MediaOptions())) as loader:
        assert [loader.load(Media("image", server.url)).width for _ in range(2)] == [6, 6]
    assert [request.headers["Cookie"] for request in server.requests] == [None, "seen=1"] * 2


def test_the_user_agent_has_a_version_and_can_be_set(load, server, red_png):
    server.replies = [(200, red_png)]
    load(server.url), load(server.url, user_agent="archive-bot/2")
    default, given = (request.headers["User-Agent"] for request in server.requests)
    assert re.fullmatch(r"vlmbatch/\d+\.\d+\S*", default) and given == "archive-bot/2"


@pytest.mark.parametrize(
    ("no_proxy", "proxied"),
    [("fd00::/8", True), ("fd00::/8, 127.0.0.0/8", False), ("::1,127.0.0.1", False), ("a.example,*", False)],
)
def test_proxy_variables(load, server, red_png, monkeypatch, no_proxy, proxied):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.server_port}")  # the server is its own proxy
    monkeypatch.setenv("no_proxy", no_proxy)
    server.replies = [(200, red_png)]
    assert load(server.url).width == 6
    assert server.requests[0].path == (server.url if proxied else "/media")


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
@pytest.mark.parametrize("body", [b"", b"Back soon", b'{"error": "maintenance"}', b"<html>Back soon</html>"])
def test_a_maintenance_page_is_tried_again(failure, server, kind, body):
    server.replies = [(200, body)]
    assert failure(server.url, kind).kind == "fetch"


def test_a_cut_download_is_tried_again_and_a_corrupt_file_is_not(failure, server, red_png):
    for reply, kind in (
        ((200, red_png[:45], {"Content-Length": None}), "fetch"),
        ((200, gzip.compress(red_png)[:-20], {"Content-Encoding": "gzip"}), "fetch"),
        ((200, red_png[:45]), "decode"),
    ):
        server.replies = [reply]
        assert failure(server.url).kind == kind


def test_a_file_within_an_archive_at_a_url_that_redirects(load, server, red_png):
    pytest.importorskip("aiohttp")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("a.png", red_png)
    server.replies = [(302, b"", {"Location": "/a.zip"}), (200, archive.getvalue())]
    assert load(f"zip://a.png::simplecache::{server.url}").width == 6
