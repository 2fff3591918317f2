"""The rules of docs/architecture.md that the code can be held to."""

import ast
import re
from collections import Counter
from pathlib import Path

import vlmbatch

PACKAGE = Path(vlmbatch.__file__).parent
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def documented_layers():
    """The rows of the layout table, from the top. Each has the names of its packages and modules."""
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page.split("## Layout")[1].split("\n## ")[0], re.MULTILINE)
    return [re.findall(r"`(\w+)(?:/|\.py)`", cell) for cell in cells]


def test_a_package_imports_only_those_below_it_in_the_documented_order():
    ranks = {name: rank for rank, names in enumerate(documented_layers()) for name in names}
    assert set(ranks) == {Path(path.parts[0]).stem for path in MODULES} - {"__init__", "__main__"}
    upward = set()
    for path, tree in MODULES.items():
        own = Path(path.parts[0]).stem
        for node in ast.walk(tree):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (
                [module + alias.name for alias in node.names]
                if isinstance(node, ast.Import | ast.ImportFrom)
                else []
            )
            for top, other, *_ in (f"{name}.".split(".") for name in names):
                if top == "vlmbatch" and other != own and ranks.get(other, len(ranks)) <= ranks.get(own, -1):
                    upward.add(f"{path} imports {other}")
    assert upward == set()


def test_no_two_types_share_a_name():
    classes = [node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
