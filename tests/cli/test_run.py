import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from autotune.launch.in_rank import forking
from support.jobs import SCRIPTS, cli
from support.processes import Background, wait_until

TRAINS = """
    import os, sys, torch
    import torch.distributed as dist
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(torch.ones(80, 4), batch_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for updates, batch in enumerate(loader, 1):
        model(batch).sum().backward()
        optimizer.step()
    torch.save([updates, loader.num_workers, sys.argv[1:]], f"saved-{rank}.pt")
    print("finished")
    dist.destroy_process_group()
"""
WAITS = """
    import os, signal, sys, time
    def save(number, frame):
        open("saved", "w").write(str(number))
        sys.exit(7)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, save)
    open("ready", "w")
    time.sleep(600)
"""
RUN = ("run", "--config", "config.yaml")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("# Tuned on: 8 x cpu\nnum_workers: 1\n")
    (tmp_path / "trains.py").write_text(textwrap.dedent(TRAINS))
    (tmp_path / "waits.py").write_text(textwrap.dedent(WAITS))


@pytest.mark.parametrize(
    "launch", [["--nproc-per-node", 2], pytest.param([], marks=pytest.mark.slow, id="bare")]
)
def test_the_config_is_applied_and_training_runs_to_its_end(tmp_path, launch):
    import torch

    result = cli(*RUN, *launch, "trains.py", "--n", 3, env={"CUDA_VISIBLE_DEVICES": ""})
    for rank in range(2):
        assert torch.load(f"saved-{rank}.pt") == [40, 1, ["--n", "3"]]
    assert result.stdout.count("finished") == 2
    assert result.stderr.count("tuned on 8 x cpu, and the job runs on 2 x cpu") == 1
    assert not (tmp_path / "autotune-runs").exists()


def test_the_script_sees_what_it_would_without_us():
    words = [SCRIPTS / "launch" / "surroundings.py", "--config", "theirs", "--"]
    plain = subprocess.check_output([sys.executable, *words])
    assert json.loads(cli(*RUN, *words).stdout) == json.loads(plain)


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(42)", 42), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", 137)]
)
def test_streams_and_status_are_the_scripts(tmp_path, ending, status):
    (tmp_path / "echo.py").write_text(f"import os, sys\nprint(input(), flush=True)\n{ending}")
    assert cli(*RUN, "echo.py", input="typed\n", expect=status).stdout == "typed\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_script_which_can_save(tmp_path, number):
    with Background(*RUN, "waits.py") as command:
        wait_until((tmp_path / "ready").exists)
        os.kill(command.process.pid, number)
        command.finish(expect=7)
    assert (tmp_path / "saved").read_text() == str(number.value)


def test_watching_changes_neither_signals_nor_the_status(tmp_path):
    with Background("run", "--watch", "waits.py") as command:
        wait_until((tmp_path / "ready").exists)
        os.kill(command.process.pid, signal.SIGUSR1)
        assert "nothing was watched" in command.finish(expect=7).stderr
    assert not list((tmp_path / "autotune-runs").iterdir())


@pytest.mark.parametrize(
    ("words", "message"), [([], "needs --config FILE"), ([*RUN[1:], "-o", "out"], "with --watch")]
)
def test_a_run_without_a_purpose_is_refused(words, message):
    assert message in cli("run", *words, "waits.py", expect=2).stderr


@pytest.mark.slow
def test_a_warning_of_preemption_reaches_every_rank(tmp_path):
    script = WAITS.replace('"saved"', '"saved-" + rank').replace('"ready"', '"ready-" + rank')
    script = textwrap.dedent(script).replace("exit(7)", "exit(0)")
    (tmp_path / "ranks.py").write_text(f"import os\nrank = os.environ['RANK']{script}")
    with Background(*RUN, "--nproc-per-node", 2, "ranks.py") as command:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        os.kill(command.process.pid, signal.SIGUSR1)
        command.finish(expect=0)
    saved = [path.read_text() for path in tmp_path.glob("saved-*")]
    assert saved == [str(signal.SIGUSR1.value)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
@pytest.mark.parametrize(
    "launch", [[], pytest.param(["--nproc-per-node", 2], marks=pytest.mark.slow)]
)
def test_nothing_outlives_a_killed_run(tmp_path, launch):
    with Background(*RUN, *launch, "waits.py", env={"TMPDIR": str(tmp_path)}) as command:
        wait_until((tmp_path / "ready").exists)
        command.process.kill()
        wait_until(lambda: not command.family(), 60)


@pytest.mark.slow
def test_a_key_that_cannot_be_honoured_stops_the_run(tmp_path):
    (tmp_path / "config.yaml").write_text("script_args: {absent: 1}\n")
    result = cli(*RUN, "--nproc-per-node", 2, "trains.py", expect=2)
    assert result.stderr.splitlines()[-1].startswith("autotune: cannot apply `script_args`")
    assert not list(tmp_path.glob("saved-*"))


def test_a_command_that_the_config_does_not_reach_is_never_silent():
    assert "cannot reach" in cli(*RUN, "--", sys.executable, "-uI", "trains.py", expect=2).stderr
    assert "UNTUNED" in cli(*RUN, "--", "env", "-i", sys.executable, "-c", "pass").stderr


@pytest.mark.slow
@pytest.mark.parametrize("seen", [True, False])
def test_a_command_that_trains_with_the_config_confirms_it(tmp_path, seen):
    (tmp_path / "config.yaml").write_text("align_gc: true\n")
    code = "import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
    elsewhere = 'AUTOTUNE_PLAN=$(echo "$AUTOTUNE_PLAN" | sed s,/autotune-,/absent-,g) '
    line = f"{'' if seen else elsewhere}{sys.executable} -c '{code}'"
    stderr = cli(*RUN, "--", "sh", "-c", line).stderr
    assert ("UNTUNED" not in stderr) == seen
    assert ("autotune: the config is applied" not in stderr.splitlines()) == seen


def test_ranks_give_gloo_time_to_finish_as_their_group_ends_and_after_the_last_exit_handler(
    tmp_path,
):
    (tmp_path / "config.yaml").write_text("{}\n")
    noted = """
    import atexit, time, torch
    time.sleep = lambda s, sleep=time.sleep: print("slept", s) or sleep(s)
    atexit.register(print, "handler")
    """
    (tmp_path / "trains.py").write_text(textwrap.dedent(noted + TRAINS))
    printed = cli(*RUN, "--nproc-per-node", 1, "trains.py").stdout.split()
    assert printed[-6:] == ["finished", "slept", "0.2", "handler", "slept", "0.2"]
    cli("profile", "-o", "out", "--steps", 1000, "--nproc-per-node", 1, "trains.py")
    assert (tmp_path / "out/logs/rank-0.log").read_text().split()[-6:] == printed[-6:]


@pytest.mark.skipif(not forking.IS_AFFECTED, reason="this Python forks safely")
def test_a_thread_that_waits_for_the_gil_gets_it_before_a_rank_forks(tmp_path):
    (tmp_path / "config.yaml").write_text("{}\n")
    (tmp_path / "forks.py").write_text(
        textwrap.dedent("""
        import os, sys, threading, torch.distributed as dist
        dist.init_process_group("gloo")
        sys.setswitchinterval(100)

        def ran_before_the_fork():
            woken, ran = threading.Event(), []
            threading.Thread(target=lambda: ran.append(woken.wait())).start()
            woken.set()
            if not (child := os.fork()):
                os._exit(len(ran))
            return os.waitpid(child, 0)[1] != 0

        print(any(ran_before_the_fork() for _ in range(50)))
        """)
    )
    assert cli(*RUN, "--nproc-per-node", 1, "forks.py").stdout.split() == ["True"]
