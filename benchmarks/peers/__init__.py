"""The contestants. Each module's `contestant(**settings)` gives `answer(files, prompts, max_tokens, ...)`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


class Failed(Exception):
    """A contestant cannot run here. The message says why."""


class Worker:
    def __init__(self, module: str, python: str = sys.executable, **settings: Any) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [python, "-m", "benchmarks.peers.worker", module, json.dumps(settings)]
        pipe, root = subprocess.PIPE, Path(__file__).resolve().parents[2]
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, cwd=root
        )
        self._read()

    def run(self, **job: Any) -> tuple[float, list[str]]:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        answer = self._read()
        return answer["seconds"], answer["texts"]

    def close(self) -> int:
        """Ends the process, and returns its peak memory, in bytes."""
        assert self._process.stdin
        self._process.stdin.close()
        peak = self._read()["peak"]
        self._process.wait()
        return int(peak)

    def _read(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise Failed((self._log.read().strip().splitlines() or ["it ended with no message"])[-1])
