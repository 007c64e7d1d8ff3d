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


def test_the_kernel_refuses_what_python_cannot_redirect(project, mode):
    project.write({"written": "old", "removed": "old"})
    enforced = mode == "landlock"
    project.run(
        """
        import ctypes, os
        os.system("echo new > written; touch created")
        ctypes.CDLL(None).unlink(b"removed")
        """,
        untouched=enforced,
    )
    assert project.report.kernel_enforced == enforced
    assert (project.folder / "removed").exists() == enforced
    assert any("through Python" in note for note in project.report.notes) != enforced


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
    assert (project.folder / "created").exists() == (mode == "python")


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
    assert ("Landlock" in report.notes[0]) == (mode == "landlock")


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


def test_model_caches_pass_through_but_not_their_neighbours(project, mode, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HOME", raising=False)
    monkeypatch.setenv("TORCH_HOME", ".")
    project.run("""
        import os
        for folder in ("huggingface/hub", "my_checkpoints"):
            os.makedirs(f"{os.environ['XDG_CACHE_HOME']}/{folder}")
        open("in_torch_home", "w")
    """)
    assert (tmp_path / "cache/huggingface/hub").is_dir()
    assert not (tmp_path / "cache/my_checkpoints").exists()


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
