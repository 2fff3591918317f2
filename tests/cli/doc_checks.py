"""What each command of the manual must give, worked out from its own words and the toy photos."""

import csv
import json
import re
import sqlite3
import tomllib
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pytest
from desk import Desk
from PIL import Image

DOCS = Path(__file__).parents[2] / "docs"
SHOWS = {
    "cat.jpg": "A cat.",
    "coffee.jpg": "A cup of coffee.",
    "dog.jpg": "A dog on a beach.",
    "horse.jpg": "A horse.",
    "clip.mp4": "A white car.",
}
CLIP_SECONDS = 4


@dataclass
class Example:
    arguments: list
    out: str
    err: str
    written: set  # the files that are new or changed, but for hidden ones

    @classmethod
    def run(cls, desk, arguments):
        before = _files()
        done = desk(*arguments)
        assert done.code == 0, f"{arguments}: {done.err}"
        return cls(arguments, done.out, done.err, {name for name, _ in _files() - before} - {"echo.log"})

    @property
    def paths(self):
        """The words between the command and its first flag."""
        return list(takewhile(lambda word: not re.match("-.", word), self.arguments[1:]))

    def values(self, *flags):
        return [
            value for flag, value in zip(self.arguments, self.arguments[1:], strict=False) if flag in flags
        ]

    def value(self, *flags, default=None):
        return (self.values(*flags) or [default])[-1]

    @property
    def output(self):
        return self.value("-o", "--output")

    @property
    def rows(self):
        return Desk.rows(self.output) if self.output else list(map(json.loads, self.out.splitlines()))


def check(example):
    print("vlmbatch", *example.arguments)  # shown if it fails
    (chosen if "--where" in example.arguments else CHECKS[example.arguments[0]])(example)


def chosen(example):
    """The command gave some rows of a result and not all: those that plain SQLite chooses."""
    rows, db = Desk.rows(example.paths[0]), sqlite3.connect(":memory:")
    query = f"SELECT 1 FROM (SELECT :label AS label, :score AS score) WHERE {example.value('--where')}"
    ids = [row["id"] for row in rows if db.execute(query, row).fetchall()]
    assert 0 < len(ids) < len(rows)
    path = Path(example.output or Path(example.paths[0]).with_suffix(".html"))
    text = path.read_text() if example.arguments[0] in ("report", "export") else None
    given = [row["id"] for row in (rows if text else example.rows) if not text or row["id"] in text]
    assert given == ids


def _files():
    paths = (path for path in Path().rglob("*") if path.is_file() and not re.search(r"(^|/)\.", str(path)))
    return {(str(path), (path.lstat().st_mtime_ns, path.lstat().st_size)) for path in paths}


def shown(row):
    return SHOWS[Path(row["source"]).name]


def fitting(row, phrases):
    """Those whose last word the photo spells."""
    return [one for one in phrases if one.split()[-1] in re.findall(r"\w+", shown(row))]


def inputs_in(path):
    """Each input's id and cells."""
    if path == "-":
        return [(name, {}) for name in Path("stdin").read_text().split("\0")[:-1]]
    if Path(path).is_dir():
        return [(file.name, {}) for file in sorted(Path(path).glob("*.jpg"))]
    if path.endswith(".mp4"):
        return [(path, {})]
    if path.endswith(".xlsx"):
        header, *lines = openpyxl.load_workbook(path).active.values
        rows = [dict(zip(header, line, strict=True)) for line in lines]
    else:
        rows = Desk.rows(path) if path.endswith(".jsonl") else table(Path(path).read_text())
    return [(row["image"], row) for row in rows]


def table(text):
    return list(csv.DictReader(text.removeprefix("\ufeff").splitlines(keepends=True)))


def rows_of_task(example, paths=None, steps=()):
    """Checks what all tasks share, and gives each row with its input's cells."""
    rows, inputs = example.rows, [one for path in paths or example.paths for one in inputs_in(path)]
    ids = [id for id, _ in inputs][: int(example.value("--limit", default=len(inputs)))]
    if seconds := example.value("--segment"):
        starts = list(range(0, CLIP_SECONDS, int(seconds)))
        assert [row["start"] for row in rows] == starts
        ids *= len(starts)
    if example.value("--shard"):  # `merge` checks that the shards add up
        ids = [id for id in ids if id in {row["id"] for row in rows}]
    assert [(row["id"], row["error"]) for row in rows] == [(id, None) for id in ids]

    written = {name for name in example.written if Path(name).parent.name + "/" != example.value("--draw")}
    assert written == ({example.output, f"{example.output}.journal"} if example.output else set())
    documented = set(re.findall(r"`(\w+)`", (DOCS / "outputs.md").read_text()))
    cells = dict(inputs)
    for row in rows:
        own = {name: row.get(f"input_{name}", row.get(name)) for name in cells[row["id"]]}
        assert own == cells[row["id"]]
        ours = {name for name in row if name.removeprefix("input_") not in own and not name.startswith(steps)}
        assert ours <= documented
    return [(row, cells[row["id"]]) for row in rows]


def caption(example):
    for row, cells in rows_of_task(example):
        prompt = example.value("--prompt", default="").format(**cells)
        assert row["caption"] == f"{shown(row)} {prompt}".strip()


def classify(example):
    text = example.value("--labels")
    if text is None:
        phrases = {folder.name: folder.name for folder in Path(example.value("--examples")).iterdir()}
    else:
        lines = Path(text).read_text().splitlines() if text.endswith(".txt") else text.split(",")
        phrases = {line.split(": ")[-1]: line.split(": ")[0] for line in lines}
    other = example.value("--other")
    for row, _ in rows_of_task(example):
        right = [phrases[phrase] for phrase in fitting(row, phrases)]
        scores = {one["label"]: one["score"] for one in row["scores"]}
        assert scores.keys() <= {*phrases.values(), other}
        assert len(scores) >= min(len(phrases), int(example.value("--top-k", default=len(phrases))))
        assert len(scores) <= int(example.value("--top-k", default=len(scores)))
        if example.value("--precision"):  # so few examples promise nothing
            assert row["label"] is None
        elif "--multi-label" in example.arguments:
            assert row["labels"] == right
        elif right or other:
            assert row["label"] == [*right, other][0]
        else:
            assert row["score"] == scores[row["label"]] == max(scores.values())
    if example.value("--truth-column"):
        assert re.search(r"Accuracy.* 100(\.0)?%", example.err)


def ask(example):
    questions = example.values("-q", "--question")
    questions += [
        line for name in example.values("--questions") for line in Path(name).read_text().splitlines()
    ]
    for row, cells in rows_of_task(example):
        if schema := example.value("--schema"):
            assert (
                list(row["data"])
                == list(row["confidence"])
                == list(json.loads(Path(schema).read_text())["properties"])
            )
            assert row["data"]["subject"] == shown(row)
        else:
            assert [one["question"] for one in row["answers"]] == (questions or [cells["question"]])
            assert all(one["answer"] for one in row["answers"])


def localize(example):
    rows = rows_of_task(example)
    for row, cells in rows:
        found = fitting(row, example.values("-q", "--query") or cells["query"])
        frames = row.get("frame_times") or [None]
        assert [(box["label"], box["time"]) for box in row["boxes"]] == [
            (one, at) for at in frames for one in found
        ]
        assert all((box["x2"], box["y2"]) == (row["width"] / 2, row["height"]) for box in row["boxes"])
    if folder := example.value("--draw"):
        drawn = [name for name in example.written if name.startswith(folder)]
        assert len(drawn) == sum(len(row.get("frame_times") or [None]) for row, _ in rows)
        for name in drawn:
            Image.open(name).verify()


def embed(example):
    vectors = np.array([row["embedding"] for row, _ in rows_of_task(example)])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1) and len(np.unique(vectors, axis=0)) == len(
        vectors
    )


def inspect(example):
    for row, _ in rows_of_task(example):
        file = Path(row["source"])
        assert (row["name"], row["bytes"], row["width"]) == (file.name, file.stat().st_size, len(shown(row)))


def ocr(example):
    """A toy photo has no print."""
    for row, _ in rows_of_task(example):
        assert (row["text"], row["lines"], row["method"]) == ("", [], "ocr")


def run(example):
    name, *paths = example.paths
    job = tomllib.loads(Path(name).read_text())
    if "output" in job and not example.output:
        example.arguments += ["-o", job["output"]]
    for row, _ in rows_of_task(example, paths or job["inputs"], tuple(step["name"] for step in job["step"])):
        for step in job["step"]:
            value = row[step["name"] + "_width" * (step["task"] == "inspect")]
            assert value is not None or "when" in step
            if value is not None and "crops" in step:
                assert len(value) == len(row[step["crops"]])
            elif value is not None and step["task"] == "caption":
                assert value.startswith(shown(row))


def search(example):
    hits = {}
    for row in example.rows:
        hits.setdefault(row["query"], []).append(Path(row["source"]).name)
    spelled = {text.lower().rstrip("."): name for name, text in SHOWS.items()}
    best = {query: spelled[query] for query in example.values("-q", "--query") if query in spelled}
    best |= {path: Path(path).name for path in example.values("--like")}
    assert best and {query: names[0] for query, names in hits.items()} == best
    assert example.written == {example.output} - {None}


def duplicates(example):
    """Each folder holds the same photos."""
    groups = {}
    for row in example.rows:
        groups.setdefault(row["group"], []).append((Path(row["source"]).name, row["keep"]))
    copies = len(example.paths) - 1
    names = [id for id, _ in inputs_in(example.paths[0])] if copies else []
    assert sorted(groups.values()) == [[(name, True), *[(name, False)] * copies] for name in names]
    assert example.written == {example.output} - {None}


def status(example):
    count = len(Desk.rows(example.paths[0]))
    assert {"state: finished", f"rows: {count}", f"succeeded: {count}", "failed: 0"} <= {
        *example.out.splitlines()
    }
    assert not example.written


def report(example):
    page = example.output or str(Path(example.paths[0]).with_suffix(".html"))
    assert example.written == {page}
    rows, text = Desk.rows(example.paths[0]), Path(page).read_text()
    assert rows and all(json.dumps(row["id"]) in text for row in rows)


def merge(example):
    assert example.rows == sorted(
        (row for part in example.paths for row in Desk.rows(part)), key=lambda row: row["id"]
    )
    assert [row["id"] for row in example.rows] == [id for id, _ in inputs_in("photos")]


def models(example):
    assert all(family in example.out for family in ("SmolVLM", "Qwen", "Gemma", "LLaVA", "SigLIP", "OWL"))


def doctor(example):
    assert all(re.search(rf"(?im)^{topic}", example.out) for topic in ("device", "memory", "kernels"))


def bench(example):
    for size in [*example.value("--sizes").split(","), "auto"]:
        assert re.search(rf"(?m)^ *{size}\b.* \d+\.?\d*", example.out), example.out


def export(example):
    rows = Desk.rows(example.paths[0])
    assert rows
    EXPORTS[example.value("--to")](example, rows, Path(example.output or "."))


def to_sidecar(example, rows, folder):
    for row in rows:
        image = (folder / row["id"]).with_suffix(".png")  # which a toy photo is
        assert image.read_bytes() == Path(row["source"]).read_bytes()
        text = image.with_suffix(".txt").read_text().strip()
        assert text == example.value("--prefix", default="") + row["caption"]


def to_xmp(example, rows, _):
    for row in rows:
        field, column = ("description", "caption") if "caption" in row else ("subject", "label")
        items = ElementTree.parse(f"{row['source']}.xmp").iterfind(f".//{{*}}{field}//{{*}}li")
        assert [item.text for item in items] == [row[column]]


def to_srt(example, rows, _):
    text = Path(rows[0]["source"]).with_suffix(".srt").read_text("utf-8-sig")
    assert text.strip() == f"1\n00:00:00,000 --> 00:00:{CLIP_SECONDS:02},000\n{shown(rows[0])}"


def to_folders(example, rows, folder):
    for row in rows:
        assert (folder / row["label"] / row["id"]).samefile(row["source"])


def to_imagefolder(example, rows, folder):
    listed = [
        (path.parent / one["file_name"], one)
        for path in folder.rglob("metadata.jsonl")
        for one in Desk.rows(path)
    ]
    assert sorted((one["id"], one["label"]) for _, one in listed) == [
        (row["id"], row["label"]) for row in rows
    ]
    assert all(image.is_file() for image, _ in listed)


def to_coco(example, rows, folder):
    coco = json.loads((folder / "annotations.json").read_text())
    names = {one["id"]: one["name"] for one in coco["categories"]}
    images = {one["id"]: Path(one["file_name"]).stem for one in coco["images"]}
    boxes = [(images[one["image_id"]], names[one["category_id"]]) for one in coco["annotations"]]
    assert boxes and boxes == [(Path(row["id"]).stem, box["label"]) for row in rows for box in row["boxes"]]
    assert sorted(images.values()) == sorted(path.stem for path in folder.glob("images/*.png"))
    assert len(images) == len(rows)


def to_yolo(example, rows, folder):
    boxes = {path.stem: len(path.read_text().splitlines()) for path in folder.glob("labels/*/*")}
    assert boxes == {Path(row["id"]).stem: len(row["boxes"]) for row in rows}
    assert {path.stem for path in folder.glob("images/*/*")} == boxes.keys() and (
        folder / "data.yaml"
    ).is_file()


def to_label_studio(example, rows, folder):
    tasks = json.loads((folder / "tasks.json").read_text())
    boxes = [sum(len(one["result"]) for one in task.get("predictions", ())) for task in tasks]
    assert boxes == [len(row["boxes"]) for row in rows]
    assert ElementTree.parse(folder / "config.xml").find(".//RectangleLabels") is not None


def to_csv(example, rows, path):
    lines = table(path.read_text() if example.output else example.out)
    least = float(example.value("--min-score", default=0))
    assert [(one["id"], one["label"]) for one in lines] == [
        (row["id"], row["label"]) for row in rows if row["score"] >= least
    ]
    assert list(lines[0]) == example.value("--columns", default=",".join(rows[0])).split(",")


_TASKS = (caption, classify, ask, localize, embed, inspect, ocr, run)
_OTHERS = (search, duplicates, status, report, merge, export, models, doctor, bench)
CHECKS = {function.__name__: function for function in _TASKS + _OTHERS}
EXPORTS = {
    function.__name__.removeprefix("to_").replace("_", "-"): function
    for function in (
        to_sidecar,
        to_xmp,
        to_srt,
        to_folders,
        to_imagefolder,
        to_coco,
        to_yolo,
        to_label_studio,
        to_csv,
    )
}
