"""Runs trials that crash, hang and are killed, and looks for what each leaves behind.

python benchmarks/leftovers.py --trials 100

Run nothing beside it: every new file in /dev/shm counts as left behind.
"""

import argparse
import collections
import contextlib
import itertools
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from autotune.launch.plan import HANG_VARIABLE, Plan, log_path
from autotune.launch.supervisor.job import run_job
from autotune.launch.target import Target
from autotune.probes.schedule import Window

SCRIPT = Path(__file__).resolve().parents[1] / "tests" / "scripts" / "launch" / "faulty.py"
# Each fault, and how its trial must end.
FAULTS = {
    "none": "complete",
    "raise": "error",
    "kill": "out_of_memory",
    "fewer-batches": "hang",
    "segfault": "error",
    "mismatch": "hang",
    "exit": "error",
    "freeze": "hang",
}
EVERY_TRIAL = ["--workers", "1", "--hold", "segments"]
TAG = "LEFTOVERS_BENCHMARK"


def family() -> set[psutil.Process]:
    """By their environment, since an orphan is nobody's child."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TAG) == str(os.getpid()):
                found.add(process)
    return found


def settled_family(expected: set[psutil.Process]) -> set[psutil.Process]:
    """A trial's leader has closed its socket a moment before the kernel drops it."""
    deadline = time.monotonic() + 1
    while (found := family() - expected) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found


def leftovers(root: Path, folder: Path, expected: set[psutil.Process]) -> Iterator[str]:
    yield from (f"process {process}" for process in settled_family(expected))
    for port in re.findall(r"port (\d+)", log_path(folder, 0).read_text()):
        try:
            socket.create_server(("127.0.0.1", int(port))).close()
        except OSError:
            yield f"port {port}"
    files = [*(root / "project").iterdir(), *(root / "tmp").iterdir()]
    # Inductor's cache is meant to stay.
    yield from (f"file {path}" for path in files if not path.name.startswith("torchinductor"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    began, problems = time.monotonic(), []
    endings: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        root = Path(name)
        for part in ("project", "tmp"):
            (root / part).mkdir()
        os.chdir(root / "project")
        tempfile.tempdir = str(root / "tmp")
        os.environ.update({TAG: str(os.getpid()), HANG_VARIABLE: "0.3", "TMPDIR": tempfile.tempdir})
        shared_memory = set(Path("/dev/shm").glob("*"))
        expected, descriptors = set(psutil.Process().children()), psutil.Process().num_fds()
        for number, fault in zip(range(trials), itertools.cycle(FAULTS)):
            # Over the rounds, faults strike both ranks in warm-up, timing and tracing.
            round_ = number // len(FAULTS)
            flags = f"--fault {fault} --rank {round_ % 2} --at {1 + 4 * (round_ % 3)}"
            target = Target.parse([str(SCRIPT), *flags.split(), *EVERY_TRIAL], 2)
            plan = Plan({}, str(root / f"trial-{number}"), Window(warmup=3, steps=4))
            outcome = run_job(target, plan, timeout_s=120)
            ending = outcome.failure.kind if outcome.failure else "complete"
            endings[ending] += 1
            found = list(leftovers(root, outcome.folder, expected))
            if ending != FAULTS[fault]:
                found.append(f"ended as {ending}: {outcome.failure}")
            problems += [f"trial {number} ({flags}): {problem}" for problem in found]
        if (more := psutil.Process().num_fds() - descriptors) > 0:
            problems.append(f"{more} more file descriptors are open than at first")
        problems += [f"process {process}" for process in settled_family(set())]
        problems += [f"file {path}" for path in set(Path("/dev/shm").glob("*")) - shared_memory]
    print(f"{trials} trials in {time.monotonic() - began:.0f} s: {dict(endings)}")
    print("\n".join(problems) or "No process, port or scratch file was left behind.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
