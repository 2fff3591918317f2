"""A scripted OpenAI-style server on loopback. Its model reads a number from the grey of each picture."""

import base64
import io
import json
import math
import re
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

NAME = "big-vl:8b"


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


def photos(count, folder="photos"):
    """Gives the caption that each should get."""
    Path(folder).mkdir(exist_ok=True)
    for number in range(count):
        Image.new("RGB", (48, 40), (4 * number,) * 3).save(f"{folder}/{number:02}.png")
    return [f"Photo {number}." for number in range(count)]


class Asked:
    """One request."""

    def __init__(self, handler, body):
        self.handler, self.body, self.headers, self.time = handler, body, handler.headers, time.monotonic()
        content = body["messages"][-1]["content"]
        self.parts = [{"text": content}] if isinstance(content, str) else content
        self.text = "\n".join(part["text"] for part in self.parts if "text" in part)
        self.urls = [part["image_url"]["url"] for part in self.parts if "image_url" in part]
        self.files = [base64.b64decode(url.partition(",")[2]) for url in self.urls]
        self.images = [Image.open(io.BytesIO(file)) for file in self.files]
        self.is_probe = self.text.startswith("What colour is this image?")
        self.number = round(self.images[0].getpixel((0, 0))[0] / 4) if self.images else None
        self.schema = body.get("response_format", {}).get("json_schema", {}).get("schema")

    @property
    def usual(self):
        """What a sound model says."""
        if not self.is_probe:
            return f"Photo {self.number}."
        colour = "red" if self.number else "green" if self.images else "unknown"
        return json.dumps({"colour": colour}) if self.schema else colour

    def reply(self, content=None, finish="stop", tokens=None, usage=None, model=None, **message):
        """`tokens` has a dict of probabilities for each token, with the one that was written first."""
        content = self.usual if content is None else content
        tokens = tokens or [{piece: 0.9} for piece in re.findall(r"\s*\w+|\s*\W", content)]
        listed = [[{"token": k, "logprob": math.log(v)} for k, v in one.items()] for one in tokens]
        most = self.body.get("top_logprobs", 0)
        logprobs = {"content": [one[0] | {"top_logprobs": one[:most]} for one in listed]}
        choice = {"message": {"role": "assistant", "content": content} | message, "finish_reason": finish}
        read = len(self.text.split()) + 64 * len(self.images) if usage is None else usage
        return {
            "model": model or self.body["model"],
            "choices": [choice | {"logprobs": logprobs if self.body.get("logprobs") else None}],
            "usage": {"prompt_tokens": read, "completion_tokens": len(tokens)},
        }

    def without(self, *fields):
        """For a server that passes over what it does not know."""
        return Asked(self.handler, {key: value for key, value in self.body.items() if key not in fields})


def error(status, message="It failed.", **headers):
    return status, {"error": {"message": message}}, headers


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.server.stand_in.sockets.append(self.connection)

    def do_GET(self):
        self.answer({"data": [{"id": name} for name in self.server.stand_in.models]})

    def do_POST(self):
        own = self.server.stand_in
        asked = Asked(self, json.loads(self.rfile.read(int(self.headers["content-length"]))))
        with own.lock:
            own.seen.append(asked)
            own.at_once += 1
            own.most_at_once = max(own.most_at_once, own.at_once)
        try:
            reply = own.every(asked) or (None if asked.is_probe else own.script(asked)) or asked.reply()
        finally:
            with own.lock:
                own.at_once -= 1
        self.answer(reply)

    def answer(self, reply):
        if reply == "drop":
            self.close_connection = True
            return
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client may leave at any time."""


class StandIn:
    """`every` may answer any request, and then `script` those of rows. None is the usual reply."""

    def __init__(self):
        self.every = self.script = lambda asked: None
        self.models, self.seen, self.sockets, self.port = [NAME], [], [], 0
        self.at_once = self.most_at_once = 0
        self.lock, self.ended = threading.Lock(), threading.Event()
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def rows(self):
        return [asked for asked in self.seen if not asked.is_probe]

    def tries(self, number):
        return sum(asked.number == number for asked in self.rows)

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.stand_in, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()

    def stop(self):
        """As a crash does, it breaks every connection."""
        self._server.shutdown()
        self._server.socket.close()
        while self.sockets:
            with suppress(OSError):
                self.sockets.pop().shutdown(socket.SHUT_RDWR)

    def restart(self, seconds):
        self.stop()
        time.sleep(seconds)
        self.start()
        return "drop"
