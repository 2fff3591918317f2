import json
from itertools import groupby
from pathlib import Path

import pytest
from duplicates.drawn import png
from PIL import Image


class Folder:
    """The current folder, with a cache of its own."""

    def __init__(self, command):
        self.command = command

    def put(self, files):
        """Takes names with their bytes or pictures."""
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(png(content) if isinstance(content, Image.Image) else content)

    def rows(self, *arguments, code=0):
        found, out, self.err = self.command("duplicates", *(arguments or ["."]))
        assert found == code, self.err
        return [json.loads(line) for line in out.splitlines()]

    def groups(self, *arguments, code=0):
        """The ids of each group, whose keeper is first."""
        groups = [list(own) for _, own in groupby(self.rows(*arguments, code=code), lambda row: row["group"])]
        for group in groups:
            assert [row["keep"] for row in group] == [True] + [False] * (len(group) - 1)
        return [[row["id"] for row in group] for group in groups]


@pytest.fixture
def folder(command, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(tmp_path / "cache"))
    return Folder(command)
