"""Gives gloo's threads the GIL for a moment as a rank ends, to free the last collective's tensors.

One that still waits for it aborts the rank when Python shuts down, and deadlocks with a DDP model
that is freed after its group. Those races are torch's, but a launcher then fails the whole job.
"""

import atexit
import time
from typing import Any

import torch.distributed as dist

from ...probes.runtime.events import Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.ranks import distributed

PAUSE_S = 0.2


class Teardown:
    def __init__(self, runtime: Runtime) -> None:
        """Comes before the knobs: exit handlers run last to first, and some run collectives."""
        self._has_peers = False
        atexit.register(self._pause)
        if dist.is_available():
            also = [dist]
            runtime.patcher.wrap(
                dist.distributed_c10d, "destroy_process_group", self._leaving, also
            )

    def training_began(self) -> None:
        self._has_peers = distributed()

    def _leaving(self, original: Function, group: object = None, *args: Any, **kwargs: Any) -> Any:
        # A script may make and destroy other groups at every step.
        if group is None or group is dist.group.WORLD:
            self._pause()
        return original(group, *args, **kwargs)

    def _pause(self) -> None:
        if self._has_peers:
            time.sleep(PAUSE_S)
