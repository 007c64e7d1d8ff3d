import functools
import signal
import subprocess
import sys

import pytest

from autotune.launch.local.warm import WarmParent
from support.jobs import Jobs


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
    # Each rank that compiles would otherwise import these, which takes longer than its compiling.
    compiler = "torch._inductor.compile_fx", "torch._dynamo.repro.after_dynamo"
    with WarmParent(imports=compiler) as parent:
        yield parent


@pytest.fixture
def jobs(request, warm, tmp_path, monkeypatch):
    """Runs real ranks from a fresh working folder. On CPU they are forked, which is quick."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Jobs(tmp_path, None if request.node.get_closest_marker("gpu") else warm)
