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

from benchmarks.peers.typed import with_schema
from vlmbatch import machine

TILE = 512
_SLOTS = {"low": (32, 512), "high": (8, 4608)}  # by detail: their number, and the tokens of each
_CHATS = {
    "ask": "<|im_start|>User:{}<end_of_utterance>\nAssistant:",
    "markdown": "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>",
}


def _convert(model: str, kind: str, folder: Path, splits: bool) -> tuple[Path, Path]:
    from benchmarks.peers.to_gguf import convert

    return convert(model, kind, folder, splits)


@contextmanager
def contestant(model: str, dtype: str, flash: str, detail: str = "low", task: str = "ask") -> Iterator[Any]:
    program = shutil.which("llama-server")
    if not program:
        raise FileNotFoundError("llama-server is not on PATH; conda-forge's llama.cpp package has it")
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        with ProcessPoolExecutor(1) as apart:
            language, vision = apart.submit(_convert, model, dtype, Path(folder), detail == "high").result()
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        command = [program, "-m", language, "--mmproj", vision, "--host", "127.0.0.1", "--port", port]
        slots, tokens = _SLOTS[detail]
        command += ["-np", slots, "-c", slots * tokens, "-t", machine.cores(), "-fa", flash, "--cache-ram", 0]
        command += ["--special"] if task == "markdown" else []
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False)
        with subprocess.Popen(list(map(str, command))) as server, client:
            try:
                _wait_for(server, client)
                yield lambda **job: _answer(client, detail, task, **job)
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
    client: httpx.Client,
    detail: str,
    task: str,
    files: list[str],
    prompts: list[str],
    max_tokens: int,
    batch: int,
    schema: Any = None,
) -> list[str]:
    marker = client.get("/props").json()["media_marker"]

    def ask(file: str, prompt: str) -> str:
        image, sent = Image.open(file).convert("RGB"), io.BytesIO()
        if detail == "low":  # the server would pad it, which the model was not trained on
            image = image.resize((TILE, TILE), Image.Resampling.LANCZOS)
        image.save(sent, "BMP")
        text = _CHATS[task].format(marker + with_schema(prompt, schema))
        asked = {"prompt_string": text, "multimodal_data": [base64.b64encode(sent.getvalue()).decode()]}
        body = {"prompt": asked, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False}
        body |= {"json_schema": schema} if schema else {}
        answer = client.post("/completion", json=body).raise_for_status().json()
        if detail == "low" and not schema and answer["tokens_evaluated"] > 128:
            raise RuntimeError("llama-server cut the image into several tiles, which is not the same work")
        return str(answer["content"]).strip()

    with ThreadPoolExecutor(batch) as pool:
        return list(
            pool.map(lambda pair: ask(*pair), [(file, prompt) for file in files for prompt in prompts])
        )
