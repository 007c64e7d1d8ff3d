"""Keys that no earlier attempt of an elastic job has used.

torchrun keeps its store when it restarts the ranks. Its restart count cannot tell the attempts
apart: each node counts for itself, and not when it restarts because a node came or went.
"""

import os
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .private import default_store
from .ranks import own_keys

_POLL_S = 0.002
_meetings: Counter[str] = Counter()


def fresh_keys(namespace: str, ranks: Sequence[int], patience: timedelta | None = None) -> Any:
    """An empty view of the script's store, the same on all of `ranks`. Each waits for the first."""
    store, place = default_store(), f"{namespace}/{hash(tuple(ranks))}"
    _meetings[place] += 1
    meeting = own_keys(f"{place}/{_meetings[place]}", store)
    name = agree_on_name(
        meeting, ranks.index(dist.get_rank()), len(ranks), patience or store.timeout
    )
    return own_keys(f"{namespace}/{name}", store)


def agree_on_name(store: Any, index: int, size: int, patience: timedelta) -> str:
    """The first rank answers each of the others under a ticket that no dead rank can have held."""
    if index:
        answer = f"name/{store.add('tickets', 1)}"
        store.wait([answer], patience)
        name = str(store.get(answer), "ascii")
        store.add(f"heard/{name}", 1)
        return name
    name, answered = os.urandom(8).hex(), 0
    deadline = time.monotonic() + patience.total_seconds()
    while (heard := store.add(f"heard/{name}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"timed out, with {heard + 1} of {size} ranks here")
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"name/{ticket}", name)
        answered = tickets
        time.sleep(_POLL_S)
    return name
