import json
import os
import textwrap
import zipfile

import pytest
import torch

from autotune.launch.plan import log_path
from support.knobs import FOLDER, fallen_back, reports, toy_script
from support.records import job, summary_of

ASYNC, COMPRESS = {"async_checkpoint": True}, {"compress_checkpoint": True}

# A write ends only once some process waits for it or its own ends, so nothing depends on timing.
HELD_STORAGE = """
import glob, multiprocessing, os, posix, shutil, signal, stat, subprocess, sys, threading, time
from pathlib import Path
import torch

waits, sleep, fsync = posix.open("waits", os.O_RDWR), time.sleep, os.fsync

def sleeping(seconds):
    waiter = sys._getframe(1).f_globals["__name__"].startswith("autotune.")
    if waiter and threading.current_thread() is threading.main_thread():
        os.pwrite(waits, os.urandom(8), 0)
    sleep(seconds)

def syncing(file):
    before, is_file = os.pread(waits, 8, 0), stat.S_ISREG(os.fstat(file).st_mode)
    while is_file and os.pread(waits, 8, 0) == before and threading.main_thread().is_alive():
        sleep(0.002)
    fsync(file)

def on_disk(path):
    return posix.access(path, os.F_OK)

time.sleep, os.fsync = sleeping, syncing
"""


@pytest.fixture
def held(jobs):
    (jobs.project / "waits").touch()
    return lambda source: jobs.script(HELD_STORAGE + textwrap.dedent(source))


def test_whatever_depends_on_a_checkpoint_waits_for_it_and_nothing_else_does(jobs, held):
    script = held("""
        import io, json, tarfile, zipfile

        def in_child(function):
            child = multiprocessing.get_context("fork").Process(target=function)
            child.start()
            child.join()

        uses = {
            "load": torch.load,
            "map": lambda path: torch.load(path, mmap=True),
            "read": lambda path: Path(path).read_bytes(),
            "raw": lambda path: io.FileIO(path).close(),
            "reader": torch._C.PyTorchFileReader,
            "size": os.path.getsize,
            "exists": lambda path: Path(path).absolute().exists(),
            "glob": lambda path: glob.glob("run/*.pt"),
            "walk": lambda path: list(os.walk(".")),
            "copy": lambda path: shutil.copy2(path, "copy.pt"),
            "tar": lambda path: tarfile.open("elsewhere/deep/all.tar", "w").add(path),
            "link": lambda path: os.symlink(path, "latest"),
            "marker": lambda path: Path("run/done").touch(),
            "rotate": lambda path: os.remove("copy.pt"),
            "subprocess": lambda path: subprocess.run(["test", "-s", path], check=True),
            "system": lambda path: os.system("true"),
            "forked": lambda path: in_child(lambda: torch.load(path)),
            "rename": lambda path: os.replace(path, "moved.pt") or os.link("moved.pt", path),
        }
        os.makedirs("elsewhere/deep")
        os.mkdir("run")
        seen = {}
        for name, use in uses.items():
            torch.save(torch.ones(9), path := f"run/{name}.pt")
            with open("run/log", "a") as log:
                log.write(Path(__file__).read_text())
            os.makedirs("run", exist_ok=True)
            torch.save(1, io.BytesIO())
            early = on_disk(path)
            use(path)
            seen[name] = [early, on_disk(path)]
        with open("object.pt", "wb") as file:
            torch.save(torch.ones(9), file)
        torch.save(weights := torch.ones(9), "legacy.pt", _use_new_zipfile_serialization=False)
        weights.zero_()
        sums = [torch.load(name).sum().item() for name in ("object.pt", "legacy.pt")]
        print("REPORT", json.dumps([seen, sums]))
    """)
    (log,) = jobs.train(script, ranks=None, config=ASYNC)
    seen, sums = json.loads(log.partition("REPORT ")[2].splitlines()[0])
    assert seen == {name: [False, True] for name in seen}
    assert sums == [9, 9]
    assert "that the script has opened itself" in log


@pytest.mark.parametrize("one_node", [True, False])
def test_another_rank_finds_it_after_a_barrier(jobs, one_node):
    (jobs.project / "waits").touch()
    script = toy_script(
        jobs,
        HELD_STORAGE,
        f"os.environ['LOCAL_WORLD_SIZE'] = '{2 if one_node else 1}'",
        """
        if rank == 0:
            torch.save("new", "last.pt")
        dist.barrier()
        toy.report(early=on_disk("last.pt"), read=rank and torch.load("last.pt"))
        dist.barrier()
        """,
    )
    assert reports(jobs, script, config=ASYNC)[1] == {"early": not one_node, "read": "new"}


def test_it_is_written_however_the_process_ends(jobs, held):
    script = held("""
        import atexit, json

        def terminated():
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            sleep(60)

        def preempted():
            def handler(number, frame):
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

            signal.signal(signal.SIGTERM, handler)
            terminated()

        ends = {"return": int, "raise": lambda: 1 / 0, "exit": lambda: os._exit(0)}
        ends |= {"terminated": terminated, "preempted": preempted}
        codes = {}
        for name, end in ends.items():
            run = lambda: (torch.save(name, f"{name}.pt"), end())
            child = multiprocessing.get_context("fork").Process(target=run)
            child.start()
            child.join()
            codes[name] = child.exitcode
        print("REPORT", json.dumps(codes))
        atexit.register(torch.save, "atexit", "atexit.pt")
        torch.save("main", "main.pt")
    """)
    (codes,) = reports(jobs, script, ranks=None, config=ASYNC)
    assert codes == {"return": 0, "raise": 1, "exit": 0, "terminated": -15, "preempted": -15}
    for name in (*codes, "atexit", "main"):
        assert torch.load(f"{name}.pt") == name


def test_a_kill_leaves_the_earlier_checkpoint_and_the_next_run_tidies_up(jobs, held):
    torch.save("earlier", "last.pt")
    script = held("torch.save('later', 'last.pt'); posix.kill(os.getpid(), signal.SIGKILL)")
    assert jobs.launch(script, ranks=None, config=ASYNC, allow_write=[jobs.project]).failure
    assert torch.load("last.pt") == "earlier"
    (log,) = jobs.train(held("print(torch.load('last.pt'))"), ranks=None, config=ASYNC)
    assert "earlier" in log
    assert sorted(os.listdir()) == ["last.pt", "train.py", "waits"]


def test_after_a_failed_write_training_goes_on_and_saves_wait(jobs):
    script = jobs.script("""
        import json, os, posix, resource, signal, threading, torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
        optimizer.step()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        before = set(threading.enumerate())
        torch.save(torch.ones(100_000), "lost.pt")
        for writer in set(threading.enumerate()) - before:
            writer.join()
        optimizer.step()
        torch.save("new", "new.pt")
        written = posix.access("new.pt", os.F_OK)
        try:
            torch.save(torch.ones(100_000), "large.pt")
        except RuntimeError:
            print("REPORT", json.dumps(written))
    """)
    (written,), said = fallen_back(jobs, script, ranks=None, config=ASYNC)
    assert written
    assert "lost.pt was not saved: [Errno 27]" in said


@pytest.mark.parametrize("then", ["os.remove('old.pt')", "pass", "os._exit(0)"])
def test_a_failed_write_fails_the_run_and_spares_the_older_file(jobs, then):
    torch.save("old", "old.pt")
    script = jobs.script(f"""
        import os, resource, signal, torch
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        torch.save(torch.ones(100_000), "new.pt")
        {then}
    """)
    outcome = jobs.launch(script, ranks=None, config=ASYNC, allow_write=[jobs.project])
    assert outcome.failure
    assert "new.pt was not saved: [Errno 27]" in log_path(outcome.folder, 0).read_text()
    assert sorted(os.listdir()) == ["old.pt", "train.py"]


def test_under_the_scratch_layer_the_users_checkpoint_is_untouched(jobs):
    torch.save("mine", "last.pt")
    script = jobs.script("""
        import os, shutil, torch
        torch.save(weights := torch.randn(50_000), "last.pt")
        shutil.copy("last.pt", "best.pt")
        assert torch.equal(torch.load("best.pt", mmap=True), weights)
        assert sorted(os.listdir()) == ["best.pt", "last.pt", "train.py"]
    """)
    failure = jobs.launch(script, ranks=None, config=ASYNC | COMPRESS).failure
    assert failure is None, failure.as_error()
    assert torch.load("last.pt") == "mine"
    assert sorted(os.listdir()) == ["last.pt", "train.py"]


def test_compression_reaches_paths_and_files_but_not_the_old_format(jobs):
    script = jobs.script("""
        import torch
        torch.save(weights := torch.arange(50_000.0), "path.pt")
        with open("file.pt", "wb") as file:
            torch.save(weights, file)
        torch.save(weights, "old.pt", _use_new_zipfile_serialization=False)
    """)
    (log,) = jobs.train(script, ranks=None, config=COMPRESS)
    for name in ("path.pt", "file.pt", "old.pt"):
        assert torch.equal(torch.load(name), torch.arange(50_000.0))
        assert (os.path.getsize(name) < 200_000) == zipfile.is_zipfile(name) == (name != "old.pt")
    assert "the old format" in log


@pytest.mark.slow
def test_a_sharded_run_saves_what_the_plain_one_does(jobs):
    saved = []
    for config in ({"sharding": "zero3"}, {"sharding": "zero3"} | ASYNC | COMPRESS):
        jobs.train(FOLDER / "language.py", config=config)
        loaded = torch.load("last.pt")
        saved.append([loaded["model"], loaded["optimizer"]["state"]])
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("save_ms", "left_ms"), [(200.0, 1.6), (600.0, 600 - 4 * 91), (3000.0, None)]
)
def test_the_prediction_counts_the_snapshot_and_a_write_that_outlasts_its_steps(save_ms, left_ms):
    records = job(lambda rank, step: {"checkpoint": save_ms} if rank == step % 4 == 0 else {})
    (finding,) = summary_of(records).findings
    assert finding.config == (ASYNC if left_ms else {})
    expected = (4 * 91 + save_ms) / (4 * 91 + (left_ms or 0))
    assert finding.predicted_speedup == pytest.approx(expected, rel=0.01)
