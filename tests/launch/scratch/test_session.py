import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.errors import UsageError
from autotune.launch.scratch import Scratch, roots
from autotune.launch.scratch.layout import VARIABLE

ENTER = "from autotune.launch.scratch import enter; enter()\n"


def home_of(scratch):
    return Path(scratch.environment()["TMPDIR"]).parent


def test_only_the_kernel_stops_a_raw_system_call(project, mode):
    project.write({"written": "old", "removed": "old", "raw": "old"})
    project.run(
        """
        import ctypes, os, struct
        os.system("echo new > written")
        libc = ctypes.CDLL("libc.so.6")
        libc.unlink(b"removed")
        openat2, how = 437, struct.pack("3Q", os.O_WRONLY | os.O_TRUNC, 0, 0)
        # libm leads to libc past the preloaded library.
        ctypes.CDLL("libm.so.6").syscall(openat2, -100, b"raw", how, len(how))
        """,
        untouched=False,
    )
    left = {path.name for path in project.folder.iterdir() if path.read_text() == "old"}
    expected = {"python": {"written", "removed"}, "landlock": {"written", "removed", "raw"}}
    assert left == expected.get(mode, set())
    assert project.report.kernel_enforced == (mode == "landlock") == (not project.report.notes)
    assert any("through Python" in note for note in project.report.notes) == (not left)


@pytest.mark.parametrize("same_machine", [True, False])
def test_a_process_that_the_leader_did_not_start_covers_itself(project, mode, same_machine):
    project.write({"file": "old"})
    code = "import os; open('file', 'w').write('new'); print(open('file').read(), flush=True)\n"
    code += "os.system('touch created')"
    with Scratch([]) as scratch:
        if not same_machine:
            roots.remove(str(home_of(scratch)))
        assert project.python("-c", ENTER + code, env=scratch.environment()) == "new\n"
    assert (project.folder / "file").read_text() == "old"
    assert (project.folder / "created").exists() == (mode == "python-only")


def test_a_kernel_that_refuses_does_not_fail_the_job(project, mode):
    code = """
from autotune.launch.scratch import confine, landlock
landlock.CREATE_RULESET = -1
confine()
"""
    with Scratch([]) as scratch:
        project.python("-c", code, env=scratch.environment())
        report = scratch.report()
    assert not report.kernel_enforced
    assert ("does not offer Landlock" in report.notes[0]) == (mode == "landlock")


def test_outside_a_job_nothing_is_redirected(project):
    assert VARIABLE not in os.environ
    project.python("-c", ENTER + "open('file', 'w').write('new')")
    assert (project.folder / "file").read_text() == "new"


def test_entering_imports_only_the_standard_library(project):
    code = f"import sys; before = set(sys.modules)\n{ENTER}"
    code += "print({name.split('.')[0] for name in set(sys.modules) - before}"
    code += " - sys.stdlib_module_names)"
    with Scratch([]) as scratch:
        assert project.python("-c", code, env=scratch.environment()) == "{'autotune'}\n"


def test_exit_removes_everything_after_an_error(project):
    code = "import os; os.makedirs('a/b'); open('a/b/f', 'w'); os.chmod('a/b', 0o500)"
    scratch = Scratch([])

    def fail():
        with scratch:
            project.python("-c", ENTER + code, env=scratch.environment())
            assert list(home_of(scratch).glob("files/**/f"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert not home_of(scratch).exists()


def test_the_next_job_sweeps_up_after_a_killed_one_and_spares_a_live_one(project):
    code = "from autotune.launch.scratch import Scratch\n"
    code += "with Scratch([]) as s: print(s.environment()['TMPDIR'], flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        home = Path(other.stdout.readline().strip()).parent
        with Scratch([]):
            assert home.exists()
        other.send_signal(signal.SIGKILL)
        other.wait()
    with Scratch([]):
        assert not home.exists()


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SCRATCH", "off")
    with pytest.raises(UsageError, match="auto, landlock, python"), Scratch([]):
        pass


def test_following_the_note_about_data_keeps_the_data_alone(project, mode):
    code = """
        import os, shutil
        if not os.path.exists("data"):
            print("building")
            os.makedirs("data/raw")
            open("data/raw/tokens.bin", "wb").write(bytes(100_000))
        open("data/raw/tokens.bin", "rb").read()
        open("checkpoint.pt", "wb").write(bytes(100_000))
        shutil.copy("checkpoint.pt", "best.pt")
    """
    project.run(code)
    (note,) = [note for note in project.report.notes if "--allow-write" in note]
    allow = shlex.split(note.split("`")[1])[1:]

    assert project.run(code, allow=allow, untouched=False) == "building\n"
    assert project.run(code, allow=allow) == ""
    assert os.listdir(project.folder) == ["data"]
    assert not any("--allow-write" in note for note in project.report.notes)


def test_copying_a_large_file_is_reported(project):
    project.write({"tokens": ""})
    os.truncate(project.folder / "tokens", 128 << 20)
    with Scratch([]) as scratch:
        project.python("-c", ENTER + "open('tokens', 'r+b')", env=scratch.environment())
        assert "tokens is large" in scratch.report().notes[0]


def test_an_allowed_path_that_is_yet_to_be_made_opens_nothing_else(project, mode):
    project.write({"checkpoints/best.pt": "old"})
    project.run(
        """
        import os, shutil
        assert os.listdir() == ["checkpoints"]
        shutil.rmtree("checkpoints")
        os.makedirs("a/data/raw")
        os.mkdir("draft")
        for name in ("a/data/raw/tokens", "a/beside", "index", "other", "draft/part"):
            open(name, "w").write("new")
        os.rename("draft", "renamed")
        """,
        allow=["a/data", "index", "renamed", "never/made"],
        untouched=False,
    )
    found = {str(path.relative_to(project.folder)) for path in project.folder.rglob("*")}
    folders = {"checkpoints", "a", "a/data", "a/data/raw", "renamed"}
    assert found == {*folders, "checkpoints/best.pt", "a/data/raw/tokens", "index", "renamed/part"}
    assert (project.folder / "a/data/raw/tokens").read_text() == "new"


def test_scratch_files_lie_on_the_file_system_that_they_are_meant_for(project, mode):
    mount = "mount -t tmpfs none . && cd $PWD"
    if subprocess.run(f"unshare -Urm sh -c '{mount}'", shell=True, capture_output=True).returncode:
        pytest.skip("cannot mount a file system in a namespace")
    job = (
        "import os; open('f', 'w'); print(os.stat('f').st_dev == os.stat('.').st_dev, os.listdir())"
    )
    code = f"""
import os, subprocess, sys
from autotune.launch.scratch import Scratch
with Scratch([]) as scratch:
    subprocess.run([sys.executable, "-c", {ENTER + job!r}], env=os.environ | scratch.environment())
print(os.listdir())
"""
    command = ["unshare", "-Urm", "sh", "-c", f'{mount} && "$@"', "sh", sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True) == "True ['f']\n[]\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_torch_compile_builds_and_loads_its_kernels(project):
    output = project.run("""
        import torch
        print(torch.compile(lambda x: x.relu() + 1)(torch.ones(4)).sum().item())
    """)
    assert output == "8.0\n"
    assert project.report.redirected == []
