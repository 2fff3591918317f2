import unicodedata

import av
import pytest
from review.samples import FAILED, export, files_in, row, save

from vlmbatch.errors import UsageError


def segments(path, *texts):
    path.touch()
    return [
        row(path, start=1800.5 * n, end=1800.5 * (n + 1), **({"caption": text} if text else FAILED))
        for n, text in enumerate(texts)
    ]


def test_equal_neighbours_are_joined_but_not_across_a_gap(tmp_path):
    rows = segments(tmp_path / "a.mp4", "A cat.", "A cat.", None, "A cat.", "A dog.\n\nIt runs.")
    assert "Wrote 1 subtitle file" in export(save(tmp_path / "r.jsonl", rows), "srt")
    assert (tmp_path / "a.srt").read_text() == (
        "1\n00:00:00,000 --> 01:00:01,000\nA cat.\n\n"
        "2\n01:30:01,500 --> 02:00:02,000\nA cat.\n\n"
        "3\n02:00:02,000 --> 02:30:02,500\nA dog. It runs.\n\n"
    )


def test_ffmpeg_shows_markup_as_text(tmp_path):
    text = "<b>猫</b> {\\an8} 00:00:01,000 --> 00:00:02,000"
    export(save(tmp_path / "r.jsonl", segments(tmp_path / "a.mp4", text)), "srt", tmp_path / "one.srt")
    with av.open(tmp_path / "one.srt") as file:
        (shown,) = (each.dialogue.decode() for packet in file.demux() for each in packet.decode())
    assert unicodedata.normalize("NFKC", shown.replace("\u2060", "")) == text


def test_a_folder_takes_each_video_and_the_hits_of_a_search_come_in_order_of_time(tmp_path):
    hits = [("a.mp4", 4.0), ("a.mov", 0.0), ("a.mp4", 2.0)]
    rows = [
        {"query": "a dog", "id": id, "source": f"/{id}", "score": 0.5, "start": t, "end": t + 2}
        for id, t in hits
    ]
    results = save(tmp_path / "r.jsonl", rows)
    export(results, "srt", tmp_path / "out")
    assert files_in(tmp_path / "out") == ["a-2.srt", "a.srt"]
    assert (tmp_path / "out/a.srt").read_text() == "1\n00:00:02,000 --> 00:00:06,000\na dog\n\n"
    with pytest.raises(UsageError, match="2 videos"):
        export(results, "srt", tmp_path / "one.srt")


def test_refuses_results_without_times(tmp_path):
    with pytest.raises(UsageError, match="no times"):
        export(save(tmp_path / "r.jsonl", [row(None, "a", caption="x")]), "srt")


def test_control_characters_reach_no_subtitle_and_no_caption_file(tmp_path):
    results = save(
        tmp_path / "r.jsonl", segments(tmp_path / "a.mp4", "A\0 cat\x1b,\x9b\x7f\tasleep.", "\0\x07")
    )
    assert "Skipped 1 because the row has no text" in export(results, "srt")
    with av.open(tmp_path / "a.srt") as file:
        shown = [each.dialogue for packet in file.demux() for each in packet.decode()]
    assert shown == [b"A cat, asleep."]
    export(save(tmp_path / "r.jsonl", segments(tmp_path / "a.mp4", "A\0 cat\x1b.")), "sidecar")
    assert (tmp_path / "a.txt").read_text() == "A cat.\n"
