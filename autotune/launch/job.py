"""Runs one profile or trial as its own process tree, in a scratch layer, and says how it ended."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..probes import status
from .failures import JobFailure, explain
from .leader import Child, Tree
from .plan import LOGGED_VARIABLE, Plan, log_path
from .scratch import Scratch, ScratchReport
from .target import Target
from .warm import WarmParent

_POLL_S = 0.02
# How long a launcher may carry on after all its ranks have been stopped.
_AFTER_DONE_S = 1.0
_LEADER_GRACE_S = 20.0


@dataclass
class Outcome:
    folder: Path
    wall_s: float
    failure: JobFailure | None
    scratch: ScratchReport


def run_job(
    target: Target,
    plan: Plan,
    *,
    allow_write: Sequence[Path] = (),
    timeout_s: float | None = None,
    warm: WarmParent | None = None,
    on_progress: Callable[[status.Progress], object] = lambda progress: None,
) -> Outcome:
    """`warm` is used if we start the ranks ourselves. Ctrl-C ends the tree, and then propagates."""
    assert plan.folder is not None
    folder, began = Path(plan.folder), time.monotonic()
    log_path(folder, None).parent.mkdir(parents=True, exist_ok=True)
    with Scratch([*allow_write, folder]) as scratch:
        tree = _tree(target, folder, {**os.environ, **plan.environment(), **scratch.environment()})
        with _leader(None if tree.launcher else warm) as channel:
            channel.sendall(json.dumps(dataclasses.asdict(tree)).encode() + b"\n")
            failed, timed_out = _supervise(channel, folder, timeout_s, on_progress)
        failure = None
        if not status.all_done(folder) and (failed or timed_out):
            log = Path(tree.children[failed[0] if failed else 0].log)
            rank = failed[0] if failed and not tree.launcher else None
            failure = explain(folder, log, rank, failed and failed[1], timeout_s)
        return Outcome(folder, time.monotonic() - began, failure, scratch.report())


def _tree(target: Target, folder: Path, environment: dict[str, str]) -> Tree:
    environment.pop(LOGGED_VARIABLE, None)
    # Output that is still in a buffer would be missing from the log of a rank that is killed.
    environment.setdefault("PYTHONUNBUFFERED", "1")
    if target.kind == "command" or target.spans_nodes:
        child = Child(target.command(), {}, str(log_path(folder, None)))
        return Tree([child], environment, os.getcwd(), launcher=True)
    argv = [sys.executable, "-u", *target.python_words()]
    if target.bare:
        children = [Child(argv, {}, str(log_path(folder, 0)))]
    else:
        ranks = target.nproc_per_node or 1
        environment = _as_torchrun(environment, ranks)
        children = [
            Child(argv, dict.fromkeys(_RANK_VARIABLES, str(rank)), str(log_path(folder, rank)))
            for rank in range(ranks)
        ]
    return Tree(children, environment, os.getcwd(), launcher=False)


_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK", LOGGED_VARIABLE)


def _as_torchrun(environment: dict[str, str], ranks: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    return {
        **defaults,
        **environment,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


@contextlib.contextmanager
def _leader(warm: WarmParent | None) -> Iterator[socket.socket]:
    ours, theirs = socket.socketpair()
    process = None
    with ours:
        with theirs:
            if warm:
                warm.fork_leader(theirs)
            else:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", Tree.__module__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                )
        try:
            yield ours
        finally:
            ours.close()
            if process:
                process.wait()


def _supervise(
    channel: socket.socket,
    folder: Path,
    timeout_s: float | None,
    on_progress: Callable[[status.Progress], object],
) -> tuple[tuple[int, int] | None, bool]:
    """Return the index and exit code of the first child that failed, and whether time ran out."""
    received = b""
    deadline = time.monotonic() + (timeout_s or float("inf"))
    ended = False
    try:
        while not ended and time.monotonic() < deadline:
            if select.select([channel], [], [], _POLL_S)[0]:
                chunk = channel.recv(4096)
                received, ended = received + chunk, not chunk
            elif status.all_done(folder):
                deadline = min(deadline, time.monotonic() + _AFTER_DONE_S)
            else:
                on_progress(status.read_progress(folder))
    finally:
        received += _end(channel)
        pid, _, answer = received.partition(b"\n")
        if pid and not answer:
            # The leader was killed, or is stuck. What it started is in its process group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(pid), signal.SIGKILL)
    if not answer:
        return (0, -signal.SIGKILL), not ended
    failed = json.loads(answer)
    return failed and (failed[0], failed[1]), not ended


def _end(channel: socket.socket) -> bytes:
    """Tell the leader to end its tree, and wait until it has."""
    received = b""
    channel.settimeout(_LEADER_GRACE_S)
    with contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
        while chunk := channel.recv(4096):
            received += chunk
    return received
