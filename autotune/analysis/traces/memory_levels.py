"""Tensor memory through the last traced step, by the phase that allocated it."""

from itertools import pairwise

import numpy as np

from .events import Events
from .host import PHASES, Host
from .intervals import Array, distinct
from .memory import CPU
from .model import Levels

# The highest and the last level of each are kept, so that no peak is lost.
_SLICES = 100


def memory_levels(events: Events, host: Host, on_device: bool) -> Levels | None:
    rows = events.memory
    if on_device:
        rows = rows[(rows["device_type"] != CPU) & (rows["allocated"] >= 0)]
        total = rows["allocated"]
    elif host.census is not None:
        rows = rows[rows["device_type"] == CPU]
        total = np.cumsum(rows["delta"] * (rows["start"] >= host.census))
    else:
        return None
    start, end = float(host.steps.start[-1]), float(host.steps.end[-1])
    first, last = np.searchsorted(rows["start"], (start, end)).tolist()
    if first == last:
        return None
    times = np.maximum(rows["start"] - start, 0)
    kept = _outline(times * _SLICES // (end - start), total, max(first - 1, 0), last)
    origin = _origins(rows, host)

    def held(*phases: str) -> list[int]:
        codes = [code for code, phase in enumerate(PHASES) if phase in phases]
        return [int(size) for size in np.cumsum(rows["delta"] * np.isin(origin, codes))[kept]]

    edges = host.phases.edges
    edges = np.concatenate([[start], edges[(edges > start) & (edges < end)], [end]])
    codes = host.phases.at(edges[:-1]).tolist()
    return Levels(
        times_ms=times[kept].tolist(),
        total=[int(size) for size in total[kept]],
        from_forward=held("forward", "inference"),
        from_backward=held("backward"),
        phases=[
            (PHASES[code], ms) for code, ms in zip(codes, np.diff(edges).tolist(), strict=True)
        ],
    )


def _outline(slices: Array, total: Array, first: int, last: int) -> Array:
    cuts = first + 1 + np.flatnonzero(np.diff(slices[first:last]))
    kept = [first]
    for begin, stop in pairwise([first, *cuts.tolist(), last]):
        kept += [begin + int(total[begin:stop].argmax()), stop - 1]
    return distinct(np.array(kept, dtype=float)).astype(int)


def _origins(rows: Array, host: Host) -> Array:
    """The phase that allocated each event's block, or -1 if that was before the trace."""
    allocates = rows["delta"] > 0
    origin = np.where(allocates & (rows["address"] > 0), host.phases.at(rows["start"]), -1)
    order = np.argsort(rows["address"], kind="stable")
    before, after = order[:-1], order[1:]
    frees = (rows["address"][before] == rows["address"][after]) & ~allocates[after]
    origin[after[frees]] = origin[before[frees]]
    return np.asarray(origin)
