"""Scripts that leave their loop, or their start, to a real library."""

import importlib.util
import shutil

import msgspec
import pytest

from autotune.probes.schedule import Window
from autotune.profiling import summarize_folder
from autotune.reports.summary import Environment
from support.jobs import SCRIPTS, command_environment
from support.profiles import check_search, free_port, snapshot
from support.searches import explore

pytestmark = pytest.mark.slow

# Each script loads 8 samples an update on each of two ranks, at 5 ms a sample.
LOAD_MS = 40
ACCELERATE = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port"]
OVERRIDES = ["batch=4", "accumulate=2", "hydra.job.chdir=true"]
# The package, its script, its target, and the frameworks that the summary must name.
LIBRARIES = {
    "transformers": (
        "with_trainer.py",
        lambda jobs: jobs.target("train.py"),
        ["transformers", "accelerate"],
    ),
    "accelerate": (
        "with_accelerate.py",
        lambda jobs: jobs.target("--", *ACCELERATE, free_port(), "train.py", ranks=None),
        ["accelerate"],
    ),
    "lightning": (
        "with_lightning.py",
        lambda jobs: jobs.target("train.py", ranks=None),
        ["lightning"],
    ),
    "hydra": ("with_hydra.py", lambda jobs: jobs.target("train.py", *OVERRIDES), []),
}


@pytest.fixture(params=LIBRARIES)
def library(request, jobs, monkeypatch):
    """Sets up a project that has an earlier run's files, and checks that they are kept."""
    if not importlib.util.find_spec(request.param):
        pytest.skip("needs the `frameworks` extra")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if request.param == "transformers":
        request.getfixturevalue("trainer_jobs")
    monkeypatch.setenv("PATH", command_environment()["PATH"])
    (jobs.project / "out" / "checkpoint-1").mkdir(parents=True)
    for name in ("notes.txt", "out/last.ckpt", "out/model.safetensors", "out/checkpoint-1/kept"):
        (jobs.project / name).write_text("from an earlier run")
    shutil.copy(SCRIPTS / "frameworks" / LIBRARIES[request.param][0], jobs.project / "train.py")
    before = snapshot(jobs.project)
    yield request.param
    assert snapshot(jobs.project) == before


def test_a_search_finds_the_stall_tries_what_applies_and_declines_the_rest(jobs, library):
    _, target, frameworks = LIBRARIES[library]
    keys, trials = ["num_workers", "defer_gradient_sync"], 3 if library == "hydra" else 2
    options = {"knobs": keys, "tune": {"num_workers": [2]}, "warmup": 3, "steps": 10}
    summary, result = explore(jobs, target(jobs), trials=trials, **options)
    assert any("num_workers" in finding.config for finding in summary.findings)
    check_profile(msgspec.to_builtins(summary), library, frameworks)
    assert result["world_size"] == 2
    if library == "hydra":
        check_search(result, works=keys)
    else:
        # These frameworks already sync only once an update.
        check_search(result, works=["num_workers"], declined=["defer_gradient_sync"])


@pytest.mark.parametrize(
    "trainer",
    [
        "type('Own', (Trainer,), {'compute_loss': lambda *a, **k: Trainer.compute_loss(*a, **k)})(",
        "Trainer(compute_loss_func=lambda out, *a, **k: out.logits.mean(), ",
    ],
    ids=["subclass", "function"],
)
def test_a_trainers_custom_loss_is_noticed(trainer_jobs, trainer):
    code = (SCRIPTS / "frameworks" / "with_trainer.py").read_text()
    code = code.replace("Trainer(model, arguments", f"{trainer}model=model, args=arguments")
    window = Window(warmup=1, steps=1, traced_steps=0)
    outcome = trainer_jobs.launch(trainer_jobs.script(code), window=window)
    assert summarize_folder(outcome.folder, Environment()).environment.custom_trainer_loss


def check_profile(summary, library, frameworks):
    assert summary["environment"]["frameworks"] == frameworks
    stock = False if library == "transformers" else None
    assert summary["environment"]["custom_trainer_loss"] is stock
    assert (summary["world_size"], summary["steps"], summary["global_batch"]) == (2, 10, 16)
    setup = summary["setup"]
    assert (setup["parallelism"], setup["micro_batches"]) == ("ddp", 2)
    assert setup["gradient_syncs"] == (2 if library == "hydra" else 1)
    assert not [note for note in summary["notes"] if "failed" in note]
    assert not [finding for finding in summary["findings"] if finding["severity"] == "error"]
    evaluates = library in ("transformers", "lightning")
    assert any(each["kind"] == "evaluation" for each in summary["interruptions"]) == evaluates
    assert summary["ranks"][0]["budget_ms"]["checkpoint"] > 0
    for rank in summary["ranks"]:
        # Accelerate reads ahead, so an epoch's last step loads one batch of its two.
        assert rank["budget_ms"]["data"] >= 0.9 * LOAD_MS
        assert sum(rank["budget_ms"].values()) == pytest.approx(rank["step_ms"])
        assert rank["memory"]["peak_bytes"] > rank["memory"]["parameter_bytes"] > 0
