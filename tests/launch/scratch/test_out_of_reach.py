"""What the layer cannot redirect is refused, and does not read as the script's fault."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from autotune.launch.plan import Plan
from autotune.launch.scratch import preload
from autotune.launch.supervisor.job import run_job
from autotune.launch.target import Target

BLAME = "autotune's file protection is the likely cause"
# As Rust's rustix does it: a raw system call, and an error that names no path.
PRELUDE = """
import ctypes, functools, os, struct, subprocess, sys
def raw_open(path, flags):
    how = struct.pack("3Q", flags, 0o644 if flags & os.O_CREAT else 0, 0)
    libc = ctypes.CDLL("libm.so.6", use_errno=True)  # Leads to libc past the preloaded library.
    if libc.syscall(437, -100, os.fsencode(path), how, len(how)) < 0:
        code = ctypes.get_errno()
        raise Exception(f"{os.strerror(code)} (os error {code})")
store = functools.partial(raw_open, flags=os.O_WRONLY | os.O_CREAT)
load = functools.partial(raw_open, flags=os.O_RDONLY)
folder = "out"
"""
# Has the kernel answer Landlock's first system call with ENOSYS, as an old one does.
WITHOUT_LANDLOCK = """
import ctypes, struct, sys
load, equals, answer = 0x20, 0x15, 0x06
steps = [(load, 0, 0, 0), (equals, 0, 1, 444), (answer, 0, 0, 0x50026), (answer, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
from autotune.launch.scratch import preload
preload.LIBRARY = sys.argv.pop(1)
from autotune.cli.main import main
main()
"""


def failure_of(project, code, allow=()):
    script = project.tools / "job.py"
    script.write_text(PRELUDE + code)
    folder = project.tools / f"job-{len(os.listdir(project.tools))}"
    target = Target.parse([str(script)])
    return run_job(target, Plan(folder=str(folder)), allow_write=allow).failure


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("code", "path", "remedy"),
    [
        ("store(f'{folder}/tokenizer.json')", "out/tokenizer.json", "add `--allow-write out`"),
        (
            "os.makedirs('new/step-1'); store(os.path.join('new', 'step-1', 'vocab'))",
            "new/step-1/vocab",
            "run `mkdir -p new` and add `--allow-write new`",
        ),
        ("open('out/table', 'w'); load('out/table')", "out/table", "add `--allow-write out`"),
        (
            "try: store('out/f')\nexcept Exception as error: raise ValueError('failed') from error",
            "out/f",
            "add `--allow-write out`",
        ),
    ],
)
def test_the_error_names_the_path_and_a_remedy_that_works(project, library, code, path, remedy):
    project.write({"out/old": ""})
    headline = failure_of(project, code).headline
    assert BLAME in headline
    assert f" {path}. " in headline
    assert headline.endswith(remedy)
    allowed = shlex.split(re.findall("`(.*?)`", remedy)[-1])[1]
    os.makedirs(allowed, exist_ok=True)
    assert failure_of(project, code, [allowed]) is None


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run('echo new > out/old', shell=True, check=True)",
        "subprocess.run(['rm', 'out/old'], check=True, capture_output=True)",
        "sys.exit(os.system('touch out/old.1') != 0)",
    ],
)
def test_without_the_library_a_program_is_refused_and_the_error_says_why(
    project, monkeypatch, code
):
    monkeypatch.setattr(preload, "LIBRARY", "/absent")
    project.write({"out/old": "old"})
    before = project.snapshot()
    headline = failure_of(project, code).headline
    assert "a write to out/old" in headline
    assert "`--allow-write out`" in headline
    assert "install a C compiler" in headline
    assert project.snapshot() == before


@pytest.mark.parametrize(
    "code",
    [
        "open('data/train.csv')",
        "load('absent.json')",
        "os.mkdir('new'); load('new/absent.json')",
        "os.mkdir('new'); open('new/absent')",
        "os.mkdir('new'); os.rename('new/absent', 'new/other')",
        "os.mkdir('new'); store('new/deeper/f')",
        "open('tool', 'w'); subprocess.run('./tool')",
    ],
)
def test_the_scripts_own_mistake_is_not_blamed_on_the_layer(project, code):
    assert "autotune" not in failure_of(project, code).headline


@pytest.mark.parametrize(
    ("built", "mode", "status"), [(True, "", 0), (False, "", 2), (False, "python", 0)]
)
def test_a_kernel_without_landlock(project, library, tmp_path, built, mode, status):
    project.write({"best.pt": "old"})
    script = project.tools / "train.py"
    script.write_text("""
import os, torch
os.system("rm best.pt")
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
for _ in range(50):
    optimizer.step()
""")
    words = ["profile", "--warmup", "1", "--steps", "3", "-o", tmp_path / "out", script]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_LANDLOCK, preload.LIBRARY if built else "/absent", *words],
        env=os.environ | {"AUTOTUNE_SCRATCH": mode, "XDG_STATE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == status, said
    assert os.path.exists("best.pt") == (mode != "python")
    assert ("does not offer Landlock" in said) == (mode != "python")
    assert ("install a C compiler" in said and "AUTOTUNE_SCRATCH=python" in said) == bool(status)
