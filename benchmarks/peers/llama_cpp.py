"""llama.cpp's server on the loopback address, with parallel slots."""

import base64
import io
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from PIL import Image

from vlmbatch import machine

SLOTS, TILE = 32, 512


def _convert(model: str, kind: str, folder: Path) -> tuple[Path, Path]:
    from benchmarks.peers.to_gguf import convert

    return convert(model, kind, folder)


@contextmanager
def contestant(model: str, dtype: str, flash: str) -> Iterator[Any]:
    program = shutil.which("llama-server")
    if not program:
        raise FileNotFoundError("llama-server is not on PATH; conda-forge's llama.cpp package has it")
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        with ProcessPoolExecutor(1) as apart:
            language, vision = apart.submit(_convert, model, dtype, Path(folder)).result()
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        command = [program, "-m", language, "--mmproj", vision, "--host", "127.0.0.1", "--port", port]
        command += ["-np", SLOTS, "-c", SLOTS * 512, "-t", machine.cores(), "-fa", flash, "--cache-ram", 0]
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False)
        with subprocess.Popen(list(map(str, command))) as server, client:
            try:
                _wait_for(server, client)
                yield lambda **job: _answer(client, **job)
            finally:
                server.terminate()


def _wait_for(server: subprocess.Popen[bytes], client: httpx.Client) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.2)
    raise RuntimeError(f"llama-server ended with code {server.returncode}")


def _answer(
    client: httpx.Client, files: list[str], prompts: list[str], max_tokens: int, batch: int
) -> list[str]:
    marker = client.get("/props").json()["media_marker"]

    def ask(file: str, prompt: str) -> str:
        # Sent at the tile's size: the server would pad it, which the model was not trained on.
        tile = io.BytesIO()
        Image.open(file).convert("RGB").resize((TILE, TILE), Image.Resampling.LANCZOS).save(tile, "BMP")
        text = f"<|im_start|>User:{marker}{prompt}<end_of_utterance>\nAssistant:"
        asked = {"prompt_string": text, "multimodal_data": [base64.b64encode(tile.getvalue()).decode()]}
        body = {"prompt": asked, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False}
        answer = client.post("/completion", json=body).raise_for_status().json()
        if answer["tokens_evaluated"] > 128:
            raise RuntimeError("llama-server cut the image into several tiles, which is not the same work")
        return str(answer["content"]).strip()

    with ThreadPoolExecutor(batch) as pool:
        return list(
            pool.map(lambda pair: ask(*pair), [(file, prompt) for file in files for prompt in prompts])
        )
