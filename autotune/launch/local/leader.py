"""The root of one job's process tree. It starts the ranks, and sees that nothing outlives the job.

It talks to its supervisor over a socket, in lines of JSON. When the supervisor shuts its side, or
dies, the job is ended.
"""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import psutil

from .. import scratch

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_S = 0.02
# How long a launcher gets to withdraw its work from other nodes.
_LAUNCHER_GRACE_S = 5.0
# These free the shared memory of ranks that have died, and then end: torch's after 2 s.
_CLEANER = re.compile(r"resource_tracker import main|^torch_shm_manager$")
_CLEANER_GRACE_S = 5.0


@dataclass
class Child:
    argv: list[str]
    environment: dict[str, str]
    log: str
    rank: int | None


@dataclass
class Tree:
    children: list[Child]
    environment: dict[str, str]
    cwd: str
    # Whether the one child is a launcher, rather than the children being ranks.
    launcher: bool

    @classmethod
    def decode(cls, line: bytes) -> "Tree":
        fields = json.loads(line)
        return cls(**{**fields, "children": [Child(**child) for child in fields["children"]]})


def execute(argv: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(argv[0], argv)


def lead(channel: socket.socket, run: Callable[[list[str]], None] = execute) -> NoReturn:
    """Run the tree that the supervisor sends, and tell it of the first child that fails."""
    with contextlib.suppress(PermissionError):  # It may lead a session already.
        os.setsid()
    channel.set_inheritable(False)
    _tell(channel, pid=os.getpid())
    line = b""
    with contextlib.suppress(OSError), channel.makefile("rb") as lines:
        line = lines.readline()
    if not line.endswith(b"\n"):
        os._exit(0)
    tree = Tree.decode(line)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    os.chdir(tree.cwd)
    os.environ.clear()
    os.environ.update(tree.environment)
    scratch.confine()
    running = {_fork(child, channel, run): index for index, child in enumerate(tree.children)}
    _watch(running, channel)
    if tree.launcher and running:
        _ask_to_stop(running)
    _kill_descendants()
    _tell(channel, cleared=True)
    os._exit(0)


def _tell(channel: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):
        channel.sendall(json.dumps(message).encode() + b"\n")


def _fork(child: Child, channel: socket.socket, run: Callable[[list[str]], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        channel.close()
        when_parent_dies(signal.SIGKILL)
        with open(os.devnull, "rb") as nothing, open(child.log, "ab") as log:
            for source, number in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), number)
        os.environ.update(child.environment)
        run(child.argv)
    except BaseException as error:
        print(f"cannot start {child.argv[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _watch(running: dict[int, int], channel: socket.socket) -> None:
    while running and not select.select([channel], [], [], _POLL_S)[0]:
        # One that was killed is a likelier cause than one that has failed in the same moment.
        for index, code in sorted(_reap(running), key=lambda ended: ended[1]):
            if code:
                _tell(channel, failed=(index, code))


def _reap(running: dict[int, int]) -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            if waited[0] in running:
                ended.append((running.pop(waited[0]), os.waitstatus_to_exitcode(waited[1])))
    return ended


def _ask_to_stop(running: dict[int, int]) -> None:
    # The launcher would pass SIGTERM on to its ranks, so those on this node go first.
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "RANK" in process.environ() and "RANK" not in os.environ and not _cleans(process):
                process.kill()
    for pid in running:
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _LAUNCHER_GRACE_S
    while running and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        _reap(running)


def _kill_descendants() -> None:
    """Not with SIGTERM: many scripts take that for pre-emption, and requeue their job."""
    deadline = time.monotonic() + _CLEANER_GRACE_S
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > deadline or not _cleans(process):
                    process.kill()
        time.sleep(_POLL_S)
        _reap({})


def _cleans(process: psutil.Process) -> bool:
    try:
        return any(map(_CLEANER.search, process.cmdline()))
    except psutil.Error:
        return False


def when_parent_dies(number: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    lead(socket.socket(fileno=int(sys.argv[1])))
