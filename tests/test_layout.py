"""The rules of docs/architecture.md that the code can be held to."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

import vlmbatch

PACKAGE = Path(vlmbatch.__file__).parent
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_no_two_packages_import_each_other():
    imports = defaultdict(set)
    for path, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vlmbatch"):
                inner = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                imports[Path(path.parts[0]).stem] |= set(inner) - {Path(path.parts[0]).stem}
    assert {"api", "cli"} <= set(imports)
    graphlib.TopologicalSorter(imports).prepare()


def test_no_two_types_share_a_name():
    classes = [node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
