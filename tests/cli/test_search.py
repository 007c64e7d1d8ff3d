"""The main job, with real ranks. Faults are long sleeps, so that a busy machine hides none."""

import json
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from autotune.cli.main import main
from autotune.cli.search import _with_timeout
from autotune.config import load_config
from support.jobs import SCRIPTS, cli
from support.processes import Background

STALL = ["--nproc-per-node", "2", "train.py", "--read-ms", "40", "--forward-ms", "60"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    shutil.copy(SCRIPTS / "faulty.py", tmp_path / "project/train.py")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def search(*words):
    """In this process, whose ranks are forked."""
    arguments = ["autotune", "search", "--json", "-o", "out", *words]
    with mock.patch("sys.argv", arguments), mock.patch("signal.signal"):
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
    return json.loads(Path("out/search.json").read_text())


def with_faults(lines):
    """Each runs in the ranks, after the model is wrapped."""
    source = Path("train.py").read_text()
    marker = "    loader = DataLoader("
    added = "".join(f"    {line}\n" for line in lines)
    Path("train.py").write_text(source.replace(marker, added + marker))


def test_profile_then_search_then_run():
    assert "Next: autotune search" in cli("profile", "--steps", "6", *STALL, warm=True).stdout
    done = cli("search", "--trials", "2", "--steps", "8")
    (folder,) = Path("autotune-runs").glob("*-search")
    result = json.loads((folder / "search.json").read_text())
    chosen = result["recommended"]
    assert list(chosen["config"]) == ["num_workers"]
    assert 1 < chosen["speedup_interval"][0] <= chosen["speedup"] <= chosen["speedup_interval"][1]
    assert chosen["verification"]["passed"]
    assert result["launches"] <= 3
    assert load_config(folder / "recommended.yaml") == chosen["config"]
    assert "DataLoader" in (folder / "by_hand.py").read_text()
    assert "Plan: up to 2 trials" in done.stderr
    assert f"Next: autotune run --config {folder}/recommended.yaml {' '.join(STALL)}" in done.stdout
    trained = cli("run", "--config", folder / "recommended.yaml", "train.py", "--updates", "8")
    assert json.loads(trained.stdout)["step_ms"] > 0
    assert "tuned on 2 x cpu, and the job runs on 1 x cpu" in trained.stderr


@pytest.mark.slow
def test_a_flag_that_crashes_costs_one_launch_and_the_next_is_confirmed_across_launches():
    with_faults(["assert args.tile != 2 or RANK == 0, 'a bad tile'"])
    result = search(
        *("--knobs", "pin_memory", "--tune", "tile=2,4"),
        *("--steps", "6", "--nproc-per-node", "2", "train.py", "--forward-ms", "120"),
    )
    states = [trial["state"] for trial in result["trials"]]
    assert states == ["complete", "failed", "complete"]
    assert "a bad tile" in Path("out", result["trials"][1]["log"]).read_text()
    assert "rank 1 failed: AssertionError: a bad tile" in result["trials"][1]["reason"]
    assert result["recommended"]["config"] == {"script_args": {"tile": 4}}


@pytest.mark.slow
def test_a_faster_flag_that_changes_the_gradients_is_declined():
    with_faults(["args.forward_ms /= args.loss_scale"])
    result = search(
        *("--knobs", "pin_memory", "--tune", "loss-scale=4", "--steps", "5"),
        *("--nproc-per-node", "2", "train.py", "--forward-ms", "120"),
    )
    assert [trial["state"] for trial in result["trials"]] == ["complete", "rejected"]
    assert result["verdict"].startswith("Keep your settings")
    assert "gradient" in result["declined"][-1]["reason"]
    assert load_config("out/recommended.yaml") == {}


@pytest.mark.slow
def test_a_memory_limit_that_plain_ddp_breaks():
    result = search(
        *("--memory-limit", "42MiB", "--exact", "--trials", "4", "--steps", "4"),
        *("--nproc-per-node", "2", "train.py", "--hidden", "1024", "--forward-ms", "0"),
    )
    assert result["baseline"]["peak_bytes"] > 42 << 20 >= result["recommended"]["peak_bytes"]
    assert result["recommended"]["verification"]["passed"]


@pytest.mark.slow
def test_a_search_that_is_interrupted_and_then_killed_goes_on():
    words = ["--trials", "3", "--steps", "6", "--tune", "num_workers=2,3", *STALL]

    def stop(number, at):
        with Background("search", "-o", "out", *words, warm=True) as command:
            job = command.process
            while job.poll() is None and not Path("out", at).exists():
                time.sleep(0.02)
            job.send_signal(number)
            return job.communicate()[0], job.returncode

    printed, status = stop(signal.SIGINT, at="trials/002")
    assert status == 130
    assert "Next: autotune search -o out" in printed
    before = json.loads(Path("out/search.json").read_text())["trials"]
    assert stop(signal.SIGKILL, at="launches/01")[1] == -signal.SIGKILL
    assert json.loads(Path("out/search.json").read_text())["running"]
    result = search(*words)
    kept = [(trial["config"], trial["step_ms"]) for trial in result["trials"]]
    assert kept[:2] == [(trial["config"], trial["step_ms"]) for trial in before[:2]]
    assert result["recommended"]["speedup"] > 1


@pytest.mark.slow
def test_a_timeout_ends_the_trials_and_keeps_the_result():
    result = search(
        "--timeout",
        "15",
        "--trials",
        "500",
        "--tune",
        "tile=" + ",".join(map(str, range(2, 200))),
        "train.py",
    )
    assert 1 <= len(result["trials"]) < 198
    assert any("time ran out" in note for note in result["notes"])


@pytest.mark.parametrize("ours", [["--timeout", "90"], ["--timeout=90"]])
def test_a_search_that_ran_out_of_time_is_to_go_on_with_twice_as_much(ours):
    script = ["train.py", "--timeout", "5"]
    assert _with_timeout(["--exact", *ours, *script], 180) == [
        "--exact",
        "--timeout",
        "180",
        *script,
    ]


def test_a_dry_run_prints_the_plan_and_leaves_nothing():
    done = cli("search", "--dry-run", "--steps", "4", *STALL, warm=True)
    assert "Training waits for data" in done.stdout
    assert "  num_workers: " in done.stdout
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_a_script_that_does_not_run_shows_its_own_traceback():
    Path("train.py").write_text("open('no-such-data.bin')")
    error = cli("search", "train.py", expect=1).stderr
    assert "the script does not run as it is" in error
    assert "open('no-such-data.bin')" in error


def test_a_script_without_an_optimizer_is_warned_of_and_runs_once():
    Path("train.py").write_text(
        "import time, torch\n"
        "for _ in range(200):\n"
        "    torch.ones(1, requires_grad=True).backward()\n"
        "time.sleep(1)\n"
    )
    error = cli("search", "-o", "out", "train.py", expect=1, warm=True).stderr
    assert error.count("has stepped no torch.optim optimizer") == 1
    assert "cannot be measured: the script ended without taking an optimizer step" in error
    assert [path.name for path in Path("out/launches").iterdir()] == ["00"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing has been profiled from this folder"),
        (["--nproc-per-node", "4"], "name the script too"),
        (["--knobs", "workers", "train.py"], "Did you mean `num_workers`"),
        (["-o", ".", "train.py"], "not empty"),
    ],
)
def test_bad_usage(words, message):
    assert message in cli("search", *words, expect=2).stderr
