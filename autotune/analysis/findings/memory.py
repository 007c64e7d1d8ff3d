"""`memory_growth` and `memory_pressure`."""

from collections import Counter
from collections.abc import Iterator

from ...reports.summary import Finding, Memory
from ...reports.units import format_bytes
from ..job import Job
from ..memory import steady_growth
from .proposals import Proposal, propose
from .wording import on

# Tensor bytes are exact. A process's size also moves with its allocator, so it must grow more.
_TENSOR_LEAK_BYTES = 256 << 10
_HOST_LEAK_BYTES = 1 << 20
_HOST_LEAK_TOTAL_BYTES = 64 << 20
_NEARLY_FULL = 0.9


def find(job: Job) -> Iterator[Finding]:
    for finding in (_growth(job), _pressure(job)):
        if finding:
            yield finding


def _growth(job: Job) -> Finding | None:
    tensors, host = {}, {}
    for record in job.records:
        memory = job.memory[record.rank]
        sizes = [step.host_bytes for step in record.steps]
        pace = steady_growth(sizes)
        growth = (memory and memory.growth_bytes_per_step) or 0
        # On CPU, tensors are counted over a few traced steps only, so the timed ones must agree.
        known = [size for size in sizes if size is not None]
        agrees = record.device != "cpu" or not known or _rise(known) >= growth / 2
        if growth >= _TENSOR_LEAK_BYTES and agrees:
            tensors[record.rank] = growth
        elif pace and pace >= max(_HOST_LEAK_BYTES, _HOST_LEAK_TOTAL_BYTES / len(sizes)):
            host[record.rank] = pace
    leaks = tensors or host
    if not leaks:
        return None
    worst = max(leaks, key=leaks.__getitem__)
    memory, steps_left = job.memory[worst], None
    if memory and memory.capacity_bytes and (tensors or job.records[0].device == "cpu"):
        rate, used = leaks[worst], memory.process_bytes or memory.peak_bytes or 0
        if job.records[0].device == "cpu":
            node = next(record.host for record in job.records if record.rank == worst)
            rate = sum(leaks.get(r.rank, 0) for r in job.records if r.host == node)
            used = _host_bytes(job)[node]
        steps_left = max(0, round((memory.capacity_bytes - used) / rate))
    outlook = "" if steps_left is None else f", and will run out in about {steps_left:,} steps"
    return Finding(
        kind="memory_growth",
        severity="error",
        ranks=list(leaks),
        message=(
            f"{'Tensor' if tensors else 'Host'} memory grows by {format_bytes(leaks[worst])} "
            f"every step{on(job, leaks)}{outlook}."
        ),
        advice="Look for a list or a running total that keeps tensors, or their graphs, alive.",
        evidence={"bytes_per_step": leaks[worst], "steps_left": steps_left},
    )


def _rise(sizes: list[int]) -> float:
    return (sizes[-1] - sizes[0]) / max(len(sizes) - 1, 1)


def _host_bytes(job: Job) -> Counter[str]:
    used: Counter[str] = Counter()
    for record in job.records:
        used[record.host] += (record.memory and record.memory.host_peak_bytes) or 0
    return used


def _pressure(job: Job) -> Finding | None:
    hosts = _host_bytes(job)
    full: dict[int, tuple[float, Memory]] = {}
    retries = 0
    for record in job.records:
        memory = job.memory[record.rank]
        if not (record.memory and memory and memory.capacity_bytes):
            continue
        # What the allocator has reserved but not handed out is still free for tensors.
        outside = (memory.process_bytes or 0) - (memory.reserved_bytes or 0)
        on_device = (memory.peak_bytes or 0) + max(outside, 0)
        share = (
            hosts[record.host] if record.device == "cpu" else on_device
        ) / memory.capacity_bytes
        retries += record.memory.allocation_retries or 0
        if share >= _NEARLY_FULL or record.memory.allocation_retries:
            full[record.rank] = share, memory
    if not full:
        return None
    share, memory = max(full.values(), key=lambda each: each[0])
    retried = f", and the allocator had to empty its cache {retries} times" if retries else ""
    finding = Finding(
        kind="memory_pressure",
        severity="warning",
        ranks=list(full),
        message=(
            f"Memory peaks at {share:.0%} of {format_bytes(memory.capacity_bytes)}"
            f"{on(job, full)}{retried}."
        ),
        advice="A longer batch may not fit: use smaller micro-batches, or more devices.",
        evidence={"share_of_capacity": share, "allocation_retries": retries},
    )
    return propose(job, finding, *_relief(job, memory))


def _relief(job: Job, memory: Memory) -> Iterator[Proposal]:
    model = job.model
    replicas = len(model.replicas) if model and model.parallelism == "ddp" else 1
    optimizer = memory.optimizer_bytes or 0
    weights = (memory.parameter_bytes or 0) + (memory.gradient_bytes or 0)
    sharded = (optimizer + weights) * (1 - 1 / max(replicas, 1))
    if (memory.activation_bytes or 0) / 2 > sharded:
        advice = "Activations take the most: split each batch into smaller micro-batches."
        yield Proposal("accumulation_steps", 2 * job.micro_batches, advice)
    if sharded:
        advice = "Every rank holds the whole model and its optimizer state: shard them."
        yield Proposal("sharding", "zero1" if optimizer >= weights / 2 else "zero3", advice)
