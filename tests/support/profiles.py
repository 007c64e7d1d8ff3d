"""Profiles a script in real ranks, and checks what every profile must get right."""

import socket

import pytest

from autotune.launch.plan import log_path
from autotune.probes.schedule import Window
from autotune.profiling import summarize_folder
from autotune.reports.summary import Environment

from .jobs import SCRIPTS

STYLES = SCRIPTS / "frameworks" / "styles.py"
WARMUP, STEPS, TRACED = 3, 6, 4


def profile(jobs, *words, warmup=WARMUP, **options):
    """Return the summary, and rank 0's output."""
    window = Window(warmup=warmup, steps=STEPS, traced_steps=TRACED)
    outcome = jobs.launch(*words, window=window, **options)
    assert outcome.failure is None, outcome.failure.as_error()
    return summarize_folder(outcome.folder, Environment()), log_path(outcome.folder, 0).read_text()


def check_budget(summary, **planted_ms):
    """A sleep takes at least its time on any machine, so a planted cost is a lower bound."""
    assert not [note for note in summary.notes if "failed" in note], summary.notes
    assert not [finding for finding in summary.findings if finding.severity == "error"]
    for rank in summary.ranks:
        assert sum(filter(None, rank.budget_ms.values())) == pytest.approx(rank.step_ms)
        budget = dict(rank.budget_ms)
        if any("taken from the traced steps" in note for note in summary.notes):
            # That estimate is cut out of forward and backward, so only the sum is measured.
            inside = ("forward", "backward", "comm_transfer", "comm_wait")
            budget["forward"] = budget["backward"] = sum(budget[part] for part in inside)
        assert all(budget[part] > 0 for part in ("forward", "backward", "optimizer"))
        assert all(budget[part] >= ms for part, ms in planted_ms.items()), rank.budget_ms


def states(output):
    """The script's surroundings, and after each update its weights, random streams and graphs."""
    lines = [line for line in output.splitlines() if line.startswith("state ")]
    return [line.partition(" breaks=")[0] for line in lines]


def snapshot(folder):
    """Every file's bytes, and every file's and folder's time of change."""
    return {
        path: (path.read_bytes() if path.is_file() else None, path.lstat().st_mtime_ns)
        for path in (folder, *folder.rglob("*"))
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check_search(result, works=(), declined=()):
    """No trial crashed or trained another model, and each key either ran or has a reason not to."""
    trials, reasons = result["trials"], {each["key"]: each["reason"] for each in result["declined"]}
    assert trials[0]["config"] == {}
    assert all(trial["state"] in ("complete", "pruned") for trial in trials), trials
    assert set(works) <= {key for trial in trials for key in trial["config"]}, (trials, reasons)
    assert not set(works) & set(reasons), reasons
    assert all(reasons.get(key) for key in declined), reasons
    if result["recommended"]["config"]:
        assert result["recommended"]["verification"]["passed"]
