import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import echo_model
import pytest
from PIL import Image

from vlmbatch.cli import display
from vlmbatch.run import pipeline
from vlmbatch.store.reader import open_results


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_only_results_go_to_stdout_and_the_run_names_its_model(desk):
    desk.photos(1)
    desk.write("photos/bad.jpg", "decode")
    desk.write("photos/notes.txt", "")
    done = desk("caption", "photos")
    assert done.code == 3
    assert [(row["id"], row["caption"], row["error_kind"]) for row in lines(done.out)] == [
        ("00.jpg", "photo 0", None),
        ("bad.jpg", None, "decode"),
    ]
    _, _, model, summary = done.err.splitlines()
    assert model == "Model: scripted/v1 (revision 111111111111), float32, low detail."
    assert re.fullmatch(
        r"Done: 2 rows run in .+ rows/s\), 1 failed \(1 decode\)\. Left out: 1 \.txt file\.", summary
    )


def test_stdout_and_both_formats_hold_the_same_rows(desk):
    desk.photos(2)
    desk.write("m.csv", "image,label,code\nphotos/00.jpg,cat,007\nphotos/01.jpg,,1\n")
    for name in ("out.jsonl", "OUT.PARQUET"):
        desk("caption", "m.csv", "-o", name)
        assert list(open_results(name).rows()) == lines(desk("caption", "m.csv", "-o", "-").out)
        assert open_results(name).settings["model"] == "scripted/v1"
    assert desk.rows("out.jsonl")[0]["input_label"] == "cat"


def test_quiet_speaks_only_of_failure(desk):
    desk.photos(1)
    assert desk("caption", "photos", "--quiet").err == "a library's chatter\n"
    desk.write("photos/bad.jpg", "decode")
    assert (
        desk("caption", "photos", "--quiet", "-o", "out.jsonl").err.splitlines()[1].startswith("Done: 2 rows")
    )


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("caption nowhere", 1, "nowhere does not exist"),
        ("caption photos --media video", 1, "No videos found in photos"),
        ("caption photos -m no/such", 1, "There is no model"),
        ("caption photos -o photos/00.jpg/out.jsonl", 1, "Cannot write"),
        ("status nothing.jsonl", 1, "does not exist"),
        ("caption photos -o out.csv", 2, ".jsonl or .parquet; `vlmbatch export --to csv`"),
        ("caption photos -o photos", 2, "is a folder"),
        ("caption photos --frames 2 --fps 2", 2, "not both"),
        ("caption photos --batch-size 0", 2, "--batch-size"),
        ("caption photos --max-memory 8", 2, "such as 500MB"),
        ("caption photos --segment nan", 2, "--segment"),
        ("caption photos --shard 3/3", 2, "K from 0"),
        ("caption photos --limit -1", 2, "--limit"),
        ("caption photos --ray-workers 2", 2, "without --ray"),
        ("classify photos", 2, "--labels"),
        ("classify photos --labels cat.txt", 2, "no label file"),
        ("classify photos --labels a,b --truth-column kind", 2, "no column 'kind'"),
        ("classify photos --labels a,b --text-column title", 2, "title"),
        ("localize photos -q cat --draw photos/boxes", 2, "would become inputs"),
    ],
)
def test_a_failure_is_a_sentence_and_an_exit_code(desk, arguments, code, said):
    desk.photos(1)
    failed = desk(*arguments.split())
    assert (failed.code, failed.out, failed.ran) == (code, "", [])
    assert said in failed.err.splitlines()[-1]
    assert "Traceback" not in failed.err


def test_a_bug_shows_its_traceback_only_with_debug_and_keeps_the_finished_rows(desk, monkeypatch):
    desk.photos(3)
    extents = pipeline.extents_of
    monkeypatch.setattr(
        pipeline, "extents_of", lambda row, *rest: 1 / 0 if row.id == "02.jpg" else extents(row, *rest)
    )
    plain = desk("caption", "photos", "-o", "out.jsonl")
    assert (plain.code, "Traceback" in plain.err, len(desk.rows("out.jsonl"))) == (1, False, 2)
    assert "Traceback" in desk("caption", "photos", "--debug").err


def test_flags_reach_the_model(desk):
    desk.photos(1)
    flags = "--cache c --cache-size 1.5GB --max-memory 2GiB --batch-size 4 --device CPU --trust-remote-code"
    (load,) = desk("embed", "photos", *flags.split()).loads
    assert (load["cache"], load["cache_size"], load["max_memory"]) == (
        str(desk.folder / "c"),
        15 * 10**8,
        2**31,
    )
    assert (load["batch_size"], load["device"], load["trust_remote_code"]) == (4, "cpu", True)


def test_flags_reach_each_task(desk):
    desk.photos(1)
    desk.write("questions.txt", "Where?\n")
    for arguments, expected in [
        ("caption --temperature 0.5 --top-p 0.9 --seed 3 --stop a --stop b", {"seed": 3, "stop": ["a", "b"]}),
        ("classify --labels a,b --multi-label --top-k 1", {"multi_label": True, "top_k": 1}),
        (
            "ask -q Who? --questions questions.txt --logprobs",
            {"questions": ["Who?", "Where?"], "logprobs": True},
        ),
        ("localize -q cat --method relevance", {"queries": ["cat"], "method": "relevance"}),
        ("embed --pool last", {"pool": "last"}),
    ]:
        assert desk(*arguments.split(), "photos", "-o", "out.jsonl", "--overwrite").code == 0
        assert json.loads(desk("status", "out.jsonl", "--json").out)["settings"].items() >= expected.items()


def test_max_errors_stops_and_saves(desk):
    for number in range(5):
        desk.write(f"photos/{number}.jpg", "decode")
    stopped = desk("caption", "photos", "-o", "out.parquet", "--max-errors", 2)
    assert (stopped.code, len(desk.rows("out.parquet"))) == (1, 3)
    assert "--max-errors 2" in stopped.err


def test_a_sample_is_seeded_and_in_input_order(desk):
    ids = desk.photos(40)
    first, again, other = (desk("caption", "photos", "--sample", 5, "--seed", seed).ran for seed in (1, 1, 2))
    assert first == again == sorted(first) != other
    assert len(first) == 5
    assert desk("caption", "photos", "--sample", 99).ran == ids


def test_a_preview_counts_towards_the_whole_run(desk):
    ids = desk.photos(9)
    previewed = desk("caption", "photos", "--sample", 3, "--seed", 7, "-o", "out.jsonl").ran
    assert sorted(previewed + desk("caption", "photos", "-o", "out.jsonl").ran) == ids
    assert desk.column("out.jsonl") == ids


def test_accuracy_covers_the_rows_of_earlier_runs_too(desk):
    desk.photos(2)
    desk.write("m.csv", "image,label\nphotos/00.jpg,photo 0\nphotos/01.jpg,dog\n")
    command = "classify", "m.csv", "--labels", "photo 0,photo 1", "--prompt", "What?", "-o", "out.parquet"
    desk(*command, "--limit", 1)
    assert "Accuracy: 50.0% (1 of 2)" in desk(*command, "--truth-column", "Label").err
    assert desk(*command).code == 0
    assert open_results("out.parquet").settings["truth_column"] == "Label"


def test_a_dry_run_decodes_every_input_without_the_model_and_writes_nothing(desk):
    Image.new("RGB", (8, 8)).save("good.png")
    Path("bad.jpg").write_text("<html>")
    desk.write("list.txt", "good.png\nbad.jpg\ngone.jpg\n")
    checked = desk("caption", "list.txt", "--dry-run")
    assert (checked.code, checked.loads) == (3, [])
    assert [row["error_kind"] for row in lines(checked.out)] == [None, "decode", "not_found"]
    assert (
        "bad.jpg failed: list.txt, line 2" in desk("caption", "list.txt", "--dry-run", "-o", "out.jsonl").err
    )
    assert not list(Path().glob("out*"))
    desk.write("theirs.jsonl", "{}\n")
    assert desk("caption", "good.png", "--dry-run", "-o", "theirs.jsonl").code == 1


def test_without_a_terminal_progress_is_plain_lines(desk, monkeypatch):
    desk.photos(4)
    monkeypatch.setattr(display, "LOG_SECONDS", 0.02)
    monkeypatch.setenv("ECHO_SECONDS", "0.1")
    err = desk("caption", "photos", "--batch-size", 1).err
    assert re.search(r"^[1-3] of 4 rows, [\d.]+ rows/s, [\d.]+ s left$", err, re.MULTILINE)
    assert not set(err) & {"\r", "\x1b"}


def test_a_terminal_gets_a_bar_and_readable_lines(desk):
    desk.photos(3)
    desk.write("photos/x.jpg", "\x1b[2Jtricky")
    ours, theirs = pty.openpty()
    env = {"ECHO_SECONDS": "0.5", "TERM": "xterm"}
    # With two loaders the first row may run last, and rows are counted in order, so all at once.
    flags = "--batch-size", 1, "--workers", 1
    process = desk.start("caption", "photos", *flags, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    shown = ""
    with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux ends a terminal with an error
        while chunk := screen.read(4096):
            shown += chunk.decode(errors="replace")
    assert process.wait() == 0
    assert re.search(r"\d+% \|.+\| \d of 4 rows, [\d.]+ rows/s, [\d.]+ s left", shown)
    assert "\r01.jpg: photo 1\r\n" in shown
    assert "x.jpg: \\x1b[2Jtricky" in shown


def test_a_slow_producer_gets_each_answer_and_a_reader_that_leaves_ends_the_run_quietly(desk):
    desk.photos(3)
    process = desk.start("caption", stdin=subprocess.PIPE, bufsize=0)
    for number in range(2):
        process.stdin.write(b"photos/0%d.jpg\n" % number)
        row = json.loads(process.stdout.readline())
        assert (row["caption"], "frame_times" in row) == (f"photo {number}", False)
    process.stdout.close()
    process.stdin.write(b"photos/02.jpg\n")
    assert process.wait() == 0
    assert process.stderr.read().decode().splitlines()[-1].startswith("Model:")


def test_a_video_that_comes_late_on_a_pipe_gets_its_columns(desk):
    desk.photos(1)
    desk.write("clip.mp4", "film")
    process = desk.start("caption", "-o", "out.parquet", stdin=subprocess.PIPE)
    process.communicate(b"photos/00.jpg\nclip.mp4\n")
    assert desk.column("out.parquet", "frame_times") == [None, [0, 1, 2, 3]]


def test_empty_stdin_is_not_the_current_folder(desk):
    desk.photos(1, ".")
    process = desk.start("classify", "--labels", "a,b", "--text-column", "x", stdin=subprocess.PIPE)
    out, err = process.communicate(b"")
    assert (process.returncode, out) == (0, b"")
    assert b"name it: ." in err


def test_a_mac_is_kept_awake_for_the_run(desk, monkeypatch):
    desk.photos(1)
    desk.write(
        "bin/caffeinate", '#!/bin/sh\necho "$$ $*" > asked.tmp; mv asked.tmp asked; exec sleep 60\n'
    ).chmod(0o755)
    monkeypatch.setenv("PATH", f"{desk.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(echo_model.EchoRunner, "look_at", lambda *_: desk.wait_until(Path("asked").exists))
    desk("caption", "photos")
    pid, *arguments = Path("asked").read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def imported_by(*arguments, **more):
    command = [sys.executable, "-X", "importtime", "-m", "vlmbatch", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **more)
    return {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}


def test_help_and_an_idle_rerun_import_no_model_code(desk):
    heavy = {"mlx", "mlx_vlm", "transformers", "huggingface_hub", "llvmlite", "ray"}
    assert not imported_by("caption", "--help") & {*heavy, "numpy", "pyarrow", "PIL"}
    desk.photos(1)
    desk("caption", "photos", "-o", "out.parquet")
    rerun = imported_by("caption", "photos", "-o", "out.parquet")
    assert "pyarrow" in rerun
    assert not rerun & heavy


def test_version_and_completion(desk, monkeypatch):
    assert re.fullmatch(r"vlmbatch \d+\.\d+\.\d+\n", desk("--version").out)
    monkeypatch.setenv("_VLMBATCH_COMPLETE", "complete_bash")
    for words, expected in [("vlmbatch cl", "classify\n"), ("vlmbatch caption --style d", "detailed\n")]:
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(len(words.split()) - 1))
        assert desk().out == expected
