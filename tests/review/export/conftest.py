import functools
import json
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def site(tmp_path):
    """A folder served on this machine: its path, its URL, and the paths that were asked for."""
    folder, asked = tmp_path / "site", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.fixture
def exiftool():
    """Makes changes to a file's metadata, or without any reads its XMP."""
    if not shutil.which("exiftool"):
        pytest.skip("exiftool is not on the PATH")

    def run(path, *changes):
        options = (
            ["-m", "-overwrite_original", *changes]
            if changes
            else ["-json", "-struct", "-XMP:all", "-warning"]
        )
        output = subprocess.run(["exiftool", *options, path], capture_output=True, check=True).stdout
        return None if changes else json.loads(output)[0]

    return run
