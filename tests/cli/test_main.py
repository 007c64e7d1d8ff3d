import tomllib
from pathlib import Path

import pytest

from support.jobs import cli


@pytest.mark.parametrize("words", [["--help"], ["profile", "--help"], ["run", "-h"]])
def test_help_imports_no_torch(words):
    result = cli(*words, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "optuna", "tensorboard", "numpy"}
    assert "Usage" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile missing.py", "no such script: missing.py"),
        ("profile -m missing.train", "no such module: missing.train"),
        ("profile -- no-such-launcher train.py", "command not found: no-such-launcher"),
        ("profile", "name what to run"),
        ("profile --stepz 3 train.py", "--stepz"),
        ("profile --config bad.yaml train.py", "Did you mean `num_workers`?"),
        ("profile --output used train.py", "not empty"),
        ("profile --rdzv-backend etcd train.py", "must be c10d or static"),
        ("run --config bad.yaml train.py", "Did you mean `num_workers`?"),
        ("run --config missing.yaml train.py", "cannot read the config missing.yaml"),
    ],
)
def test_bad_usage_is_named_and_nothing_runs(tmp_path, words, message):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    (tmp_path / "bad.yaml").write_text("num_worker: 2")
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "theirs").touch()
    before = set(tmp_path.rglob("*"))
    result = cli(*words.split(), expect=2, cwd=tmp_path)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout
    assert set(tmp_path.rglob("*")) == before


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version").stdout == f"autotune {project['version']}\n"
