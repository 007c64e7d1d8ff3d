"""`memory_growth`: a leak, judged by how soon it would use up the memory."""

import math
from collections.abc import Iterator

from ...probes.records import GrowthRecord, RankRecord
from ...reports.summary import Finding
from ..job import Job
from ..memory import steady_growth
from .leak import Leak
from .memory import host_bytes

# Tensor bytes are exact. A process's size also moves with its allocator, so it must have grown by
# this much in all: less, if a variable has been seen to keep something.
_TENSOR_LEAK_BYTES = 256 << 10
_HOST_TOTAL_BYTES, _EXPLAINED_TOTAL_BYTES = 64 << 20, 4 << 20
# A leak that takes longer than this to fill the memory is left alone.
_HORIZON_S = 48 * 3600
_LEAST_KEPT_BYTES = 1024


def find(job: Job) -> Iterator[Finding]:
    tensors = {r.rank: pace for r in job.records if (pace := _tensor_growth(job, r))}
    hosts = {r.rank: pace for r in job.records if (pace := _host_growth(r))}
    if tensors and job.records[0].device == "cpu":
        hosts = {}  # The same memory, and tensors are the more exact measure of it.
    found = [_judged(job, tensors, of_tensors=True), _judged(job, hosts, of_tensors=False)]
    # One cause may fill both a device and its node. The one that is full first ends the job.
    if leaks := list(filter(None, found)):
        yield min(leaks, key=lambda each: each[0])[1]


def _judged(job: Job, paces: dict[int, float], of_tensors: bool) -> tuple[float, Finding] | None:
    """The steps that are left, and the finding, unless the growth is harmless."""
    if not paces:
        return None
    worst = max((r for r in job.records if r.rank in paces), key=lambda r: paces[r.rank])
    leak = _leak(job, worst, paces, of_tensors)
    steps_left = math.inf if leak.steps_left is None else leak.steps_left
    holders = _holders(worst, leak.bytes_per_step / 10)
    filling = [each.steps_to_fill for each in holders]
    bounded = filling and all(e is not None and e < (steps_left or math.inf) for e in filling)
    if bounded or (leak.seconds_left or 0) > _HORIZON_S:
        return None
    finding = leak.finding(worst.world_size)
    # Ever larger tensors also fragment the heap, by far more than what is kept.
    holders = holders or _holders(worst, _LEAST_KEPT_BYTES)
    finding.where = list(dict.fromkeys(each.place.where for each in holders if each.place))
    if holders and holders[0].keeps_graph:
        finding.advice = (
            f"`{holders[0].name}` keeps the graph of every step. Add `.detach()` or `.item()` to "
            "what goes into it."
        )
    elif holders:
        finding.advice = (
            f"`{holders[0].name}` keeps something of every step. Keep less, or clear it."
        )
    return steps_left, finding


def _tensor_growth(job: Job, record: RankRecord) -> float | None:
    memory = job.memory[record.rank]
    growth = (memory and memory.growth_bytes_per_step) or 0
    # On CPU, tensors are counted over a few traced steps only, so the timed ones must agree.
    sizes = [step.host_bytes for step in record.steps if step.host_bytes is not None]
    rise = (sizes[-1] - sizes[0]) / max(len(sizes) - 1, 1) if sizes else growth
    agrees = record.device != "cpu" or rise >= growth / 2
    return growth if growth >= _TENSOR_LEAK_BYTES and agrees else None


def _host_growth(record: RankRecord) -> float | None:
    sizes = [step.host_bytes for step in record.steps]
    # A leak first fills what the heap has free, and the process does not grow until then.
    while len(sizes) > 1 and sizes[0] == sizes[1]:
        del sizes[0]
    pace = steady_growth(sizes) or 0
    least = _EXPLAINED_TOTAL_BYTES if _holders(record, pace / 10) else _HOST_TOTAL_BYTES
    return pace if pace * len(sizes) * (1 - _reusable_share(record)) >= least else None


def _reusable_share(record: RankRecord) -> float:
    """Of its growth. Holes in the heap are filled again, unless what is kept makes ever more."""
    keeps_tensors = any(each.keeps_tensors for each in record.sampled.growing)
    if keeps_tensors or _holders(record, _LEAST_KEPT_BYTES) or not record.memory:
        return 0
    return record.memory.fragmented_share or 0


def _holders(record: RankRecord, least_bytes: float) -> list[GrowthRecord]:
    """Not a list of step times, which grows as well."""
    growing = record.sampled.growing
    return [each for each in growing if each.keeps_graph or each.bytes_per_step >= least_bytes]


def _leak(job: Job, worst: RankRecord, paces: dict[int, float], of_tensors: bool) -> Leak:
    memory = job.memory[worst.rank]
    capacity = memory.capacity_bytes if memory else None
    if of_tensors and worst.device != "cpu" and memory:
        shared, used = paces[worst.rank], memory.process_bytes or memory.peak_bytes or 0
    else:
        shared = sum(paces.get(r.rank, 0) for r in job.records if r.host == worst.host)
        used = host_bytes(job)[worst.host]
        capacity = capacity if worst.device == "cpu" else worst.host_capacity_bytes
    return Leak(
        ranks=list(paces),
        of_tensors=of_tensors,
        bytes_per_step=paces[worst.rank],
        shared_bytes_per_step=shared,
        free_bytes=capacity - used if capacity else None,
        step_ms=job.step_ms,
    )
