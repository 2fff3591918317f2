"""What scripts rely on. A change may only add to surface.txt, to which running this file adds what is new."""

import re
import tempfile
from pathlib import Path
from typing import get_args

import pyarrow as pa
import pytest

from vlmbatch.cli.app import root
from vlmbatch.errors import ErrorKind
from vlmbatch.options import ModelOptions
from vlmbatch.results.schema import COLUMNS, VIDEO_FIELDS, ResultSchema

TASKS = ("caption", "classify", "ask", "localize", "embed", "ocr")
HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"


def parameters(command):
    """Each with its names, and the choices or the kind of value that it takes."""
    for each in command.params:
        if each.param_type_name == "argument":
            yield each.metavar + ("..." if each.nargs == -1 else "")
            continue
        record = each.get_help_record(command.context_class(command))[0]
        yield record + ("..." if each.multiple else "") + (" required" if each.required else "")


def flags():
    commands = {name: list(parameters(command)) for name, command in root().commands.items()}
    shared = [line for line in commands[TASKS[0]] if all(line in commands[task] for task in TASKS)]
    yield from (f"vlmbatch {line}" for line in parameters(root()))
    yield from (f"vlmbatch TASK {line}" for line in shared)
    for name, lines in commands.items():
        yield from (f"vlmbatch {name} {line}" for line in lines if name not in TASKS or line not in shared)


def columns(folder):
    import tiny

    from vlmbatch.run.session import Session
    from vlmbatch.tasks.ask import Ask
    from vlmbatch.tasks.caption import Caption
    from vlmbatch.tasks.classify import Classify
    from vlmbatch.tasks.embed import Embed
    from vlmbatch.tasks.inspect import Inspect
    from vlmbatch.tasks.localize import Localize
    from vlmbatch.tasks.ocr import Ocr

    schema = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    runs = {
        "caption": Caption(),
        "caption --logprobs --embeddings": Caption(logprobs=True, embeddings=True),
        "classify": Classify(["a", "b"]),
        "classify --multi-label": Classify(["a", "b"], multi_label=True),
        "ask": Ask(["Why?"]),
        "ask --schema": Ask(["Why?"], schema),
        "localize": Localize(["cat"]),
        "embed": Embed(),
        "embed --media video": Embed(),
        "inspect": Inspect(),
        "ocr": Ocr(),
        "ocr --markdown": Ocr(markdown=True),
    }
    with Session(ModelOptions(str(tiny.build("smolvlm", folder)), device="cpu", dtype="float32")) as session:
        for name, task in runs.items():
            layout = ResultSchema(
                [
                    *task.fields(session.prompter if task.uses_model else None),
                    *(VIDEO_FIELDS if "video" in name else ()),
                ]
            )
            yield from (f"{name} -> {field.name}: {spelled(field.type)}" for field in layout.schema)


def spelled(kind):
    if pa.types.is_struct(kind):
        return "{" + ", ".join(f"{field.name}: {spelled(field.type)}" for field in kind) + "}"
    if pa.types.is_fixed_size_list(kind):
        return f"fixed-size list of {spelled(kind.value_type)}"
    return f"list of {spelled(kind.value_type)}" if pa.types.is_list(kind) else str(kind)


def words():
    yield from (f"column {name}" for name in COLUMNS)
    yield from (f"error_kind {kind}" for kind in get_args(ErrorKind))


def surface(folder):
    return [*flags(), *columns(folder), *words()]


def widens(new, old):
    """A flag that has become optional, or has more choices, still takes all that it took."""
    (start, *choices), (old_start, *old_choices) = (re.split("[<|>]", line) for line in (new, old))
    is_superset = "<" in old and start == old_start and choices[-1] == old_choices[-1]
    return old == f"{new} required" or (is_superset and set(choices) >= set(old_choices))


def test_flags_columns_and_error_kinds_are_pinned(tmp_path):
    found, pinned = set(surface(tmp_path)), set((HERE / "surface.txt").read_text().splitlines())
    assert found <= pinned
    assert [line for line in pinned - found if not any(widens(new, line) for new in found)] == []


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("good.jpg", 0), ("good.jpg --limit 0", 0), ("gone", 1), ("--no-such-flag", 2), ("good.jpg bad.jpg", 3)],
)
def test_exit_codes_are_pinned(desk, arguments, code):
    """Those of signals are in test_crashes.py."""
    desk.write("good.jpg", "a cat")
    desk.write("bad.jpg", "decode")
    assert desk("caption", *arguments.split()).code == code


def options(command):
    return {name for each in command.params for name in each.opts if name.startswith("-")}


def test_the_manual_has_each_commands_flags_and_no_others():
    """A section's tables count for each command that its heading names."""
    listed = {name: {"--debug"} for name in root().commands}
    for section in (DOCS / "commands.md").read_text().split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE))
        named = re.findall(r"\w+", heading.lower().replace("every task", " ".join(TASKS)))
        for name in listed.keys() & named:
            listed[name] |= set(re.findall(r"(?<=[` ])--?[a-z][a-z-]*", cells))
    assert listed == {name: options(command) for name, command in root().commands.items()}


def test_the_manual_has_every_column_and_error_kind():
    quoted = set(re.findall(r"`(\w+)`", (DOCS / "outputs.md").read_text()))
    assert {*COLUMNS, *get_args(ErrorKind)} <= quoted


@pytest.mark.parametrize("name", root().commands)
def test_each_help_text_has_examples_whose_flags_exist(desk, name):
    examples = re.findall(r"^ .*?vlmbatch (\w+)(.*)", desk(name, "--help").out, re.MULTILINE)
    assert name in dict(examples)
    for command, rest in examples:
        used = set(re.findall(r"(?<= )--?[a-z][a-z-]*", rest.partition("|")[0]))
        assert used <= options(root().commands[command])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pinned = (HERE / "surface.txt").read_text().splitlines()
        (HERE / "surface.txt").write_text("\n".join(dict.fromkeys([*pinned, *surface(Path(scratch))])) + "\n")
