import json
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

from autotune.launch.plan import BARE_TARGET, TRAINER_VARIABLE, Plan
from support.jobs import BIN, SCRIPTS, cli, command_environment

FAMILY = SCRIPTS / "launch" / "family.py"
CONFIG = {"script_args": {"tile": "tuned"}, "precision": "bf16", "env": {"OPENBLAS_NUM_THREADS": 2}}
TUNED = {"tile": "tuned", "threads": "2", "dtype": "torch.bfloat16"}
OWN = {"tile": "own", "threads": "3", "dtype": "torch.float32"}


@pytest.fixture(autouse=True)
def own_variable(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "3")


def seen_in(log):
    lines = (line.removeprefix("SEEN ") for line in log.splitlines() if line.startswith("SEEN "))
    return {name: seen for line in lines for name, seen in json.loads(line).items()}


def family(jobs, *children, ranks):
    return seen_in(jobs.train(FAMILY, "--children", *children, config=CONFIG, ranks=ranks)[0])


def test_a_ranks_children_get_none_of_the_config(jobs):
    seen = family(jobs, "before-subprocess", "before-fork", "after-fork", ranks=1)
    # A multiprocessing child shares the script's globals, and so its flags.
    forked = {**OWN, "tile": "tuned"}
    assert seen == {
        "trainer": TUNED,
        "before-subprocess": OWN,
        "before-fork": forked,
        "after-fork": forked,
    }


@pytest.mark.slow
def test_a_plain_script_passes_the_config_to_its_peers_and_workers_only(jobs):
    peers = "before-fork", "after-peer"
    spawned = "after-spawn", "after-forkserver"
    assert family(jobs, *peers, *spawned, "after-system", "after-worker", ranks=None) == {
        **dict.fromkeys(("trainer", *peers), TUNED),
        **{name: {**OWN, "tile": "tuned"} for name in spawned},
        "after-system": OWN,
        "worker": {"tile": "tuned", "threads": "2"},
    }


def test_a_child_that_trains_is_not_profiled_and_stays_in_the_scratch_layer(jobs):
    children = "--children", "before-subprocess", "after-fork"
    (record,) = jobs.records(FAMILY, "--steps", 30, *children, ranks=1)
    assert len(record.steps) == 6
    assert list(seen_in((jobs.root / "job-0/logs/rank-0.log").read_text())) == [
        *("before-subprocess", "trainer", "after-fork")
    ]
    assert not list(jobs.project.iterdir())


def test_a_script_that_starts_ranks_passes_the_config_on_and_another_program_is_left_alone(jobs):
    jobs.script(
        """
        import os, sys
        print("SEEN", '{"%s": "%s"}' % (sys.argv[1], os.environ["OPENBLAS_NUM_THREADS"]))
        """,
        "other.py",
    )
    launcher = jobs.script("""
        import os, subprocess, sys
        subprocess.run([sys.executable, "other.py", "wrapped"])
        import torch
        subprocess.run([sys.executable, "other.py", "evaluation"])
        subprocess.run([sys.executable, "other.py", "rank"], env={**os.environ, "RANK": "0"})
        between = "import os, sys; os.system(f'LOCAL_RANK=0 {sys.executable} other.py nested')"
        subprocess.run([sys.executable, "-c", between])
        os.environ["OPENBLAS_NUM_THREADS"] = "5"
        torch.optim.SGD([torch.ones(1, requires_grad=True)])
        subprocess.run([sys.executable, "other.py", "late"], env={**os.environ, "RANK": "1"})
    """)
    (log,) = jobs.train(launcher, config={"env": CONFIG["env"]}, ranks=None)
    assert seen_in(log) == {
        "wrapped": "2",
        "evaluation": "3",
        "rank": "2",
        "nested": "2",
        "late": "5",
    }


def test_a_child_in_an_environment_without_autotune_may_import_torch(tmp_path):
    (tmp_path / "torch.py").write_text("")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)

    def status(trainer):
        variables = command_environment(**{**Plan().environment(), TRAINER_VARIABLE: trainer})
        words = [tmp_path / "other/bin/python", "-c", "import torch"]
        return subprocess.run(words, env=variables, cwd=tmp_path).returncode

    assert (status("{}"), status(BARE_TARGET)) == (0, 1)


def test_ranks_agree_on_a_new_name_after_restarts_with_other_world_sizes():
    import torch.distributed as dist

    from autotune.probes.runtime.attempts import agree_on_name

    store, names = dist.HashStore(), []

    def arrive(index, size):
        names.append(agree_on_name(store, index, size, timedelta(minutes=1)))

    for size in (2, 3, 2):
        store.add("tickets", 1)  # Of a rank that was killed while it waited.
        ranks = [threading.Thread(target=arrive, args=(index, size)) for index in range(size)]
        for rank in reversed(ranks):
            rank.start()
        for rank in ranks:
            rank.join()
    assert [names.count(name) for name in dict.fromkeys(names)] == [2, 3, 2]


RESTARTS = """
    import os, torch
    import torch.distributed as dist
    from autotune.remedies.balance.exchange import Exchange
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # What a node sees that was restarted because of another.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # torch leaves gloo's addresses in the store, and a restarted rank may call a dead one.
    dist.distributed_c10d._get_default_store().delete_key(f"cpu//0/{rank}")
    # Only one rank gets this far in the first attempt.
    exchange = Exchange("test") if attempt or rank else None
    for step in range(20):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        if not attempt and step == 2:
            raise ValueError("the first attempt fails")
    exchange.post(attempt)
    kind = type(next(model.parameters())).__name__
    os.write(1, f"heard {exchange.collect()}, {kind}\\n".encode())
    dist.barrier()
"""
TORCHRUN = BIN / "python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


@pytest.mark.slow
def test_an_elastic_restart_gets_the_config_and_none_of_the_last_attempts_state(jobs):
    (jobs.project / "config.yaml").write_text("sharding: zero3\n")
    words = "--", *TORCHRUN, "--max-restarts=1", jobs.script(RESTARTS)
    result = cli("run", "--config", "config.yaml", *words, timeout=240)
    assert result.stdout.count("heard [1, 1], DTensor") == 2


@pytest.mark.slow
def test_a_profile_that_the_launcher_restarts_has_failed(jobs):
    words = "--", *TORCHRUN, "--max-restarts=100", jobs.script(RESTARTS)
    assert "ValueError: the first attempt fails" in cli("profile", *words, expect=1).stderr
