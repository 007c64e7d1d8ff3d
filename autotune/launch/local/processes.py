"""One node's process tree, from the supervisor's side."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...errors import AutotuneError
from .leader import Tree

_LEADER_GRACE_S = 20.0


@dataclass(frozen=True)
class Exit:
    """How the first process to fail has ended. A launcher or a plain script has no rank."""

    code: int
    rank: int | None
    log_name: str


def start_leader(channel: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", Tree.__module__, str(channel.fileno())],
        pass_fds=[channel.fileno()],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


class Processes:
    def __init__(self, tree: Tree) -> None:
        self.failed: Exit | None = None
        self.ended = False
        self._tree = tree
        self._received = b""
        self._pid: int | None = None
        self._cleared = False
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = start_leader(theirs)

    def fileno(self) -> int:
        return self._channel.fileno()

    def read(self) -> None:
        """Take in what the leader has to say. Blocks unless `fileno` is readable."""
        try:
            chunk = self._channel.recv(4096)
        except ConnectionError:
            chunk = b""
        *lines, self._received = (self._received + chunk).split(b"\n")
        for message in map(json.loads, lines):
            if "pid" in message:
                self._pid = message["pid"]
                self._channel.sendall(json.dumps(dataclasses.asdict(self._tree)).encode() + b"\n")
            elif "failed" in message:
                self._fail(*message["failed"])
            else:
                self._cleared = True
        self.ended = not chunk
        if self.ended and self._pid is None:
            raise AutotuneError("the process that starts the job died: its error is above")
        if self.ended and not self._cleared:
            self._fail(0, -signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Tell the leader to end its tree, and wait until it has."""
        with self._channel, contextlib.suppress(OSError):
            # A leader that has not been sent its tree has nothing to end.
            if self._pid is not None:
                self._channel.settimeout(_LEADER_GRACE_S)
                self._channel.shutdown(socket.SHUT_WR)
                while not self.ended:
                    self.read()
        if self._pid is not None and not self._cleared:
            # The leader was killed, or is stuck. What it started is in its process group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        self._process.wait()

    def _fail(self, index: int, code: int) -> None:
        child = self._tree.children[index]
        self.failed = self.failed or Exit(code, child.rank, Path(child.log).name)
