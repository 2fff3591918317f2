import io
import threading
from contextlib import closing
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader, limits
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


@pytest.fixture(scope="session")
def load():
    """Load a path, a URL or inline data with a loader of its own."""

    def load(source, kind="image", min_size=None, span=None, memory=None, page=None, **options):
        located = isinstance(source, str) or hasattr(source, "__fspath__")
        media = Media(kind, str(source)) if located else Media(kind, data=source)
        with closing(MediaLoader(MediaOptions(**options), memory)) as loader:
            return loader.load(media, min_size, span, page)

    return load


@pytest.fixture(scope="session")
def failure(load):
    def failure(*args, **kwargs):
        with pytest.raises(RowError) as caught:
            load(*args, **kwargs)
        return caught.value

    return failure


@pytest.fixture(scope="session")
def encode():
    def encode(image, format="PNG", **params):
        file = io.BytesIO()
        image.save(file, format, **params)
        return file.getvalue()

    return encode


@pytest.fixture(scope="session")
def red_png(encode):
    return encode(Image.new("RGB", (6, 4), "red"))


@pytest.fixture(scope="session")
def make_video():
    """Write a 96x64 video. Each frame's number is in its top half, as twelve black or white stripes."""

    def make(path, times, *, rate=30, codec="libx264", gop=12, format=None, muxer=None, prepare=None):
        with av.open(str(path), "w", format=format, options=muxer) as container:
            stream = container.add_stream(codec, rate=rate, width=96, height=64, pix_fmt="yuv420p")
            stream.codec_context.gop_size = gop
            stream.codec_context.thread_count = 1
            if codec == "libx264":
                stream.options = {"preset": "superfast", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}
            elif codec == "libvpx-vp9":
                stream.options = {"deadline": "realtime", "cpu-used": "8"}
            if prepare:
                prepare(stream)
            for number, tick in enumerate(range(times) if isinstance(times, int) else times):
                pixels = np.zeros((64, 96, 3), np.uint8)
                pixels[:32] = np.repeat([255 * (number >> bit & 1) for bit in range(12)], 8)[:, None]
                pixels[32:, :48, 0] = 255
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts, frame.time_base = tick, 1 / Fraction(rate)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return make


@pytest.fixture(scope="session")
def numbers():
    def number(picture):
        return sum((picture.image.getpixel((8 * bit + 4, 16))[1] > 127) << bit for bit in range(12))

    return lambda clip: [number(picture) for picture in clip.frames]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        replies = self.server.replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        try:
            reply(self) if callable(reply) else self.answer(*reply)
        except ConnectionError:
            return  # the client gave up, as several tests want

    def answer(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """A local server that gives its `replies` in turn, and the last one from then on."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(limits, "BACKOFF_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.replies = [], [(404,)]
        server.url = f"http://127.0.0.1:{server.server_port}/media"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
