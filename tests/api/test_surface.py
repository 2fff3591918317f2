"""What is pinned here must keep working. Running this file adds what is new to surface.txt."""

import dataclasses
import inspect
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import vlmbatch
from vlmbatch.results.schema import COLUMNS

PINNED = Path(__file__).with_name("surface.txt")
PROTOCOLS = {"__init__", "__enter__", "__iter__", "__next__", "__aiter__", "__anext__", "__await__"}


def signature(name, function):
    """One line for each parameter, so that a new one is a new line."""
    yield f"{name}()"
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for place, one in enumerate(parameters):
        default = "" if one.default is one.empty else f"={one.default!r}"
        yield f"{name}({'*' if one.kind is one.KEYWORD_ONLY else place}, {one.name}{default})"


def surface():
    for name in vlmbatch.__all__:
        thing = getattr(vlmbatch, name)
        if inspect.isfunction(thing):
            yield from signature(name, thing)
        elif issubclass(thing, Exception):
            yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
        elif dataclasses.is_dataclass(thing):
            fields = [one for one in dataclasses.fields(thing) if one.name[0] != "_"]
            yield from (f"{name}.{one.name}: {one.type}" for one in fields)
            yield from (f"{name}.{key}" for key, value in vars(thing).items() if isinstance(value, property))
        else:
            wanted = PROTOCOLS - ({"__init__"} if name.startswith("Result") else set())
            for key, member in inspect.getmembers(thing):
                if (key[0] != "_" or key in wanted) and not (issubclass(thing, list) and hasattr(list, key)):
                    yield from signature(f"{name}.{key}", member)


def without_default(line):
    return line.partition("=")[0] + ")"


def unpinned():
    pinned = set(PINNED.read_text().splitlines())
    return [line for line in surface() if not {line, without_default(line)} & pinned]


def test_the_python_signatures_are_pinned():
    """A keyword that is pinned without its default may have any."""
    lines, pinned = set(surface()), set(PINNED.read_text().splitlines())
    assert not pinned - lines - {without_default(line) for line in lines}
    assert not unpinned()


def test_a_result_has_a_field_for_every_column():
    assert set(COLUMNS) - {field.name for field in dataclasses.fields(vlmbatch.Result)} == {"extra"}


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import vlmbatch; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["vlmbatch"]


def test_names():
    assert vlmbatch.__version__ == version("vlmbatch")
    assert set(vlmbatch.__all__) < set(dir(vlmbatch)) and not hasattr(vlmbatch, "Session")
    assert (Path(vlmbatch.__file__).parent / "py.typed").is_file()


if __name__ == "__main__":
    PINNED.write_text(PINNED.read_text() + "".join(f"{line}\n" for line in unpinned()))
