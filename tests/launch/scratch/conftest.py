import os
import subprocess
import sys
import textwrap

import pytest

from autotune.launch.scratch import Scratch, landlock, preload

HOOK = "from autotune.launch.scratch import enter\nenter()\n"
LEADER = """
import os, sys
from autotune.launch.scratch import confine
confine()
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.argv[1], os.getenv("PYTHONPATH")]))
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""


class Project:
    """A user's folder, and jobs that run in it under a scratch layer."""

    def __init__(self, base):
        self.folder, self.tools = base / "project", base / "tools"
        self.folder.mkdir()
        self.tools.mkdir()
        (self.tools / "sitecustomize.py").write_text(HOOK)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def snapshot(self):
        found = {}
        for path in [self.folder, *self.folder.rglob("*")]:
            status = path.lstat()
            contents = path.read_bytes() if path.is_file() else None
            found[path] = (contents, status.st_mode, status.st_mtime_ns, status.st_ctime_ns)
        return found

    def python(self, *arguments, env=None, cwd=None):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, **(env or {})},
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run(self, code, *arguments, allow=(), hook=True, untouched=True):
        """Run a job and return its output. Without the hook, the code calls `enter` itself."""
        script = self.tools / "job.py"
        script.write_text(textwrap.dedent(code))
        before = self.snapshot()
        with Scratch([self.folder / path for path in allow]) as scratch:
            path = self.tools if hook else ""
            output = self.python("-c", LEADER, path, script, *arguments, env=scratch.environment())
            self.report = scratch.report()
        assert not untouched or self.snapshot() == before
        return output


@pytest.fixture
def library():
    if sys.platform != "linux":
        pytest.skip("the native library needs Linux")
    assert preload.find_library(), "the native library is not built: run `make setup`"


@pytest.fixture
def kernel():
    try:
        landlock.version()
    except OSError as error:
        pytest.skip(error.strerror)


@pytest.fixture(params=["python-only", "python", "landlock"])
def mode(request, monkeypatch):
    """Python's redirection alone, the library alone, and the library with Landlock."""
    if request.param != "python-only":
        request.getfixturevalue("library")
    if request.param == "landlock":
        request.getfixturevalue("kernel")
    monkeypatch.setenv("AUTOTUNE_SCRATCH", request.param)
    return request.param


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path.resolve())
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for variable in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return project
