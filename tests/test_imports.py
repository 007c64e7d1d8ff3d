"""Imports run one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from autotune.knobs import KNOBS

ROOT = Path(__file__).parents[1]


def name_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return parts if parts[0] == "autotune" else ("autotune", *parts)


FOLDERS = ("autotune", "probes", "reports")
MODULES = {name_of(file): file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            base = module[: -node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                named = (*base, alias.name)
                options = (named, (*named, "__init__"), base, (*base, "__init__"))
                yield from [option for option in options if option in MODULES][:1]


@pytest.fixture(scope="module")
def graphs():
    """For each package, what each of its modules and subpackages imports of the others."""
    graphs = defaultdict(lambda: defaultdict(set))
    for module in MODULES:
        for target in set(imported_by(module)) - {module}:
            depth = next(index for index, part in enumerate(module) if part != target[index])
            graphs[".".join(module[:depth])][module[depth]].add(target[depth])
    return graphs


def test_no_package_has_an_import_cycle(graphs):
    assert {"autotune", "autotune.knobs.sharding", "autotune.probes.runtime"} <= graphs.keys()
    for graph in graphs.values():
        TopologicalSorter(graph).prepare()


def test_the_layers_are_in_order(graphs):
    order = list(TopologicalSorter(graphs["autotune"]).static_order())
    assert order.index("remedies") < order.index("knobs") < order.index("launch")
    assert not graphs["autotune"].keys() & {"probes", "reports"}


def test_no_knob_imports_another(graphs):
    knobs = {file.parent.name for file in (ROOT / "autotune/knobs").glob("*/knob.py")}
    assert {type(knob).__module__.split(".")[2] for knob in KNOBS.values()} == knobs
    for knob in knobs:
        assert graphs["autotune.knobs"][knob] <= {"base", "common"}, knob


def test_a_rank_imports_nothing_of_the_supervisor(graphs):
    assert graphs["autotune.launch"]["in_rank"] <= {"plan", "orders", "file_transfer", "scratch"}
