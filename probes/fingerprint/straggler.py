"""Makes the last rank slow, so that a key that answers a straggler has one to answer."""

import time

import torch.distributed as dist

from ..runtime.events import Call, Runtime
from ..runtime.ranks import distributed

# A forward pass is about a third of a step, so this doubles the rank's time.
_FORWARD_PASSES = 3
_LEAST_S, _MOST_S = 0.03, 2.0


def plant_straggler(runtime: Runtime) -> None:
    began_s = 0.0

    def began(call: Call) -> None:
        nonlocal began_s
        began_s = time.monotonic()

    def ended(call: Call) -> None:
        if distributed() and dist.get_rank() == dist.get_world_size() - 1:
            time.sleep(min(_LEAST_S + _FORWARD_PASSES * (time.monotonic() - began_s), _MOST_S))

    runtime.subscribe(["forward"], began, ended)
