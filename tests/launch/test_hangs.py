import threading
import time

import psutil
import pytest

from autotune.errors import UsageError
from autotune.launch.in_rank.stack_dump import StallDetector
from autotune.launch.local.results import read_records
from autotune.launch.supervisor.hangs import Watchdog
from autotune.probes.schedule import Window
from autotune.probes.status import Pulse, report_pulse
from support.processes import FAULTY

WINDOW = Window(warmup=2, steps=8)
slow = pytest.mark.slow


def line_of(code):
    lines = FAULTY.read_text().splitlines()
    return f"faulty.py:{next(n for n, line in enumerate(lines, 1) if code in line)}"


@pytest.fixture
def impatient(jobs, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HANG_SECONDS", "0.3")
    return jobs


@pytest.mark.parametrize(
    ("fault", "culprit", "at", "steps"),
    [("fewer-batches", 0, 6, 4), pytest.param("mismatch", 1, 12, 8, marks=slow, id="in a trace")],
)
def test_ranks_that_wait_for_each_other(impatient, fault, culprit, at, steps):
    words = ("--fault", fault, "--rank", culprit, "--at", at)
    outcome = impatient.launch(FAULTY, *words, ranks=3, window=WINDOW)
    failure = outcome.failure
    assert failure.kind == "hang"
    assert failure.headline.startswith(f"the job hung: rank {culprit} waits in barrier at faulty")
    assert failure.headline.endswith(
        f" and 2 wait in all_reduce at {line_of('.backward()')} after {at} updates"
    )
    assert "dist.barrier()" in failure.detail
    assert "unfinished: gloo:all_reduce" in failure.detail
    assert "of Float[72]" in failure.detail
    assert [len(record.steps) for record in read_records(outcome.folder)] == [steps] * 3


@slow
def test_the_stack_will_do_without_a_flight_recorder(impatient, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    failure = impatient.launch(FAULTY, "--fault", "mismatch", window=WINDOW, cold=True).failure
    assert "rank 1 waits in barrier" in failure.headline
    assert "rank 0 waits in backward" in failure.headline


@slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("sleep", f"rank 1 is idle at {line_of('time.sleep')}"),
        ("freeze", "rank 1 stopped responding"),
    ],
)
def test_a_rank_that_stops_outside_any_collective(impatient, fault, words):
    failure = impatient.launch(FAULTY, "--fault", fault, window=WINDOW).failure
    assert failure.headline.startswith(f"the job hung: {words}")


@slow
def test_the_work_of_our_own_sampler_hides_no_hang(impatient, tmp_path):
    # It then takes several times the CPU that counts as work, as it can on a slow machine.
    script = tmp_path / "eager.py"
    script.write_text(
        "import runpy\n"
        "from autotune.probes.lines import sampler\n"
        "sampler._INTERVAL_S /= 20\n"
        f"runpy.run_path({str(FAULTY)!r})\n"
    )
    words = ("--fault", "sleep", "--at", 11, "--seconds", 30)
    failure = impatient.launch(script, *words, window=WINDOW).failure
    assert failure.headline.startswith(f"the job hung: rank 1 is idle at {line_of('time.sleep')}")


@pytest.mark.parametrize(
    ("fault", "at"),
    [
        pytest.param("sleep", 0, marks=slow, id="a slow start"),
        pytest.param("compute", 6, marks=slow, id="a long compile"),
        pytest.param("compiler", 6, id="a long compile in another process"),
    ],
)
def test_work_is_no_hang(impatient, fault, at):
    # Longer than the 3 s for which a rank may be idle at this patience.
    words = ("--fault", fault, "--at", at, "--seconds", 5)
    assert impatient.launch(FAULTY, *words, window=WINDOW).failure is None


@pytest.mark.parametrize("spins", [False, True], ids=["gloo", "nccl"])
def test_a_busy_rank_does_not_list_the_machines_processes(monkeypatch, spins):
    # Against a thread that wants the GIL that takes seconds, in which the rank seems frozen.
    listed = []
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: listed.append(True) or [])
    monkeypatch.setattr("autotune.launch.in_rank.stack_dump._places", set)
    stall_detector = StallDetector(Pulse(0, 1, "node"), patience_s=30)
    stall_detector.spins = spins
    for _ in range(4):
        stall_detector.look(9, threading.get_ident())
        stall_detector.rest()
        until = time.process_time() + 0.05
        while time.process_time() < until:
            pass
    assert not listed


@pytest.mark.gpu
def test_a_busy_nccl_rank_is_no_hang_and_an_idle_one_is(impatient):
    words = (FAULTY, "--backend", "nccl", "--rank", 0, "--seconds", 20, "--fault")
    assert impatient.launch(*words, "compute", ranks=1, window=WINDOW).failure is None
    assert impatient.launch(*words, "sleep", ranks=1, window=WINDOW).failure.kind == "hang"


class Job:
    """Pulses as ranks would write them, on a clock that the test moves."""

    def __init__(self, folder):
        self.folder, self.now = folder, 0.0
        self.watchdog = Watchdog(folder, lambda: self.now)

    def after(self, seconds, *ranks, world_size=None):
        for self.now in (0.0, seconds):
            for rank, fields in enumerate(ranks):
                beat = 0 if fields.get("ended") else int(self.now)
                fields = {"updates": 9, "still_s": self.now, "line": "t.py:1", **fields}
                pulse = Pulse(rank, world_size or len(ranks), "node", beat, **fields)
                report_pulse(self.folder, pulse)
            self.watchdog.listen()
        return self.watchdog.hang()


WAITS, IDLE, WORKS, ENDED = {"waits_in": "all_reduce"}, {}, {"still_s": 0}, {"ended": True}
STARTING = {"updates": 0}


@pytest.mark.parametrize(
    ("ranks", "seconds"),
    [
        ([WAITS, WAITS], 30),
        ([WAITS, ENDED], 30),
        ([WAITS, {**WAITS, "step_s": 20.0}], 200),
        ([WAITS | STARTING, WAITS | STARTING], 120),
        ([WAITS, IDLE], 300),
    ],
)
def test_how_long_the_watchdog_waits(tmp_path, ranks, seconds):
    assert not Job(tmp_path).after(seconds - 1, *ranks)
    assert Job(tmp_path).after(seconds + 1, *ranks)


def test_a_hang_says_how_its_limit_follows_from_the_variable(tmp_path):
    hang = Job(tmp_path).after(121, WAITS | STARTING, WAITS | STARTING)
    assert "4 times AUTOTUNE_HANG_SECONDS, which is 30" in hang.detail


@pytest.mark.parametrize("ranks", [[WAITS, WORKS], [WAITS | STARTING, STARTING], [ENDED, ENDED]])
def test_what_is_never_a_hang(tmp_path, ranks):
    assert not Job(tmp_path).after(9999, *ranks)


def test_a_rank_that_has_not_been_heard_from_may_be_starting(tmp_path):
    assert not Job(tmp_path).after(9999, WAITS, WAITS, world_size=3)


def test_a_rank_that_left_early_is_blamed_as_on_nccl(tmp_path):
    hang = Job(tmp_path).after(31, *[WAITS] * 5, ENDED, WAITS, WAITS)
    assert hang.headline == (
        "the job hung: rank 5 ended after 9 updates, "
        "while ranks 0-4, 6 and 7 wait in all_reduce at t.py:1 after 9 updates"
    )


def test_processes_that_linger_after_training_are_not_waited_for(tmp_path):
    for seconds, lingers in ((299, False), (301, True)):
        job = Job(tmp_path)
        job.after(seconds, ENDED, ENDED)
        assert job.watchdog.lingers() == lingers


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_patience_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.setenv("AUTOTUNE_HANG_SECONDS", text)
    with pytest.raises(UsageError, match="AUTOTUNE_HANG_SECONDS"):
        Watchdog(tmp_path)
