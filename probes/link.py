"""How this rank talks to the others, and how fast it could."""

import contextlib
import statistics
import threading
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .bandwidth import LARGEST_BYTES, private_group, time_all_reduce
from .call_sites import BlockingCalls
from .model import all_modules
from .network import describe_network
from .observer import Observer
from .records import LinkTiming, NetworkRecord, RankRecord, record_path, write_json
from .runtime import cuda, private
from .runtime.events import Call
from .runtime.ranks import distributed, own_keys
from .runtime.tensors import largest_bytes

_SECONDS = 1.0
# For the other ranks to have written their traces, and then for all of the measurement.
_TO_ARRIVE, _TO_FINISH = timedelta(seconds=20), timedelta(seconds=20)
# A smaller message says little of bandwidth.
_LEAST_LIMIT_BYTES = 4 << 20


class Link(Observer):
    def attach(self) -> None:
        self._network: NetworkRecord | None = None
        self._calls = BlockingCalls(self.runtime)
        self._seen = False
        self._sizes: defaultdict[str, list[int]] = defaultdict(list)
        self.subscribe(["comm"], self._calls.began)
        self.subscribe(["forward", "backward"], ended=self._calls.passed)

    def warm_up(self) -> None:
        # At once, since the process group may be gone by the time a short script ends.
        if not self._seen:
            self._seen = True
            self._calls.forget()  # Those of the start-up.
            self.subscribe(["comm"], self._communicating)
            if distributed() and dist.get_world_size() > 1:
                modules = all_modules(self.training)
                groups = (
                    m.process_group for m in modules if isinstance(m, DistributedDataParallel)
                )
                self._network = describe_network(next(groups, None), self.training.device)

    def start(self) -> None:
        self.unsubscribe()

    def report(self, record: RankRecord) -> None:
        record.network, record.blocking_calls = self._network, self._calls.lines()
        record.collective_bytes = {k: statistics.fmean(v) for k, v in self._sizes.items()}

    def _communicating(self, call: Call) -> None:
        self._sizes[call.label].append(largest_bytes((call.args, call.kwargs)))


def add_link_timings(record: RankRecord, folder: Path) -> None:
    """For a rank that has written its record and its trace, and that will train no more.

    So nothing that was measured can be disturbed or lost. Never raises, and never waits for long.
    """
    network = record.network
    if not network or len(network.ranks) < 2 or network.backend not in ("gloo", "nccl"):
        return
    outcome: list[list[LinkTiming] | str] = []

    def measure() -> None:
        try:
            outcome.append(_measure(record, network))
        except Exception as error:
            outcome.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")

    # Nothing can interrupt a rank that waits for NCCL, but its thread can be left behind.
    thread = threading.Thread(target=measure, name="autotune-link", daemon=True)
    thread.start()
    thread.join((_TO_ARRIVE + _TO_FINISH).total_seconds())
    result = outcome[0] if outcome else "it took too long"
    if isinstance(result, str):
        record.notes.append(f"The link's speed was not measured: {result}.")
    else:
        record.link = result
    with contextlib.suppress(OSError):
        write_json(record_path(folder, record.rank), record)


def _measure(record: RankRecord, network: NetworkRecord) -> list[LinkTiming] | str:
    device, ranks = torch.device(record.device), network.ranks
    if device.type == "cuda":
        cuda.set_device(device)
        # Collectives of two communicators that run at once can deadlock.
        cuda.synchronize(device)
        cuda.empty_cache()
    # A connection of our own: one that waits is of no use to any other thread.
    store = own_keys(f"link/{ranks[0]}", private.default_store().clone())
    if not all_arrive(store, len(ranks), _TO_ARRIVE):
        return "not all ranks were ready for it"
    group = private_group(
        store, str(network.backend), ranks.index(record.rank), len(ranks), _TO_FINISH / 2
    )
    _kept.append(group)
    gradients = sum(record.model.gradient_sizes_bytes) if record.model else 0
    largest = min(max(2 * gradients, _LEAST_LIMIT_BYTES), LARGEST_BYTES)
    return time_all_reduce(group, device, _SECONDS, largest)


# Until the process ends: closing a group can fail a slower rank's last collective, or block.
_kept: list[object] = []


def all_arrive(store: Any, size: int, patience: timedelta) -> bool:
    """The same answer on every rank, also on one that comes after the others have given up."""
    complete = store.add("arrived", 1) == size
    if not complete:
        with contextlib.suppress(RuntimeError):
            store.wait(["verdict"], patience)
    return bool(store.compare_set("verdict", "", "go" if complete else "off") == b"go")
