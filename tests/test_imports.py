"""Imports run one way."""

import ast
import itertools
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_parts(file):
    """The package's top-level module or subpackage that holds this file, and those it imports."""
    own = ["autotune", *file.relative_to(ROOT).with_suffix("").parts]
    own = own[1:] if own[1] == "autotune" else own
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = own[: -node.level] if node.level else []
            module += node.module.split(".") if node.module else []
            targets = ([*module, alias.name] for alias in node.names)
            found |= {target[1] for target in targets if target[0] == "autotune"}
    return own[1], found - {own[1]}


def test_no_part_imports_one_that_imports_it():
    graph = {}
    folders = (ROOT / name for name in ("autotune", "probes", "reports"))
    for file in itertools.chain(*(folder.rglob("*.py") for folder in folders)):
        part, imported = imported_parts(file)
        graph.setdefault(part, set()).update(imported)
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("remedies") < order.index("knobs") < order.index("launch")
    assert graph["probes"] == graph["reports"] == set()
