"""How ranks agree on a guard that only some of them may have seen fire.

They use the store, which waits for no device and cannot pair with one of the script's collectives.
"""

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...errors import Declined
from ...probes.runtime.private import default_store
from ...probes.runtime.ranks import distributed, own_keys
from .fallback import fall_back

PATIENCE = timedelta(seconds=30)
# One counter holds two numbers: the ranks that are there, and above this, anything else.
_HIGH = 1 << 24


class Agreement:
    """Among the ranks of a DDP model. All of them must build it at the same point."""

    def __init__(self, model: DistributedDataParallel) -> None:
        group = model.process_group
        self.size = group.size()
        # The store outlives an elastic restart, and serves other models too.
        name = torch.tensor(int.from_bytes(os.urandom(7)), device=model.device)
        group.broadcast([name]).wait()
        self._store = own_keys(f"agreement/{name.item()}", default_store())
        self._votes = 0

    def any_rank(self, flag: bool) -> bool:
        """Wait for all ranks, and return whether the flag is set on any."""
        self._votes += 1
        tally = self._store.add(f"tally/{self._votes}", 1 + flag * _HIGH)
        if tally % _HIGH == self.size:
            self._store.set(f"result/{self._votes}", str(tally))
            for kind in ("tally", "result"):
                self._store.delete_key(f"{kind}/{self._votes - 1}")
        else:
            # After the last update, the rank that hosts the store may have ended already.
            with contextlib.suppress(dist.DistNetworkError):
                tally = int(self._store.get(f"result/{self._votes}"))
        return bool(tally >= _HIGH)

    def meet(self, place: str, wait: bool) -> bool:
        """Say that this rank is here. With `wait`, leave again and return False unless all come."""
        return _meet(own_keys(place, self._store), self.size, wait)


def fall_back_with_others(model: nn.Module, key: str, reason: str, scope: str = "") -> None:
    """`fall_back`, for a key that changes how often this model's layers run."""
    if distributed() and any(map(_communicates, model.modules())):
        store = own_keys(f"together/{key}/{scope}", default_store())
        if not _meet(store, dist.get_world_size(), wait=True):
            raise Declined(key, f"{reason}, on only some of the ranks that share its layers")
    fall_back(key, reason, scope)


def _communicates(layer: nn.Module) -> bool:
    kinds = {kind.__name__ for kind in type(layer).__mro__}
    kinds |= {type(weight).__name__ for weight in layer.parameters(recurse=False)}
    return bool(kinds & {"SyncBatchNorm", "FSDPModule", "FullyShardedDataParallel", "DTensor"})


def _meet(store: Any, size: int, wait: bool) -> bool:
    if store.add("present", 1) % _HIGH >= size:
        store.set("all", "")
    elif wait:
        try:
            store.wait(["all"], PATIENCE)
        except RuntimeError:
            return not _leave(store, size)
    return True


def _leave(store: Any, size: int) -> bool:
    """Fails if the last rank has come meanwhile, since that one counts on all others."""
    while (present := store.add("present", 0)) % _HIGH < size:
        # The rank tells its own write from that of another which leaves at the same time.
        without = present - 1 + (dist.get_rank() + 1) * _HIGH
        if int(store.compare_set("present", str(present), str(without))) == without:
            return True
    return False
