"""A parent that has imported torch and done nothing else, from which jobs fork in a blink.

It must never run a tensor operation, which would hang its forks, nor touch CUDA.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
from types import TracebackType
from typing import Self

from ..scratch import preload
from .leader import lead


class WarmParent:
    # Python's arguments for a program that calls `serve` with the descriptor that follows them.
    program: tuple[str, ...] = ("-m", __name__)

    def __init__(self, threads: int | None = 1) -> None:
        """Returns at once. `threads` is what the jobs will have for `OMP_NUM_THREADS`."""
        self._channel, theirs = socket.socketpair()
        environment = dict(os.environ)
        if threads is not None:
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        if library := preload.find_library():
            # It does nothing until a fork joins a job.
            environment |= preload.loader_variables(library, environment)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", *self.program, str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    @classmethod
    def for_ranks(cls, local_ranks: int) -> Self:
        """Like torchrun, give each of several ranks one thread."""
        return cls(1 if local_ranks > 1 else None)

    def fork_leader(self, channel: socket.socket) -> bool:
        """Return False if this parent has been killed."""
        try:
            socket.send_fds(self._channel, [b"."], [channel.fileno()])
        except ConnectionError:
            return False
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()


def serve(channel: socket.socket) -> None:
    # Building any optimizer imports Dynamo, and tracing imports Inductor's config.
    import torch._dynamo
    import torch._inductor.config  # noqa: F401

    from ...probes.runtime.private import drop_rpc_templates
    from . import forked  # noqa: F401

    drop_rpc_templates()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.collect()
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        if os.fork() == 0:
            channel.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            lead(socket.socket(fileno=descriptors[0]), warm=True)
        os.close(descriptors[0])


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
