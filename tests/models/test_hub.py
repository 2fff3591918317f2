"""Each way of not finding a model, against a hub of our own on the loopback address."""

import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from vlmbatch.errors import VlmbatchError
from vlmbatch.models import hub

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
    def use(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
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


def test_a_folder_that_is_no_model_is_named(tmp_path):
    with pytest.raises(VlmbatchError, match=r"is not a model: its config\.json cannot be read"):
        hub.locate(str(tmp_path), None)
    with pytest.raises(VlmbatchError, match="neither a folder nor a name"):
        hub.locate(str(tmp_path / "typo"), None)
