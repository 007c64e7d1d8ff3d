"""The installed command on scripts that leave their loop, or their start, to a real library."""

import importlib.util
import json
import shutil

import pytest

from support.jobs import SCRIPTS, cli
from support.profiles import check_search, free_port, snapshot

pytestmark = pytest.mark.slow

# Each script loads 8 samples an update on each of two ranks, at 5 ms a sample.
LOAD_MS = 40
TWO_RANKS = ["--nproc-per-node", 2, "train.py"]
ACCELERATE = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port"]
OVERRIDES = ["batch=4", "accumulate=2", "hydra.job.chdir=true"]
# The package, its script, its target, and the frameworks that the summary must name.
LIBRARIES = {
    "transformers": ("with_trainer.py", lambda: TWO_RANKS, ["transformers", "accelerate"]),
    "accelerate": (
        "with_accelerate.py",
        lambda: ["--", *ACCELERATE, free_port(), "train.py"],
        ["accelerate"],
    ),
    "lightning": ("with_lightning.py", lambda: ["train.py"], ["lightning"]),
    "hydra": ("with_hydra.py", lambda: [*TWO_RANKS, *OVERRIDES], []),
}


@pytest.fixture(params=LIBRARIES)
def library(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip("needs the `frameworks` extra")
    return request.param


@pytest.fixture
def autotune(library, tmp_path):
    """Run a command in a project that has an earlier run's files, and check that it keeps them."""
    script, target, _ = LIBRARIES[library]
    project = tmp_path / "project"
    (project / "out" / "checkpoint-1").mkdir(parents=True)
    for name in ("notes.txt", "out/last.ckpt", "out/model.safetensors", "out/checkpoint-1/kept"):
        (project / name).write_text("from an earlier run")
    shutil.copy(SCRIPTS / "frameworks" / script, project / "train.py")

    def run(*words):
        before = snapshot(project)
        options = ("--json", "--output", tmp_path / "result")
        output = cli(*words, *options, *target(), cwd=project, env={"HF_HUB_OFFLINE": "1"}).stdout
        assert snapshot(project) == before
        return json.loads(output)

    return run


def test_profile_finds_the_step_the_batch_and_the_stall(library, autotune):
    summary = autotune("profile", "--warmup", 3, "--steps", 10)
    assert summary["environment"]["frameworks"] == LIBRARIES[library][2]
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


# Under a launcher that is not ours, each of a search's runs imports everything anew.
@pytest.mark.timeout(1500)
def test_search_tries_what_applies_and_declines_the_rest(library, autotune):
    keys = "num_workers,defer_gradient_sync"
    trials = 3 if library == "hydra" else 2
    result = autotune("search", "--trials", trials, "--knobs", keys, "--warmup", 3, "--steps", 4)
    assert result["world_size"] == 2
    if library == "hydra":
        check_search(result, works=keys.split(","))
    else:
        # These frameworks already sync only once an update.
        check_search(result, works=["num_workers"], declined=["defer_gradient_sync"])
