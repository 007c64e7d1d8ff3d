import json
import shutil
import subprocess
import sys

import psutil
import pytest

from autotune.launch.local.results import read_records
from autotune.probes.schedule import Window
from support.jobs import SCRIPTS
from support.processes import FAULTY

WINDOW = Window(warmup=2, steps=8)


@pytest.mark.parametrize("words", [["folder/seen.py"], ["-m", "folder.seen"]])
@pytest.mark.parametrize("cold", [False, True])
def test_a_script_sees_what_it_would_under_python(jobs, words, cold):
    (jobs.project / "folder").mkdir()
    shutil.copy(SCRIPTS / "launch" / "surroundings.py", "folder/seen.py")
    (output,) = jobs.train(*words, "--flag", "a b", ranks=None, cold=cold)
    plain = subprocess.check_output([sys.executable, *words, "--flag", "a b"])
    assert json.loads(output) == json.loads(plain)


@pytest.mark.slow
def test_ranks_see_what_they_would_under_torchrun(jobs):
    script = SCRIPTS / "launch" / "surroundings.py"
    plain = subprocess.check_output(jobs.target(script).command(), text=True).splitlines()
    for cold in (False, True):
        assert sorted(map(str.strip, jobs.train(script, cold=cold))) == sorted(plain)


@pytest.mark.parametrize(
    ("fault", "kind", "headline", "detail", "kept"),
    [
        ("raise", "error", "rank 1 failed: ValueError: bad batch", "in go_wrong", [0, 1]),
        ("exit", "error", "rank 1 exited with status 3", "going wrong", [0, 1]),
        ("kill", "out_of_memory", "rank 1 was killed by SIGKILL", "going wrong", [0]),
        ("segfault", "error", "rank 1 was killed by SIGSEGV", "in go_wrong", [0]),
        ("fewer-batches", "error", "rank 1 ended after 6 updates, while rank 0", "", [0, 1]),
    ],
)
def test_the_rank_that_went_wrong_is_named(jobs, fault, kind, headline, detail, kept):
    outcome = jobs.launch(FAULTY, "--fault", fault, "--no-barrier", window=WINDOW)
    assert outcome.failure.kind == kind
    assert outcome.failure.headline.startswith(headline)
    assert detail in outcome.failure.detail
    assert {r.rank: len(r.steps) for r in read_records(outcome.folder)} == dict.fromkeys(kept, 4)


def test_a_rank_that_is_killed_while_tracing_keeps_its_timed_steps(jobs):
    outcome = jobs.launch(FAULTY, "--fault", "kill", "--at", 12, window=WINDOW)
    assert outcome.failure.kind == "out_of_memory"
    assert [len(record.steps) for record in read_records(outcome.folder)] == [8, 8]


def test_a_rank_that_mp_spawn_started_is_named(jobs):
    script = jobs.script("""
        import os, time, torch.multiprocessing as mp
        def rank(index):
            os.kill(os.getpid(), 9) if index else time.sleep(600)
        mp.start_processes(rank, nprocs=2, start_method="fork")
    """)
    assert jobs.launch(script, ranks=None).failure.headline.startswith("rank 1 was killed by SIGK")


def test_a_full_disk_is_named(jobs):
    script = jobs.script("open('/dev/full', 'wb', buffering=0).write(b'weights')")
    assert "a disk is full" in jobs.launch(script).failure.headline


def test_a_timeout_ends_the_job(jobs):
    failure = jobs.launch(jobs.script("import time; time.sleep(600)"), timeout_s=0.5).failure
    assert failure.kind == "timeout"
    assert failure.headline == "still starting after 0.5 s, so it was stopped"


def test_a_daemon_that_the_script_starts_does_not_outlive_the_job(jobs):
    script = jobs.script("""
        import subprocess
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    """)
    assert not any(psutil.pid_exists(int(pid)) for pid in jobs.train(script))


def test_a_launchers_ranks_never_get_sigterm(jobs):
    """Scripts take it for pre-emption, and requeue their job."""
    launcher = jobs.script(
        """
        trap 'kill -TERM $!; wait' TERM
        RANK=0 sh -c 'trap "touch requeued; exit" TERM; touch ready; while :; do sleep 0.01; done' &
        wait
        """,
        "launch.sh",
    )

    def interrupt(progress):
        if (jobs.project / "ready").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jobs.launch(
            "--", "sh", launcher, ranks=None, allow_write=[jobs.project], on_progress=interrupt
        )
    assert not (jobs.project / "requeued").exists()
