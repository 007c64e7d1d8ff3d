"""What the allocators' `[memory]` events tell."""

import numpy as np

from ...probes.records import MemoryRecord
from .events import Events
from .host import PHASES, Host, Phases, probe_stretches
from .model import Trace

CPU = 0


def add_device_memory(trace: Trace, events: Events, host: Host, capacity: int | None) -> None:
    rows = events.memory
    rows = rows[(rows["device_type"] != CPU) & (rows["allocated"] >= 0)]
    if not len(rows):
        return
    peak = rows["allocated"].argmax()
    reserved = int(rows["reserved"].max())
    trace.record.memory = MemoryRecord(
        peak_bytes=int(rows["allocated"][peak]),
        reserved_bytes=reserved if reserved > 0 else None,
        capacity_bytes=capacity,
    )
    trace.peak_phase = PHASES[int(host.phases.at(rows["start"][peak : peak + 1])[0])]
    seen = np.searchsorted(rows["start"], host.steps.end)
    for step, count in zip(trace.record.steps, seen.tolist(), strict=True):
        step.device_bytes = int(rows["allocated"][count - 1]) if count else None


def add_cpu_deltas(trace: Trace, events: Events, host: Host) -> None:
    """The profiler misses what was allocated before it started, so these need a census."""
    if host.census is None:
        return
    rows = events.memory
    rows = rows[(rows["device_type"] == CPU) & (rows["start"] >= host.census)]
    codes = Phases.innermost(probe_stretches(events)).at(rows["start"])
    trace.memory_deltas = [
        (int(delta), PHASES[code])
        for delta, code in zip(rows["delta"].tolist(), codes.tolist(), strict=True)
    ]
    last = host.steps.end[-1]
    ends = [m.end for m in events.marks["step"] if m.end > host.census and m.start < last]
    trace.memory_step_ends = np.searchsorted(rows["start"], ends).tolist()
