"""Prefixes and globs, read by the real s3fs from a small S3 server on loopback."""

import hashlib
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import echo_model
import pytest

from vlmbatch.api.inputs import Inputs
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs import open_inputs
from vlmbatch.options import InputOptions

s3fs = pytest.importorskip("s3fs")

PAGE = 3  # keys in one answer, so that every listing takes several
KEYS = "set/ set/a.jpg set/a/z.jpg set/b+[1].PNG set/clip.mp4 set/code.ts set/.hidden/c.jpg set2/d.jpg plain"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        data = self.server.objects.get(unquote(urlsplit(self.path).path).removeprefix("/bucket/"))
        self.send_response(404 if data is None else 200)
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()

    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        query = dict(parse_qsl(url.query))
        start = int(query.get("continuation-token", 0))
        if (key := unquote(url.path).removeprefix("/bucket/")) in objects:
            return self.answer(200, objects[key].decode("latin-1"))
        if url.path.strip("/") != "bucket":
            return self.answer(404, "<Error><Code>NoSuchBucket</Code><Message>No bucket</Message></Error>")
        if start >= self.server.denied_from:
            return self.answer(403, "<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>")
        keys = sorted(key for key in objects if key.startswith(query.get("prefix", "")))
        contents = "".join(
            f"<Contents><Key>{quote(key)}</Key><Size>{len(objects[key])}</Size>"
            f"<ETag>{hashlib.md5(objects[key]).hexdigest()}</ETag></Contents>"
            for key in keys[start : start + PAGE]
        )
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{start + PAGE}</NextContinuationToken>"
        contents += more if start + PAGE < len(keys) else "<IsTruncated>false</IsTruncated>"
        self.answer(200, f"<ListBucketResult><EncodingType>url</EncodingType>{contents}</ListBucketResult>")

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode("latin-1"))


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(autouse=True)
def bucket(server):
    server.objects, server.denied_from = dict.fromkeys(KEYS.split(), b"x"), 100
    return server


@pytest.mark.parametrize("url", ["s3://bucket/set/", "s3://bucket/set"])
def test_a_prefix_is_listed_like_a_folder(read, url):
    result = read(url)
    assert result.ids == ["a/z.jpg", "a.jpg", "b+[1].PNG"] and result.dataset.is_complete
    assert result.rows[2].source == result.rows[2].media[0].location == "s3://bucket/set/b+[1].PNG"
    assert {row.scope for row in result.rows} == {"s3://bucket/set"}
    left_out = ["1 video (--media all takes it)", "1 other file", "1 hidden or system item"]
    assert result.dataset.left_out() == left_out
    videos = read(url, media="video")
    assert videos.ids == ["clip.mp4"] and videos.dataset.has_video


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("set/*.jpg", ["set/a.jpg"]),
        ("set/*.mp4", ["set/clip.mp4"]),
        ("set/**/*.jpg", ["set/a/z.jpg", "set/a.jpg"]),
        ("set*/?.jpg", ["set/a.jpg", "set2/d.jpg"]),
        ("set/*.{PNG,jpg}", ["set/b+[1].PNG", "set/a.jpg"]),
        ("set/b+[1].PNG", ["set/b+[1].PNG"]),
        ("plain", ["plain"]),
    ],
)
def test_globs_and_single_objects_have_their_urls_as_ids(read, pattern, keys):
    assert read(f"s3://bucket/{pattern}").ids == [f"s3://bucket/{key}" for key in keys]


def test_a_stamp_follows_the_object(read, bucket):
    before = [row.stamp for row in read("s3://bucket").rows]
    bucket.objects["set/a.jpg"] = b"y"
    after = [row.stamp for row in read("s3://bucket").rows]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True, True]


@pytest.mark.parametrize("denied_from", [0, PAGE])
@pytest.mark.parametrize("url", ["s3://bucket/set/", "s3://bucket/set", "s3://bucket/*/a.jpg"])
def test_a_listing_that_fails_at_any_page_stops_the_run(read, bucket, url, denied_from):
    bucket.denied_from = denied_from
    with pytest.raises(VlmbatchError, match=r"Cannot list s3://bucket/.*Denied"):
        read(url)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/typo/", "No images found in s3://bucket/typo/"),
        ("s3://other/set/", "Cannot list s3://other/set/"),
        ("s3://buck*/set/", "name one bucket"),
        ("s3://bucket/*.tar", "download it first"),
    ],
)
def test_what_cannot_be_listed_is_named(read, url, message):
    with pytest.raises(VlmbatchError, match=message):
        read(url)


def test_no_remote_and_a_missing_driver_are_named(read, monkeypatch):
    with pytest.raises(VlmbatchError, match="--no-remote forbids listing"):
        open_inputs(["s3://bucket/set/"], InputOptions(), no_remote=True)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(VlmbatchError, match=r"vlmbatch\[cloud\]"):
        read("s3://bucket/set/")


def test_python_takes_a_prefix_too():
    inputs = Inputs("s3://bucket/set2/", InputOptions())
    inputs.open()
    assert [row.id for row in inputs.items] == ["d.jpg"]


def test_a_rerun_of_a_prefix_runs_only_what_changed(desk, bucket):
    bucket.objects = {f"set/{name}.jpg": echo_model.photo(name, 0) for name in ("a", "b #1+")}
    command = ("caption", "s3://bucket/set/", "-o", "out.jsonl")
    assert desk(*command).code == 0 and desk.column("out.jsonl") == ["a.jpg", "b #1+.jpg"]
    bucket.objects["set/a.jpg"] = echo_model.photo("new", 0)
    assert len(desk(*command).ran) == 1 and "new" in desk.column("out.jsonl", "caption")[0]
