"""Native code and other programs see the layer, through the preloaded library."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from autotune.launch.scratch import Scratch, preload, roots

pytestmark = pytest.mark.usefixtures("library")

HERE = Path(__file__).parent
SHELL = """
set -e
echo new > f; echo more >> a/f; mkdir -p x/y/z; cp -a a x/y; mv a/a moved; rm -rf b
sed -i s/new/newer/ f; ln -s ../f x/link; ln a/b hard; echo linked > hard; chmod 600 a/f
touch -d 2001-01-01 a/b; tar czf all.tgz x moved; mkdir b; tar xzf all.tgz -C b; rm all.tgz
gzip moved/f; zcat moved/f.gz; rm moved/f.gz; truncate -s 2 a/b; install -D f bin/tool
printf '#!/bin/sh\\necho ran\\n' > run; chmod +x run; ./run; rm "$(mktemp -p .)"
(cd x/y/z; basename "$(pwd -P)"; cat ../../link; realpath --relative-to=. ../../link)
rmdir a 2>/dev/null || echo not empty; mv -n f run; echo */*
find . -printf '%p %y %l\\n' | sort; find . -type f -printf '%p %m %s\\n' | sort; grep -r . . | sort
"""
WRITE_AND_READ = "echo new > f && cat f"


def compile_c(*words):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    subprocess.run([compiler, *map(str, words)], check=True)


def shell(project, command, environment):
    before = project.snapshot()
    done = subprocess.run(
        command, shell=True, env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert project.snapshot() == before
    return done.stdout


def test_shell_commands_end_as_they_do_on_a_real_file_system(project, tmp_path):
    project.write({name: f"{name}\n" for name in ("f", "a/f", "a/a/f", "a/b", "b/b/f")})
    real = shutil.copytree(project.folder, tmp_path / "real")
    with Scratch([]) as scratch:
        seen = shell(project, SHELL, scratch.environment())
    assert seen == subprocess.check_output(SHELL, shell=True, cwd=real, text=True)


def test_libc_calls_end_as_they_do_on_a_real_file_system(project, tmp_path):
    project.write({name: f"{name}\n" for name in ("f", "a/f", "a/gone")})
    real = shutil.copytree(project.folder, tmp_path / "real")
    program = tmp_path / "calls"
    compile_c("-O2", "-D_FORTIFY_SOURCE=2", "-w", "-pthread", "-o", program, HERE / "libc_calls.c")
    with Scratch([]) as scratch:
        seen = shell(project, str(program), scratch.environment())
    assert seen == subprocess.check_output(program, cwd=real, text=True)


def test_the_library_compiles_without_a_warning():
    sources = Path(preload.LIBRARY).parent.glob("*.c")
    compile_c("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", *sources)


def test_processes_with_and_without_the_library_share_the_layer(project):
    project.write({"f": "old", "dir/gone": "", "dir/also_gone": ""})
    code = """
from autotune.launch.scratch import enter, preload
preload.restart_with = lambda library: None
enter()
import os
print(open("f").read(), os.listdir("dir"))
os.remove("dir/also_gone"); open("dir/new", "w").write("from Python")
"""
    with Scratch([]) as scratch:
        variables = scratch.environment()
        shell(project, "printf new > f; rm dir/gone", variables)
        assert (
            project.python("-c", code, env=variables | {"LD_PRELOAD": ""}) == "new ['also_gone']\n"
        )
        assert shell(project, "ls dir; cat dir/new", variables) == "new\nfrom Python"


def test_a_child_cannot_lose_the_library_and_keeps_the_users_own(project, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SCRATCH", "python")
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    project.write({"f": "old"})
    output = project.run("""
        import os, subprocess, sys
        assert os.environ["LD_PRELOAD"].startswith("libm.so.6:")
        subprocess.run("echo cleared >> f", shell=True, env={})
        subprocess.run([sys.executable, "-I", "-c", "print('isolated', file=open('f', 'a'))"])
        os.system("LD_PRELOAD=libdl.so.2 sh -c 'echo ${LD_PRELOAD%%:*} >> f'")
        os.environ.clear()
        os.system("echo system >> f")
        print(open("f").read())
    """)
    assert output.split() == ["oldcleared", "isolated", "libdl.so.2", "system"]


def test_python_restarts_with_the_library_if_a_launcher_dropped_it(project):
    code = "from autotune.launch.scratch import enter; enter(); import posix\n"
    code += "posix.mkdir('made'); print(posix.listdir())"
    with Scratch([]) as scratch:
        output = project.python("-c", code, env=scratch.environment() | {"LD_PRELOAD": ""})
    assert (output, os.listdir()) == ("['made']\n", [])


def test_an_installation_with_a_space_in_its_path(project, tmp_path, monkeypatch):
    (tmp_path / "my env").mkdir()
    monkeypatch.setattr(preload, "LIBRARY", shutil.copy(preload.LIBRARY, tmp_path / "my env"))
    with Scratch([]) as scratch:
        assert shell(project, f"env -i sh -c '{WRITE_AND_READ}'", scratch.environment()) == "new\n"


def test_a_shell_is_covered_on_a_node_that_has_no_layer_yet(project):
    with Scratch([]) as scratch:
        roots.remove(os.path.dirname(scratch.environment()["TMPDIR"]))
        assert shell(project, WRITE_AND_READ, scratch.environment()) == "new\n"


def test_code_that_the_job_writes_can_be_imported_and_loaded(project, tmp_path):
    (tmp_path / "built.c").write_text("""
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "built", "compiled"};
        PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&module); }
        int answer(void) { return 42; }
    """)
    include = sysconfig.get_path("include")
    if not (shutil.which("cc") and os.path.exists(f"{include}/Python.h")):
        pytest.skip("needs a C compiler and Python's headers")
    code = """
        import ctypes, os, subprocess, sys
        os.mkdir("build")
        subprocess.run(["cc", "-shared", "-fPIC", "-obuild/built.so", *sys.argv[1:]], check=True)
        open("build/written.py", "w").write("VALUE = 3")
        sys.path.insert(0, "build")
        import built, written
        print(written.VALUE, built.__doc__, ctypes.CDLL("build/built.so").answer())
    """
    assert project.run(code, f"-I{include}", tmp_path / "built.c") == "3 compiled 42\n"


def test_copying_a_sparse_file_keeps_its_holes(project):
    with open("sparse", "wb") as file:
        file.write(b"start")
        file.seek(1 << 26)
        file.write(b"end")
    output = project.run("""
        import os
        data = open("sparse", "r+b").read()
        print(data[:5], data[-3:], len(data), os.stat("sparse").st_blocks * 512 < 1 << 20)
    """)
    assert output == f"b'start' b'end' {(1 << 26) + 3} True\n"


@pytest.mark.slow
def test_libraries_read_back_what_they_write(project):
    needed = ("cv2", "datasets", "h5py", "lmdb", "onnxscript", "sentencepiece", "tokenizers")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        pytest.skip(f"not installed: {missing}")
    script = HERE / "native_libraries.py"
    subprocess.run([sys.executable, script, "prepare"], check=True)
    project.run(script.read_text(), "existing", "new/folder")
    copied = {str(path.relative_to(project.folder)) for path in project.report.redirected}
    assert {path for path in copied if path.startswith("rows.lmdb")} == {"rows.lmdb/lock.mdb"}
    assert {"existing/tokenizer.json", "new/folder/model.onnx"} <= copied
