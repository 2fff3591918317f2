"""Runs that die, and the nights after them. It forks, so it is a process of its own: `nights.py SCENARIO`."""

import csv
import faulthandler
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import echo_model
from PIL import Image, PngImagePlugin

from vlmbatch.cli.app import run
from vlmbatch.media import MediaLoader
from vlmbatch.run import crashes
from vlmbatch.store import open_results

OUT = "out.jsonl"


def night(*arguments, before=lambda: None, task="caption"):
    """Returns the exit code of a command in a child, and the ids of the rows that it ran."""
    log = Path(os.environ["ECHO_LOG"])
    log.write_text("")
    if not (child := os.fork()):
        before()
        os._exit(run([task, *map(str, arguments), "--quiet"]))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    events = [json.loads(line) for line in log.read_text().splitlines()]
    return code, [event["row"] for event in events if "row" in event]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(echo_model.photo(text))


def die_decoding(number, dies):
    def load(self, media, *arguments, load=MediaLoader.load, **more):
        if dies(media.location):
            signal.raise_signal(number)
        return load(self, media, *arguments, **more)

    MediaLoader.load = load


def die_in_model(number, dies):
    echo_model.EchoRunner.look_at = lambda self, text: dies(text) and signal.raise_signal(number)


def failures(output=OUT):
    return {row["id"]: row["error_kind"] for row in open_results(output).rows() if row["error"]}


def crashing_rows():
    for number in range(80):
        write(f"photos/{number:02}.jpg", f"photo {number}")

    def in_decoder(number):
        return lambda: die_decoding(number, lambda path: path.endswith("45.jpg"))

    def out_of_memory():  # as the kernel ends it, in any process that decodes the file
        in_decoder(signal.SIGKILL)()
        crashes._DECODE = "import os, sys; b'45.jpg' in sys.stdin.buffer.read() and os.kill(os.getpid(), 9)"

    for kind, fault in [
        ("decode", in_decoder(signal.SIGSEGV)),
        ("decode", out_of_memory),
        ("model", lambda: die_in_model(signal.SIGABRT, lambda text: text == "photo 45")),
    ]:
        codes = [night("photos", "-o", OUT, before=fault)[0] for _ in range(4)]
        assert max(codes[:2]) < 0, codes
        assert codes[2:] == [3, 0], codes
        # The model may crash an instant before the row is noted as decoded.
        assert failures() in ({"45.jpg": kind}, {"45.jpg": "decode"}), failures()
        assert len(list(open_results(OUT).rows())) == 80
        assert sorted(Path().glob("*out*")) == [Path(OUT), Path(f"{OUT}.journal")]
        os.remove(OUT)
        os.remove(f"{OUT}.journal")


def plain_kills():
    for number in range(5):
        write(f"photos/{number}.jpg", f"photo {number}")
    kill = lambda: die_decoding(signal.SIGKILL, lambda path: path.endswith("1.jpg"))  # noqa: E731
    assert [night("photos", "-o", OUT, before=kill)[0] for _ in range(3)] == [-signal.SIGKILL] * 3
    crashes._DECODE = "pass"  # the real child has passed it once, and takes a second
    assert [night("photos", "-o", OUT, before=kill)[0] for _ in range(4)] == [-signal.SIGKILL] * 4
    assert night("photos", "-o", OUT) == (0, ["1.jpg"])
    assert failures() == {}


class Archive:
    """A folder that changes at random from night to night, and what its output must hold."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count(100)
        self.base = Path(f"archive-{seed}")
        self.folder, self.output = self.base / "photos", self.base / self.rng.choice([OUT, "out.parquet"])
        self.files, self.hidden, self.kept = {}, {}, {}  # each maps an id to the text of its photo
        for _ in range(8):
            self.add()

    def add(self):
        self.edit(f"{self.rng.choice(['', 'sub/'])}{self.rng.randrange(10**6)}.jpg")

    def edit(self, id=None):
        id = id or self.any()
        self.files[id] = self.rng.choices([f"v{next(self.numbers)}", "decode", "fetch"], [10, 1, 1])[0]
        write(self.folder / id, self.files[id])
        self.touch(id)

    def touch(self, id=None):
        os.utime(self.folder / (id or self.any()), (10 * next(self.numbers),) * 2)

    def rename(self):
        old, new = self.any(), f"{next(self.numbers)}.jpg"
        os.rename(self.folder / old, self.folder / new)
        self.files[new] = self.files.pop(old)

    def swap(self):
        a, b = self.rng.sample(sorted(self.files), 2)
        for old, new in ((a, ".a"), (b, a), (".a", b)):
            os.rename(self.folder / old, self.folder / new)
        self.files[a], self.files[b] = self.files[b], self.files[a]

    def hide(self):
        if len(self.files) > 6:
            id = self.any()
            os.rename(self.folder / id, self.base / id.replace("/", "-"))
            self.hidden[id] = self.files.pop(id)

    def restore(self):
        if self.hidden:
            id, self.files[id] = self.hidden.popitem()
            (self.folder / id).parent.mkdir(exist_ok=True)
            os.rename(self.base / id.replace("/", "-"), self.folder / id)

    def move(self):
        self.folder = self.folder.rename(self.base / f"moved-{next(self.numbers)}")

    def copy(self):
        copy = self.rng.choice([shutil.copy2, shutil.copyfile])
        self.folder = shutil.copytree(
            self.folder, self.base / f"copy-{next(self.numbers)}", copy_function=copy
        )

    def any(self):
        return self.rng.choice(sorted(self.files))

    def spend_night(self):
        changes = [self.add, self.edit, self.touch, self.rename, self.swap, self.hide, self.restore]
        done = self.rng.choices([*changes, self.move, self.copy], k=self.rng.randint(0, 3))
        for change in done:
            change()
        prune = self.rng.random() < 0.25
        command = self.folder, "-o", self.output, *["--prune"] * prune
        if is_killed := self.rng.random() < 0.3:
            calls = itertools.count(-self.rng.randrange(3))
            night(*command, before=lambda: die_decoding(signal.SIGKILL, lambda _: next(calls) == 0))
        code, ran = night(*command)
        story = self.base, [change.__name__ for change in done], prune
        assert code in (0, 3), story
        known = set(self.kept.values()) - {"decode", "fetch"}
        # A copy under a new name is a new input, and a kill may come between the halves of a swap.
        if not ({self.rename, self.swap} & {*done} and (is_killed or self.copy in done)):
            assert known.isdisjoint(self.files[id] for id in ran), ("a known photo ran again", story)
        self.kept = self.files | {} if prune else self.kept | self.files
        rows = [(row["id"], row["caption"] or row["error_kind"]) for row in open_results(self.output).rows()]
        assert sorted(rows) == sorted(self.kept.items()), story


class Catalogue(Archive):
    """An archive whose job changes too, and whose results a person corrects, also through stale sheets.

    The step `seen` says which picture a row has. All that a person writes begins with "human".
    """

    def __init__(self, seed):
        super().__init__(seed)
        self.steps = {"seen": "", "alt": ""}
        self.shards = [self.base / f"part-{number}.jsonl" for number in range(2 * (seed % 3 == 2))]
        self.latest, self.written = {}, {}  # by picture and step; and the picture and step of each value
        self.sheets, self.flags = [], []

    def star(self):
        if self.files[id := self.any()] != "decode":
            notes = PngImagePlugin.PngInfo()
            notes.add_text("Rating", str(next(self.numbers)))
            Image.open(self.folder / id).copy().save(self.folder / id, "PNG", pnginfo=notes)

    def add_step(self):
        self.steps.setdefault("title", 'prompt = "Title for {alt}"\nwhen = "length(seen) > 0"\n')

    def change_step(self):
        self.steps["alt"] = f"max-tokens = {next(self.numbers)}\n"
        self.flags = ["--redo", "alt"] if "--overwrite" not in self.flags else self.flags

    def overwrite(self):
        self.flags = ["--overwrite"]

    def rows(self, output=None):
        return list(open_results(output or self.output).rows())

    def any_result(self, rows):
        ids = [row["id"] for row in rows]
        return self.rng.choice([row for row in rows if row["seen"] and ids.count(row["id"]) == 1] or [None])

    def note(self, picture, step, value):
        self.latest[picture, step], self.written[value] = value, (picture, step)

    def correct(self):
        output = self.rng.choice([self.output, *self.shards])
        if row := self.any_result(self.rows(output)):
            step, value = self.rng.choice([one for one in ("alt", "title") if one in row]), self.human_text()
            (lines := self.base / "lines.jsonl").write_text(json.dumps({"id": row["id"], step: value}))
            assert run(["correct", str(output), str(lines)]) == 0
            self.note(row["seen"], step, value)

    def export(self):
        sheet, columns = self.base / f"sheet-{next(self.numbers)}.csv", self.rng.choice([[], ["id,alt"]])
        run(
            [
                "export",
                str(self.output),
                "--to",
                "csv",
                "-o",
                str(sheet),
                *["--columns"] * len(columns),
                *columns,
            ]
        )
        self.sheets.append((sheet, self.rows()))

    def apply_sheet(self):
        if not self.sheets:
            return
        sheet, rows = self.sheets.pop(self.rng.randrange(len(self.sheets)))
        with open(sheet, encoding="utf-8-sig", newline="") as file:
            header, *lines = csv.reader(file)
        row, value, before = self.any_result(rows), self.human_text(), self.rows()
        for line in lines:
            if row and line[header.index("id")] == row["id"]:
                line[header.index("alt")] = value
        with open(sheet, "w", newline="") as file:
            csv.writer(file).writerows([header, *lines])
        if run(["correct", str(self.output), str(sheet)]) == 0 and row:
            self.note(row["seen"], "alt", value)
        else:
            assert self.rows() == before

    def human_text(self):
        return f"human {next(self.numbers)}"

    def spend_night(self):
        people = [self.correct, self.correct, self.export, self.apply_sheet] * self.output.exists()
        files = [self.add, self.edit, self.touch, self.star, self.star, self.rename, self.swap, self.hide]
        others = [self.restore, self.move, self.add_step, self.change_step, self.overwrite]
        self.flags = []
        done = self.rng.choices([*people * 3, *files, *others], k=self.rng.randint(1, 5))
        for change in done:
            change()
        tables = (f'[[step]]\nname = "{name}"\ntask = "caption"\n{keys}' for name, keys in self.steps.items())
        (job := self.base / "job.toml").write_text("".join(tables))
        flags = [*self.flags, *["--prune"] * (self.rng.random() < 0.3)]
        story = self.base, [change.__name__ for change in done], flags
        for number, output in enumerate(self.shards or [self.output]):
            command = (
                job,
                self.folder,
                "-o",
                output,
                *flags,
                *(["--shard", f"{number}/2"] * bool(self.shards)),
            )
            if self.rng.random() < 0.3:
                self.killed_night(command)
            assert night(*command, task="run")[0] in (0, 3), story
        if self.shards:
            afresh = ["--overwrite"] * bool(self.flags)
            assert run(["merge", *map(str, self.shards), "-o", str(self.output), *afresh]) == 0, story
        self.check(story)

    def killed_night(self, command):
        calls = itertools.count(-self.rng.randrange(4))
        night(*command, task="run", before=lambda: die_decoding(signal.SIGKILL, lambda _: next(calls) == 0))

    def check(self, story):
        rows, path = self.rows(), Path(f"{self.output}.set-aside.jsonl")
        present = {
            row["id"]: row for row in rows if row["source"] == os.path.abspath(self.folder / row["id"])
        }
        shown = set()
        for row, step in itertools.product(rows, self.steps):
            is_marked = step in json.loads(row.get("original") or "{}")
            assert is_marked == (row[step] or "").startswith("human"), ("the model's text passes", row, story)
            if is_marked:
                assert self.written[row[step]] == (row["seen"], step), ("on another picture", row, story)
                shown.add(row[step])
        aside = path.read_text() if path.exists() else ""
        for (picture, step), value in self.latest.items():
            assert value in shown or f'"{value}"' in aside, ("lost", value, story)
            for id in (id for id, text in self.files.items() if text == picture and step == "alt"):
                assert present[id][step] == value, ("not on its picture", value, story)
        for id, text in self.files.items():
            row = present[id]
            assert (row["seen"] or row["error_kind"]) == text, story
            # A correction of the merged file does not reach the shards, where the steps run.
            if row["seen"] and not self.shards and not (row.get("title") or "human").startswith("human"):
                assert row["title"] == f"{text} Title for {row['alt']}", story


def corrected_nights():
    many_nights(Catalogue)


def many_nights(kind=Archive):
    crashes._DECODE = "pass"
    for seed in range(int(os.environ.get("NIGHTS_SEEDS", 3))):
        archive = kind(seed)
        for _ in range(14):
            archive.spend_night()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    echo_model.install()
    write("warm.jpg", "warm")
    run(["caption", "warm.jpg", "-o", "warm.parquet", "--quiet"])  # so that no child has to import
    globals()[sys.argv[1]]()
    print("passed")
