"""The job sees an ordinary file system. `Project.run` checks that the real one stays as it was."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("mode")


@pytest.mark.parametrize("folders", [12, pytest.param(50, marks=pytest.mark.slow)])
def test_random_operations_end_as_they_do_on_a_real_file_system(project, tmp_path, folders):
    for seed in range(folders):
        project.write({f"{seed}/{name}": name for name in ("f", "a/f", "a/a/f", "a/b", "b/b/f")})
        (project.folder / f"{seed}/link").symlink_to("a/a")
        (project.folder / f"{seed}/b/link").symlink_to("f")
    real = shutil.copytree(project.folder, tmp_path / "real", symlinks=True)
    script = Path(__file__).with_name("random_operations.py")

    expected = project.python(script, 50, cwd=real).splitlines()
    seen = project.run(script.read_text(), 50).splitlines()

    assert len(seen) == folders * 100
    for line, expected_line in zip(seen, expected, strict=True):
        assert line == expected_line


def test_no_job_resumes_from_the_one_before(project):
    project.write({"out/step-1": "1", "out/best": "1"})
    code = """
        import os, pathlib, shutil
        last = max(pathlib.Path("out").glob("step-*"))
        step = int(last.read_text()) + 1
        pathlib.Path("out/tmp").write_text(str(step))
        os.replace("out/tmp", f"out/step-{step}")
        shutil.copy(f"out/step-{step}", "out/best")
        last.unlink()
        print(sorted(os.listdir("out")), open("out/best").read())
    """
    assert project.run(code) == project.run(code) == "['best', 'step-2'] 2\n"
    assert [path.name for path in project.report.redirected] == ["best", "step-1", "step-2"]
    assert project.report.redirected_bytes == 2


def test_side_doors_do_not_reach_the_real_file(project):
    project.write(dict.fromkeys(("linked", "by_fd", "raw", "mapped", "kept", "dir/f"), "old"))
    (project.folder / "alias").symlink_to(project.folder / "kept")
    output = project.run("""
        import io, mmap, os, pathlib
        os.link("linked", "hard")
        open("hard", "w").write("new")
        descriptor = os.open("by_fd", os.O_RDONLY)
        os.fchmod(descriptor, 0o600)
        os.utime(descriptor, (1, 1))
        assert os.stat("by_fd").st_mtime == 1
        io.FileIO("raw", "w").write(b"new")
        with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[:] = b"new"
        open(b"alias", "w", -1, None, None, None, True, None).write("new")
        os.write(os.open("f", os.O_WRONLY, dir_fd=os.open("dir", os.O_RDONLY)), b"new")
        os.chmod("dir", 0o700)
        print(*(open(name).read() for name in ("linked", "raw", "mapped", "kept", "dir/f")))
    """)
    assert output.split() == ["new"] * 5


def test_the_script_sees_its_own_names(project):
    project.run("""
        import io, os, pickle, subprocess
        start = os.getcwd()
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        assert os.getcwd() == start + "/outputs/today"
        with open("log", "wb", buffering=0) as file:
            assert file.name == "log" and isinstance(file, io.FileIO)
        assert [entry.path for entry in os.scandir(b".")] == [b"./log"]
        assert subprocess.check_output("ls", cwd=os.getcwd()) == b"log\\n"
        try:
            os.rename("absent", "other")
        except FileNotFoundError as error:
            assert (error.filename, error.filename2) == ("absent", "other")
        else:
            raise AssertionError

        class Holder:
            exists = os.stat

        assert Holder().exists("log").st_size == 0
        assert pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]
    """)


def test_processes_share_the_layer_and_lose_no_append(project):
    project.write({"log": "first\n"})
    output = project.run("""
        import multiprocessing, os

        def work(barrier, rank):
            barrier.wait()
            for step in range(50):
                os.makedirs(f"out/{step}", exist_ok=True)
                with open("log", "a") as log:
                    log.write(f"{rank}\\n")

        if __name__ == "__main__":
            barrier = multiprocessing.get_context("spawn").Barrier(3)
            methods = enumerate(["fork", "spawn", "forkserver"])
            ranks = [
                multiprocessing.get_context(method).Process(target=work, args=(barrier, rank))
                for rank, method in methods
            ]
            [rank.start() for rank in ranks]
            [rank.join() for rank in ranks]
            print(len(open("log").readlines()), len(os.listdir("out")))
    """)
    assert output == "151 50\n"


def test_devices_sockets_and_temporary_files_work(project):
    project.run("""
        import os, socket, subprocess, tempfile
        from multiprocessing import get_context, shared_memory
        open(os.devnull, "w").write("x")
        open("/dev/stdout", "w").write("x")
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.unlink()
        with get_context("fork").Manager() as manager:
            assert manager.list([1])[0] == 1
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["touch", f"{folder}/f"], check=True)
            os.rename(f"{folder}/f", "moved")
        with tempfile.TemporaryFile(dir=".") as file:
            file.write(b"x")
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind("socket")
            server.listen()
            client.connect("socket")
        os.mkfifo("pipe")
        assert sorted(os.listdir()) == ["moved", "pipe", "socket"]
    """)


def test_data_staged_in_tmpdir_is_readable_and_safe(project, monkeypatch):
    project.write({"staged/data/sample": "old"})
    monkeypatch.setattr("tempfile.tempdir", str(project.folder / "staged"))
    project.run(
        """
        import os, shutil
        data = os.environ["TMPDIR"] + "/data"
        assert open(f"{data}/sample").read() == "old"
        shutil.rmtree(data)
        assert not os.path.exists(data)
        """,
        untouched=False,
    )
    assert (project.folder / "staged/data/sample").read_text() == "old"


def test_imports_leave_no_bytecode(project):
    project.write({"helper.py": "VALUE = 3"})
    assert project.run("import sys; sys.path[0] = '.'; import helper; print(helper.VALUE)") == "3\n"


def test_allowed_paths_are_really_written(project):
    project.write({"out/stale": "", "index": "old", "precious": "old"})
    (project.folder / "out/escape").symlink_to("../precious")
    project.run(
        """
        import os, shutil
        open("out/escape", "w").write("new")
        shutil.rmtree("out")
        os.mkdir("out")
        for target in ("out/result", "index"):
            open("draft", "w").write("new")
            os.replace("draft", target)
        """,
        allow=["out", "index"],
        untouched=False,
    )
    files = {path.name: path.read_text() for path in project.folder.rglob("*") if path.is_file()}
    assert files == {"result": "new", "index": "new", "precious": "old"}


def test_sqlite_changes_a_copy(project):
    project.python("-c", "import sqlite3; sqlite3.connect('db').execute('create table t (x)')")
    output = project.run("""
        import sqlite3
        with sqlite3.connect("db") as database:
            database.execute("insert into t values (7)")
        print(sqlite3.connect("file:db?mode=ro", uri=True).execute("select x from t").fetchall())
    """)
    assert output == "[(7,)]\n"
