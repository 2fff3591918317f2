"""Exports and reports that are killed, run at once, or fill the disk; and files that are links or private."""

import errno
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import pytest
from review.samples import SIZE, box, export, files_in, photo, row, save

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.review.export import copies, log
from vlmbatch.review.export.xmp.packet import Packet
from vlmbatch.review.report import ReportOptions, write_report
from vlmbatch.store.reader import open_results


class Killed(BaseException):
    pass


def results_of(folder, word, name="r.jsonl", count=2):
    paths = [folder / f"{n}.jpg" for n in range(count)]
    columns = {"caption": f"A {word}.", "label": word, "boxes": [box(word)], **SIZE}
    return save(folder / name, [row(path if path.exists() else photo(path), **columns) for path in paths])


def report(results, page):
    return write_report(open_results(results), page, ReportOptions())


def contents(folder):
    files = (name for name in files_in(folder) if name != "r.jsonl")
    return {name: (folder / name).read_bytes() for name in files}


@pytest.mark.parametrize(
    ("format", "output"),
    [("xmp", None), ("sidecar", None), ("yolo", "out"), ("folders", "out"), ("csv", "o.csv")],
)
@pytest.mark.long
def test_a_repeat_mends_a_kill_before_any_line_of_the_log(tmp_path, monkeypatch, format, output):
    record = log.ExportLog.record

    def run(folder, word, lines=None):
        left = itertools.count(lines or 0, -1)

        def dying(*arguments, **facts):
            if lines is not None and next(left) == 0:
                raise Killed
            record(*arguments, **facts)

        with monkeypatch.context() as patch:
            patch.setattr(log.ExportLog, "record", dying)
            return export(results_of(folder, word), format, output and folder / output)

    for word in ("ant", "bee", "cat"):
        run(tmp_path / "whole", word)
    wanted = contents(tmp_path / "whole")
    for step, lines in itertools.product(("ant", "bee"), range(40)):
        folder = tmp_path / f"{step}{lines}"
        try:
            for word in ("ant", "bee")[: 1 + (step == "bee")]:
                run(folder, word, lines if word == step else None)
        except Killed:
            told = [run(folder, word) for word in ("ant", "bee", "cat") if word >= step]
            assert not any(verb in "".join(told) for verb in ("Kept", "Left out")), (lines, told)
            found = {
                name: data.replace(os.fsencode(folder.name), b"whole")
                for name, data in contents(folder).items()
            }
            assert found == wanted, (step, lines)
        else:
            assert lines > 0
    assert run(folder, "cat", lines=40)  # so every line has had its kill


def test_a_kill_is_mended_though_the_photo_manager_has_saved_the_sidecar_since(tmp_path, monkeypatch):
    sidecar, replace = tmp_path / "0.jpg.xmp", os.replace
    export(results_of(tmp_path, "ant", count=1), "xmp")
    for word, is_made in (("bee", True), ("cat", False)):

        def dying(*paths, is_made=is_made):
            if is_made:
                replace(*paths)
            raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "replace", dying)
            export(results_of(tmp_path, word, count=1), "xmp")
        sidecar.write_text(sidecar.read_text() + "\n")
    assert "Kept" not in export(results_of(tmp_path, "cat", count=1), "xmp")
    packet = Packet(sidecar.read_bytes())
    assert (packet.keywords(), packet.captions("")[0]) == ([("cat",)], "A cat.")


def at_once(*calls):
    start = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (start.wait(), call())[1], calls))


def test_xmp_exports_at_once_all_get_their_keywords_in(tmp_path):
    words = ["ant", "bee", "cat"]
    files = [results_of(tmp_path, word, f"{word}.jsonl", count=30) for word in words]
    told = at_once(*(lambda file=file: export(file, "xmp", columns="label") for file in [*files, files[0]]))
    assert not any("Could not" in each or "Kept" in each for each in told)
    for n in range(30):
        assert sorted(Packet((tmp_path / f"{n}.jpg.xmp").read_bytes()).keywords()) == [
            (word,) for word in words
        ]
    assert not list(tmp_path.glob(".vlmbatch-*"))


def test_exports_to_one_folder_and_reports_to_one_page_take_turns(tmp_path):
    results = results_of(tmp_path, "ant", count=30)
    told = at_once(*[lambda: export(results, "yolo")] * 3)
    assert sorted(each.split()[0] for each in told) == ["The", "The", "Wrote"]
    assert len(files_in(tmp_path / "r-yolo")) == 62
    report(results, tmp_path / "alone.html")
    at_once(*[lambda: report(results, tmp_path / "r.html")] * 3)
    assert (tmp_path / "r.html").read_bytes() == (tmp_path / "alone.html").read_bytes()


FILES = [
    ("xmp", None, "0.jpg.xmp"),
    ("sidecar", None, "0.txt"),
    ("csv", "o.csv", "o.csv"),
    ("coco", "out", "out/annotations.json"),
    ("report", "r.html", "r.html"),
]


def write(tmp_path, format, output, word, **options):
    results, output = results_of(tmp_path, word), output and tmp_path / output
    return report(results, output) if format == "report" else export(results, format, output, **options)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("format", "output", "name"), FILES)
def test_a_file_that_is_a_link_stays_one(tmp_path, format, output, name, overwrite):
    write(tmp_path, format, output, "ant")
    file, real = tmp_path / name, tmp_path / "store" / f"kept{os.path.splitext(name)[1]}"
    real.parent.mkdir()
    file.symlink_to(file.rename(real))
    write(tmp_path, format, output, "zebra", overwrite=overwrite)
    assert file.readlink() == real and "zebra" in real.read_text()


def test_a_text_that_several_images_link_to_is_not_written_through(tmp_path):
    (shared := tmp_path / "store/default.txt").parent.mkdir()
    shared.write_text("mine")
    for name in ("0.txt", "other.txt"):
        (tmp_path / name).symlink_to(shared)
    write(tmp_path, "sidecar", None, "ant", overwrite=True)
    assert (shared.read_text(), (tmp_path / "0.txt").read_text()) == ("mine", "A ant.\n")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("format", "output", "name"), [*FILES, ("sidecar", "out", "out/0.txt")])
def test_a_private_file_stays_private(tmp_path, format, output, name, overwrite):
    write(tmp_path, format, output, "ant")
    (file := tmp_path / name).chmod(0o600)
    write(tmp_path, format, output, "zebra", overwrite=overwrite)
    assert "zebra" in file.read_text() and file.stat().st_mode & 0o777 == 0o600


def test_a_report_replaces_no_page_of_the_users(tmp_path):
    (tmp_path / "r.html").write_text("<title>My gallery</title>")
    with pytest.raises(UsageError, match="is no report"):
        write(tmp_path, "report", "r.html", "ant")
    assert (tmp_path / "r.html").read_text() == "<title>My gallery</title>"


@pytest.mark.parametrize(
    ("format", "output", "options"),
    [("folders", "out", {"copy": True}), ("yolo", "out", {}), ("xmp", None, {}), ("sidecar", None, {})],
)
def test_a_full_disk_is_named_in_one_line_and_a_repeat_goes_on(
    tmp_path, monkeypatch, format, output, options
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(VlmbatchError) as caught:
        if output:
            patch.setattr(copies, "open", full, raising=False)
        else:
            patch.setattr(log.ExportLog, "_commit", full)
        write(tmp_path, format, output, "ant", **options)
    assert caught.match(rf"^Cannot write {tmp_path}/{output or '0.'}\S*: the disk at /\S* is full \(.*\)\.$")
    assert not list(tmp_path.rglob("*.tmp"))
    assert "Kept" not in write(tmp_path, format, output, "ant", **options)


@pytest.mark.parametrize("format", ["xmp", "sidecar", "srt"])
def test_nothing_is_written_into_a_library_of_apple_photos(tmp_path, format):
    library = tmp_path / "Photos Library.photoslibrary"
    inside, outside = photo(library / "originals/A/1.jpg"), photo(tmp_path / "2.jpg")
    (tmp_path / "link").symlink_to(inside.parent)
    paths = (inside, tmp_path / "link/1.jpg", outside)
    results = save(tmp_path / "r.jsonl", [row(path, str(path), caption="x", end=1.0) for path in paths])
    told = export(results, format)
    assert "Wrote 1 " in told and "Skipped 2 because the file is inside a library of Apple Photos" in told
    with pytest.raises(UsageError, match="only Photos may change"):
        export(results, "imagefolder", library / "out")
    assert files_in(library) == ["originals/A/1.jpg"]


def test_a_pipe_is_never_replaced_by_a_file(tmp_path):
    results = results_of(tmp_path, "cat")
    os.mkfifo(pipe := tmp_path / "pipe.html")
    with pytest.raises(UsageError, match="is a device or a pipe"):
        export(results, "csv", pipe, overwrite=True)
    with pytest.raises(UsageError, match="must be a file"):
        write_report(open_results(results), pipe, ReportOptions())
    assert pipe.is_fifo()


def test_a_dash_is_stdout_and_a_failed_write_says_so(tmp_path, monkeypatch, capsys):
    results = results_of(tmp_path, "cat")
    monkeypatch.chdir(tmp_path)
    export(results, "csv", Path("-"), columns="id")
    assert capsys.readouterr().out.split() == ["id", "0.jpg", "1.jpg"]
    with pytest.raises(UsageError, match="cannot go to stdout"):
        export(results, "folders", Path("-"))
    assert not Path("-").exists()
    full = Mock(**{"buffer.write.side_effect": OSError(errno.ENOSPC, "No space left")})
    with redirect_stdout(full), pytest.raises(VlmbatchError, match="Cannot write to stdout: No space left"):
        export(results, "csv")
