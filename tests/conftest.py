import functools
import importlib.util
import signal
import subprocess
import sys

import pytest

from support.jobs import Jobs
from support.warm_parent import COMPILER, FrozenParent


@functools.cache
def has_gpu():
    code = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code]).returncode == 0


def pytest_configure():
    # In a shell's background or under nohup these are ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def warm():
    with FrozenParent(*COMPILER) as parent:
        yield parent


@pytest.fixture(scope="session")
def warm_with_trainer():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs the `frameworks` extra")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        parent = FrozenParent("transformers.trainer")
    with parent:
        yield parent


@pytest.fixture
def trainer_jobs(jobs, warm_with_trainer):
    jobs.warm = warm_with_trainer
    return jobs


@pytest.fixture
def jobs(request, warm, tmp_path, monkeypatch):
    """Runs real ranks from a fresh working folder. On CPU they are forked, which is quick."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Jobs(tmp_path, None if request.node.get_closest_marker("gpu") else warm)
