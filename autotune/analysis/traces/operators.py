"""The time that each operator and each kernel takes in a step."""

import sys

import numpy as np

from .device import Device
from .events import Events
from .host import Host
from .intervals import Array, distinct
from .model import Cost


def operator_costs(events: Events, host: Host) -> dict[str, Cost]:
    """Host time on the training threads, without the operators that each one calls."""
    ops = host.ops[host.steps.holds(host.ops["start"]) & (host.ops["end"] > host.ops["start"])]
    ops = ops[np.lexsort((-ops["end"], ops["start"]))]
    own_ms = np.zeros(len(ops))
    for thread in distinct(ops["thread"]):
        ours = ops["thread"] == thread
        own_ms[ours] = _own_ms(ops["start"][ours], ops["end"][ours])
    return _by_name(events, ops, own_ms, len(host.steps))


def kernel_costs(events: Events, host: Host, device: Device) -> dict[str, Cost]:
    work = device.work[host.steps.holds(device.launched)]
    return _by_name(events, work, work["end"] - work["start"], len(host.steps))


def _own_ms(start: Array, end: Array) -> Array:
    """For nested calls in the order of their start. A caller is the latest call one level up."""
    count = len(start)
    index = np.arange(count)
    depth = index - np.searchsorted(np.sort(end), start, side="right")
    keys = np.sort(depth * count + index)
    nested = depth > 0
    callers = keys[np.searchsorted(keys, ((depth - 1) * count + index)[nested]) - 1] % count
    called_ms = np.bincount(callers, (end - start)[nested], minlength=count)
    return np.asarray(np.maximum(end - start - called_ms, 0))


def _by_name(events: Events, rows: Array, ms: Array, steps: int) -> dict[str, Cost]:
    names = rows["name"].astype(int)
    calls, total_ms = np.bincount(names), np.bincount(names, ms)
    return {
        # Kernel names are long, and the same on every rank.
        sys.intern(events.names[name]): Cost(
            int(calls[name]) / steps, float(total_ms[name]) / steps
        )
        for name in np.flatnonzero(calls).tolist()
    }
