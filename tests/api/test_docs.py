import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny

import vlmbatch

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "python.md"
PHOTOS = ["cat.jpg", "coffee.jpg", "horse.jpg", "rocket.jpg"]


def test_the_examples_give_what_the_page_says(clip, tmp_path, monkeypatch):
    """As written, in order. A tiny checkpoint lies where the model's id points."""
    tiny.build("smolvlm", tmp_path / "HuggingFaceTB" / "SmolVLM-256M-Instruct")
    (tmp_path / "sample_data").mkdir()
    for name in PHOTOS:
        shutil.copy(ROOT / "sample_data" / name, tmp_path / "sample_data")
    shutil.copy(clip, tmp_path)
    monkeypatch.chdir(tmp_path)
    errors, make = [], vlmbatch.Result.__init__

    def noting(result, **fields):
        make(result, **fields)
        errors.append(result.error)

    monkeypatch.setattr(vlmbatch.Result, "__init__", noting)
    text, lines, printed = PAGE.read_text(), [], {}
    names = {"print": lambda *values, **_: lines.append(values)}
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    for example in examples:
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], PAGE, "exec"), names)
        printed[example[1]] = lines.copy()
        lines.clear()
    assert len(examples) >= 8 and len(errors) > 20
    assert ["missing.jpg" in error for error in errors if error] == [True]

    def printed_by(words):
        (lines,) = (lines for source, lines in printed.items() if words in source)
        return lines

    *captions, (label, scores) = printed_by("print(result.label, result.scores)")
    assert [id for id, caption in captions if caption] == PHOTOS
    assert sorted(scores) == ["cat", "dog", "horse"] and label == max(scores, key=scores.get)
    assert sum(scores.values()) == pytest.approx(1)

    (cat,), (coffee,), (animals,), (boxes,), (likeness,) = printed_by("cat.embedding @")
    assert [type(answer) for answer in cat + coffee] == [str] * 4
    assert [type(animal) for animal in animals] == [bool] * 2
    assert all(0 <= x1 < x2 <= 448 and 0 <= y1 < y2 <= 299 for x1, y1, x2, y2 in boxes)
    assert -1 < likeness < 1

    indexes, ids, columns, times, _ = zip(*printed_by('"album": "home"'), strict=True)
    assert (indexes, ids) == ((0, 1, 2, 3), ("1", "2", "pair", "clip.mp4"))
    assert columns[2]["album"] == "home" and [len(one or ()) for one in times] == [0, 0, 0, 2]

    [(captions, answers)] = printed_by("per_input=")
    assert [one.id for one in captions] == names["photos"]
    assert [[one.question for one in result.answers] for result in answers] == [
        ["Is it asleep?"],
        ["Is it hot?", "Is there a spoon?"],
    ]

    saved = pq.read_table("captions.parquet").to_pylist()
    assert [(row["id"], row["caption"]) for row in saved] == printed_by("# runs nothing")
    assert [row["id"] for row in saved] == PHOTOS and Path("captions.parquet.journal").is_file()

    [(schema,)] = printed_by("print(table.schema)")
    assert schema.names[:3] == ["id", "source", "embedding"] and names["table"]["id"].to_pylist() == PHOTOS
    assert list(names["frame"].index) == [10, 20] and {*names["frame"]["label"]} <= {"cat", "coffee"}

    (gathered,), *ids = printed_by("asyncio.gather")
    assert len(gathered) == 2 and ids == [(name,) for name in PHOTOS]
    assert "".join(text for (text,) in printed_by("print(delta.text")) == gathered[0]
    [(borrowed,)] = printed_by("mlx_vlm.load")
    assert borrowed.id == "sample_data/cat.jpg" and borrowed.caption


def test_every_public_name_and_keyword_is_documented():
    words = set(re.findall(r"\w+", PAGE.read_text()))
    pinned = Path(__file__).with_name("surface.txt").read_text()
    wanted = re.findall(r"\.([a-z]\w*)[:(\n]|\(\S+, (\w+)", pinned)
    names = {name for pair in wanted for name in pair} - {"", "float32"}
    assert {*names, *vlmbatch.__all__} - words == set()
