"""Downloads, and each way that they fail, against a hub of our own on the loopback address."""

import hashlib
import io
import json
import logging
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from vlmbatch.errors import VlmbatchError
from vlmbatch.models import hub
from vlmbatch.options import ModelOptions

ANSWERS = {"absent": (404, "RepoNotFound"), "gated": (403, "GatedRepo"), "old": (404, "RevisionNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def use_port(monkeypatch, tmp_path):
    def only_loopback(host, *more, real=socket.getaddrinfo, **keywords):
        assert host == "127.0.0.1"
        return real(host, *more, **keywords)

    def use(port):
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    return use


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "no such model"), ("gated", "accept its terms"), ("old", "no revision v2")]
)
def test_a_refusal_is_one_sentence(use_port, name, cause):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_port(server.server_port)
        with pytest.raises(
            VlmbatchError, match=f"^Could not download the model someone/{name}: .*{cause}.*\\.$"
        ):
            hub.locate(f"someone/{name}", "v2")
        server.shutdown()


def test_no_network_is_one_sentence(use_port, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_port(deaf.getsockname()[1])
        with pytest.raises(VlmbatchError, match=r"not in the download cache, .* cannot be reached\.$"):
            hub.locate("someone/model", None)
    assert caplog.messages == []


class Repository(Hub):
    """Serves `server.files` at `server.commit`, but gives `server.refusal` for `server.refused`."""

    def do_HEAD(self):
        files, name = self.server.files, self.path.rsplit("/", 1)[-1]
        self.server.asked.append(self.path)
        if self.server.refused in self.path:
            status, headers = self.server.refusal
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            return self.end_headers()
        listing = [
            {"type": "file", "path": one, "size": len(files[one]), "oid": digest(files[one])} for one in files
        ]
        body = json.dumps(listing).encode() if "/tree/" in self.path else files[name]
        self.send_response(200)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def repository(use_port):
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.files = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": bytes(5000)}
        server.commit, server.refused, server.asked = "a" * 40, "nothing", []
        server.refusal = 403, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_port(server.server_port)
        yield server
        server.shutdown()


def fetch(revision=None):
    model, commit, _ = hub.locate("someone/model", revision)
    return hub.folder_of(ModelOptions(model, revision=commit))


def test_a_model_with_no_preprocessor_config_counts_as_cached(repository):
    folder = fetch()
    repository.asked.clear()
    assert fetch(folder.name) == folder and repository.asked == []


def test_a_cut_download_is_finished(repository):
    (fetch() / "tokenizer.json").unlink()
    assert (fetch() / "tokenizer.json").read_bytes() == b"[]"


def test_a_cached_model_runs_when_the_hub_or_a_proxy_refuses(repository, monkeypatch):
    folder, repository.refused = fetch(), "/"
    assert fetch() == folder

    def refuse(*_, **__):
        raise OSError("403 Forbidden, from the proxy")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    assert fetch() == folder
    with pytest.raises(VlmbatchError, match="from the proxy"):
        fetch("other-branch")


@pytest.mark.parametrize("refused", ["/", "/tree/", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "headers", "cause", "wait"),
    [
        (429, {"Retry-After": "40"}, "limits the rate of requests (429)", 41),
        (429, {}, "limits the rate of requests (429)", 1),
        (503, {}, "answers with the error 503", 1),
    ],
)
def test_a_busy_hub_is_named_at_each_wait_and_at_the_end(
    repository, monkeypatch, caplog, refused, status, headers, cause, wait
):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    repository.refused, repository.refusal = refused, (status, headers)
    with pytest.raises(VlmbatchError) as caught:
        fetch()
    assert f"the Hugging Face Hub {cause}; try again later" in str(caught.value)
    notices = [message for message in caplog.messages if "Trying again" in message]
    assert notices == [f"The Hugging Face Hub {cause}. Trying again in {one:.0f} s." for one in waits]
    assert waits[:1] == [wait]


@pytest.mark.parametrize("message", ["Invalid credentials in Authorization header", "Token is expired"])
def test_a_bad_token_is_named_but_not_shown(repository, monkeypatch, message):
    repository.refused, repository.refusal = "/", (401, {"X-Error-Message": message})
    with pytest.raises(VlmbatchError, match="check the name"):  # what the Hub tells a guest of any unknown
        fetch()
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with pytest.raises(VlmbatchError, match="refuses the token in HF_TOKEN") as caught:
        fetch()
    assert "made-up" not in str(caught.value)


def test_offline_mode_is_named(repository, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(VlmbatchError, match="HF_HUB_OFFLINE is set"):
        fetch()


def test_a_failed_upgrade_leaves_the_earlier_revision_in_use(repository, caplog):
    earlier = fetch()
    repository.files["model.safetensors"] = bytes(6000)
    repository.commit, repository.refused = "b" * 40, "model.safetensors"
    assert [fetch(), fetch()] == [earlier, earlier]
    assert "Using revision aaaaaaa from the download cache." in caplog.text
    with pytest.raises(VlmbatchError):
        fetch("b" * 40)
    repository.refused = "nothing"
    assert fetch().name == "b" * 40


@pytest.mark.parametrize("is_quiet", [False, True])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_download_is_one_bar_or_plain_lines_or_silent(
    repository, monkeypatch, caplog, is_terminal, is_quiet
):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        sys.modules["huggingface_hub.utils.tqdm"], "are_progress_bars_disabled", lambda _: False
    )
    monkeypatch.setattr(hub, "_LOG_SECONDS", 0)
    caplog.set_level(logging.WARNING if is_quiet else logging.INFO, "vlmbatch")
    fetch()
    frames = [frame for frame in stderr.getvalue().split("\r") if frame.strip()]
    assert bool(frames) == (is_terminal and not is_quiet)
    assert all(frame.startswith("someone/model: ") and "\n" not in frame for frame in frames)
    assert ("Downloaded 0.00 of 0.00 GB." in caplog.messages) == (not is_terminal and not is_quiet)
    assert bool(caplog.messages) != is_quiet


def test_a_folder_that_is_no_model_is_named(tmp_path):
    with pytest.raises(VlmbatchError, match=r"is not a model: its config\.json cannot be read"):
        hub.locate(str(tmp_path), None)
    with pytest.raises(VlmbatchError, match="neither a folder nor a name"):
        hub.locate(str(tmp_path / "typo"), None)
