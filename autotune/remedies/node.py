"""What the processes of a job have in common on one node. Importable without torch."""

import hashlib
import os
import sys

from ..probes.status import PLAN_VARIABLE

POLL_S = 0.002
# The name of the threads that write checkpoints.
WRITER = "autotune-checkpoint"


class CheckpointFailed(RuntimeError):
    """A checkpoint was not written. No `OSError`, which `os.path.exists` would swallow."""

    def __init__(self, path: str, reason: object = "its write has failed") -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return f"the checkpoint {self.args[0]} was not saved: {self.args[1]}"


def job_name() -> str:
    """The same in all ranks and workers of a job, and not in a job that runs beside it."""
    rendezvous = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]
    job = os.environ.get(PLAN_VARIABLE) or (
        rendezvous if all(rendezvous) else (os.getpgrp(), sys.argv)
    )
    return hashlib.sha256(repr((os.geteuid(), job)).encode()).hexdigest()[:16]


def free_memory_bytes() -> int:
    import psutil

    from ..probes import machine

    # In a container the machine's free memory says little, and our siblings hold as much as we do.
    held = psutil.Process().memory_info().rss * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(0, min(psutil.virtual_memory().available, machine.memory_bytes() - held))
