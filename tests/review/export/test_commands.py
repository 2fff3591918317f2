"""`export` and `report` from the command line."""

import logging
from types import SimpleNamespace

import pytest
from review.samples import FAILED, photo, row, save

from vlmbatch.cli.app import run


@pytest.fixture
def vlmbatch(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        code = run(arguments)
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=code, stdout=stdout, stderr=stderr)

    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("vlmbatch")
    level = log.level
    for name in ("handlers", "propagate"):  # the command line sets them for the whole process
        monkeypatch.setattr(log, name, getattr(log, name))
    yield command
    log.setLevel(level)


def test_export_tells_by_its_exit_code_whether_anything_could_not_be_written(vlmbatch, tmp_path):
    rows = [row(photo(tmp_path / "a.jpg"), caption="=A cat"), row(photo(tmp_path / "b.jpg"), **FAILED)]
    save(tmp_path / "r.jsonl", rows)
    done = vlmbatch("export", "r.jsonl", "--to", "sidecar", "--prefix", "sks ", "--suffix", "!")
    assert (done.returncode, done.stdout, (tmp_path / "a.txt").read_text()) == (0, "", "sks =A cat!\n")
    assert "Skipped 1" in done.stderr
    done = vlmbatch("export", "r.jsonl", "--to", "CSV")
    assert done.returncode == 0 and done.stdout.startswith("id,source,") and "'=A cat" in done.stdout
    done = vlmbatch("export", "r.jsonl", "--to", "yolo")
    assert done.returncode == 2 and "has no boxes" in done.stderr
    done = vlmbatch("export", "r.jsonl", "--to", "imagefolder", "-o", "a.txt/out")
    assert done.returncode == 1 and "Cannot write a.txt/out" in done.stderr
    (tmp_path / "a.jpg").unlink()
    done = vlmbatch("export", "r.jsonl", "--to", "imagefolder")
    assert done.returncode == 3 and "a.jpg (there is no such file)" in done.stderr


def test_report_is_written_beside_the_results_or_where_told(vlmbatch, tmp_path):
    save(tmp_path / "r.parquet", [row(photo(tmp_path / "a.jpg"), caption="A cat")])
    for arguments, name in (((), "r.html"), (("-o", "new/page.html"), "new/page.html")):
        done = vlmbatch("report", "r.parquet", *arguments)
        assert (done.returncode, done.stderr) == (0, f"Wrote {name}: 1 row, 1 with a thumbnail.\n")
        assert "A cat" in (tmp_path / name).read_text()
