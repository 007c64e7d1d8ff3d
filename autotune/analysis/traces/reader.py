"""One trace file to one `Trace`."""

import statistics
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

from msgspec.structs import replace

from ...probes.records import RankRecord
from ...reports.summary import TraceTotals
from . import comms, memory
from .decode import TraceError
from .device import device_use, read_device
from .events import Events, covered, read_events, starts
from .host import Host, blocked, computing, read_host
from .intervals import Intervals
from .memory_levels import memory_levels
from .model import UNKNOWN_GROUP, DeviceUse, Trace
from .names import Work
from .operators import kernel_costs, operator_costs
from .steps import build_steps, calls_by_step

MAX_WORLD_SIZE = 1 << 20
_WORTH_A_NOTE = 0.1


def read_trace(path: Path, processes: int = 1) -> Trace:
    """Read a `.json` or `.json.gz` trace, or raise a `TraceError` that says why not.

    With several `processes` a large file is read by forks, so the caller must have no threads.
    """
    events = read_events(path, processes)
    record = _identity(path, events)
    host = read_host(events)
    record.notes += host.notes
    device = read_device(events, record.notes)

    if device:
        launched = device.launched[device.work["kind"] == Work.COMM]
        compute = device.running(Work.KERNEL)
        comm = device.running(Work.COMM) | events.marked("gloo")
        exposed = comm - compute
    else:
        launched = starts([])
        compute = computing(events, host)
        comm = covered(events.marks["gloo"])
        exposed = blocked(events, host, compute, events.marks["gloo"])
    record.groups = comms.read_groups(events)
    calls = comms.read_calls(events, launched, record.groups)
    comms.share_time(calls, exposed)
    by_step = calls_by_step(host, calls)
    record.steps = build_steps(host, device, by_step, exposed)
    record.updates = len(record.steps)
    if not sum(step.ms for step in record.steps) > 0:
        raise TraceError(path, "damaged: its steps take no time")

    # Without the device's activity, the time that NCCL took was not observed.
    comm_seen = device is not None or not events.marks["nccl"]
    totals = TraceTotals(
        compute_ms=compute.length,
        comm_ms=comm.length if comm_seen else None,
        comm_exposed_ms=min(exposed.length, comm.length) if comm_seen else None,
        steps=len(record.steps),
        file=str(path),
    )
    ranked = events.header.distributed.rank is not None
    trace = Trace(record, totals, host.step_numbers, by_step, ranked, bool(events.marks["step"]))
    if device:
        found = next((entry for entry in events.header.devices if entry.id == device.index), None)
        record.device, record.device_name = f"cuda:{device.index}", found.name if found else None
        usual = host.usual_steps()
        training = replace(host, steps=host.steps[usual])
        use = trace.device_use = device_use(events, training, device, comm)
        step_ms = statistics.fmean(step.ms for step in compress(record.steps, usual))
        totals.device_idle_share = min(1.0, use.all_idle_ms / step_ms)
        record.notes += _idle_notes(use, step_ms)
        memory.add_device_memory(trace, events, host, found.memory_bytes if found else None)
        trace.kernels = kernel_costs(events, host, device)
    memory.add_cpu_deltas(trace, events, host)
    trace.memory_levels = memory_levels(events, host, device is not None)
    trace.operators = operator_costs(events, host)
    _add_compilations(record, events, host)
    if not comm_seen:
        record.notes.append("The profiler did not record the GPU, so NCCL's time is not observed.")
    if any(call.group == UNKNOWN_GROUP for step in by_step for call in step):
        record.notes.append(
            "The trace does not say on which process group each collective ran, "
            "so their time is not split into transfer and waiting."
        )
    return trace


def _idle_notes(use: DeviceUse, step_ms: float) -> Iterator[str]:
    if use.lead_in_ms >= _WORTH_A_NOTE * step_ms:
        yield (
            "Much of the trace lies before its first kernel or after its last. That time is in "
            "the budget, but no finding counts it, since it may be start-up or shutdown."
        )
    if use.queued_idle_ms >= _WORTH_A_NOTE * step_ms:
        yield (
            "The GPU is often idle with its next work already launched. It then waits for another "
            "stream or process, or runs work that the profiler missed, such as a CUDA graph's. "
            "No finding blames the host for that time."
        )


def _identity(path: Path, events: Events) -> RankRecord:
    info = events.header.distributed
    rank = info.rank or 0
    world_size = info.world_size or rank + 1
    if not 0 <= rank < world_size <= MAX_WORLD_SIZE:
        raise TraceError(path, f"damaged: it claims to be rank {rank} of {world_size}")
    return RankRecord(
        rank=rank,
        world_size=world_size,
        host=events.header.host_name or "",
        device="cpu",
        backend=info.backend,
        trace=str(path),
    )


def _add_compilations(record: RankRecord, events: Events, host: Host) -> None:
    compiling = events.marked("compile") & Intervals.union(host.steps.start, host.steps.end)
    record.compilations, record.compile_ms = len(compiling), compiling.length
