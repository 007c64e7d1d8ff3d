import json
import subprocess
import sys

from support.traces import Plan, write_job

SLOW_RANK = Plan(world_size=3, steps=6, slowdown={2: 2})


def analyze(folder, *words):
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "analyze", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    imported = {line.split()[-1] for line in lines if line.startswith("import time:")}
    assert "autotune.cli.analyze" in imported
    assert "torch" not in imported
    assert "Traceback" not in done.stderr
    return done, imported


def test_json_names_a_truncated_file_and_analyses_the_rest(tmp_path):
    paths = write_job(tmp_path / "traces", SLOW_RANK, ".json.gz")
    (tmp_path / "traces/cut.json.gz").write_bytes(paths[0].read_bytes()[:900])
    done, imported = analyze(tmp_path, "--json", "traces")
    summary = json.loads(done.stdout)
    assert done.returncode == 0
    assert [(each["kind"], each["ranks"]) for each in summary["findings"]] == [("straggler", [2])]
    assert "cut.json.gz: truncated" in summary["notes"][0]
    assert summary["ranks"][0]["budget_ms"]["checkpoint"] is None
    assert not imported & {"tensorboard", "optuna", "scipy", "rich.console"}
    assert [path.name for path in tmp_path.iterdir()] == ["traces"]


def test_the_screen_and_the_folder(tmp_path):
    done, _ = analyze(tmp_path, *write_job(tmp_path / "traces", SLOW_RANK))
    (folder,) = (tmp_path / "autotune-runs").iterdir()
    assert done.returncode == 0
    assert done.stdout.startswith("Rank 2 spends")
    assert "autotune view" in done.stdout
    assert json.loads((folder / "summary.json").read_text())["world_size"] == 3
    assert list(folder.rglob("events.out.tfevents*"))


def test_json_with_a_folder_writes_what_it_prints(tmp_path):
    done, _ = analyze(tmp_path, "--json", "-o", "out", *write_job(tmp_path, Plan()))
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/summary.json").read_text())


def test_a_reader_that_leaves_early_gets_no_traceback(tmp_path):
    write_job(tmp_path, Plan(world_size=8))
    command = [sys.executable, "-m", "autotune", "analyze", "--json", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_nothing_to_analyse(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    missing, _ = analyze(tmp_path, "nowhere")
    foreign, _ = analyze(tmp_path, "--json", ".")
    assert (missing.returncode, foreign.returncode, foreign.stdout) == (2, 1, "")
    assert "nowhere: no such file" in missing.stderr
    assert "config.json: not a torch.profiler trace" in foreign.stderr
