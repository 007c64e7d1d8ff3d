"""Guards benchmarks/gpu against typos, without a launch.

Each part's commands are parsed by the real parsers, and its scripts take a few steps on the CPU.
"""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch.distributed as dist
import typer.main

from autotune.cli.commands import app
from autotune.config import load_config
from autotune.reports.search import Baseline, Recommendation, SearchResult, Trial
from autotune.reports.verification import Verification
from support.records import job, summary_of
from support.virtual_training import join_one_rank

FOLDER = Path(__file__).parents[1] / "benchmarks" / "gpu"
MACHINE = {"gpu": "made up", "gpu_gib": 80}
# The last of two flags counts.
TINY = {
    "train.py": "--device cpu --width 8 --depth 1 --size 4 --batch-size 2 --steps 2",
    "waits.py": "--device cpu --data-ms 0 --forward-ms 0 --backward-ms 0 --steps 2",
    "measure.py": "--device cpu",
}


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield runpy.run_path(FOLDER / "__main__.py")
    for name in ("harness", "parts", "train"):
        sys.modules.pop(name, None)


def run_script(path, *words):
    init = dist.init_process_group

    def join(backend):
        join_one_rank(init)

    with (
        mock.patch.object(sys, "argv", [path, *words, *TINY[Path(path).name].split()]),
        mock.patch.object(dist, "init_process_group", join),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()


def document_of(command, words=()):
    if command == "verify" and "--record" in words:
        return {"noise_floor": 0}
    if command == "verify":
        return Verification(passed=True, updates=5, verdict="", outcome="same")
    if command != "search":
        return summary_of(job())
    return SearchResult(
        verdict="",
        command=[],
        world_size=1,
        baseline=Baseline(step_ms=1),
        recommended=Recommendation(config={}, step_ms=1),
        trials=[Trial(number=0, config={}, state="complete")],
    )


def python(step, *words, may_fail=False):
    words = [str(word) for word in words]
    if words[0] != "-P":
        return run_script(*words)
    if words[2] == "pytest":
        for path in (word for word in words if word.endswith(".py")):
            assert "mark.gpu" in (FOLDER.parents[1] / path).read_text()
        return "passed"
    command, *words = words[3:]
    typer.main.get_command(app).commands[command].make_context(command, list(words))
    if command == "verify" and "--config" in words:
        assert load_config(words[words.index("--config") + 1])
    script = next((index for index, word in enumerate(words) if word.endswith(".py")), None)
    printed = "" if script is None else run_script(*words[script:])
    return printed if command == "run" else msgspec.json.encode(document_of(command, words))


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_every_part_reaches_its_end(modules, tmp_path):
    for name, (check, limit_s) in modules["PARTS"].items():
        part = modules["Part"](name, tmp_path, MACHINE, limit_s)
        part.python, part.read = python, lambda path, kind: document_of("profile")
        part.carry_out(check)
        results = json.loads((tmp_path / f"{name}.json").read_text())
        assert "error" not in results
        assert results["figures"]


def test_the_parts_fit_their_time(modules):
    limits_s = {name: limit_s for name, (_, limit_s) in modules["PARTS"].items()}
    assert max(limits_s.values()) < 8 * 60
    assert sum(limits_s[name] for name in modules["BY_DEFAULT"]) <= 25 * 60


def test_a_part_that_runs_out_of_time_keeps_what_it_has(modules, tmp_path):
    def check(part):
        part.note("early", 1)
        part.python("late", "-c", "import time; time.sleep(60)")

    assert not modules["Part"]("short", tmp_path, MACHINE, 0).carry_out(check)
    results = json.loads((tmp_path / "short.json").read_text())
    assert (results["passed"], results["figures"]) == (False, {"early": 1})
    assert "time ran out during late" in results["error"]
