"""DataLoader, DDP, the optimizer and `open` are each patched in one place."""

import ast
import json
import re
from pathlib import Path

import pytest

from autotune.probes.runtime import seams
from autotune.probes.runtime.patching import Patcher

ROOT = Path(__file__).parents[2]
SEAMED = re.compile(r"DataLoader|Iterator|Fetcher|DistributedDataParallel|Optimizer|Adam")
PATCHING = re.compile(r"(^|\.)_?(wrap|wrap_directly|observe|setattr|Seam)$")


def patches_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Call) and PATCHING.search(ast.unparse(node.func)):
            owners = [each for each in node.args[:2] if isinstance(each, ast.Name | ast.Attribute)]
            yield from filter(SEAMED.search, map(ast.unparse, owners))


def test_only_the_seams_name_those_classes_in_a_patch():
    files = [file for folder in ("autotune", "probes") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if any(patches_in(file))] == ["seams.py"]


DEPTHS = """
    import io, json, os, torch
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, dataloader

    def depth(function):
        code = getattr(function, "__code__", None)
        ours = "runtime" in code.co_filename if code else type(function).__name__ == "Builtin"
        return ours and 1 + depth(function.__wrapped__)

    classes = DataLoader, dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    classes += DistributedDataParallel, torch.optim.Optimizer
    methods = {f"{c.__name__}.{name}": getattr(c, name) for c in classes for name in vars(c)}
    functions = {**methods, "open": io.open, "os.open": os.open}
    print(json.dumps({name: depth(each) for name, each in functions.items() if depth(each)}))
"""


def test_many_keys_share_each_patch(jobs, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SCRATCH", "python-only")
    config = {"num_workers": 1, "cache_dataset": "memory", "balance": "speed", "bucket_cap_mb": 1}
    config |= {"gradient_compression": "bf16", "precision": "fp16", "async_checkpoint": True}
    (log,) = jobs.train(jobs.script(DEPTHS), config=config, ranks=None, cold=True)
    depths = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
    assert {"DataLoader.__iter__", "DistributedDataParallel.__init__", "open"} <= depths.keys()
    assert set(depths.values()) == {1}


@pytest.mark.parametrize(("first_out", "left"), [(0, "b(x)"), (1, "a(x)")])
def test_a_wrapper_can_be_taken_out_whatever_came_after_it(first_out, left):
    class Target:
        def method(self):
            return "x"

    original, seam, patchers = Target.method, seams.Seam(Target, "method"), [Patcher(), Patcher()]
    seam.wrap(patchers[0], lambda inner, target: f"a({inner(target)})")
    seam.wrap(patchers[1], lambda inner, target: f"b({inner(target)})")
    assert Target().method() == "b(a(x))"
    patchers.pop(first_out).undo()
    assert Target().method() == left
    patchers[0].undo()
    assert Target.method is original
