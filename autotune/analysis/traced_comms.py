"""Adds to the timed steps the communication that only a trace can see.

FSDP and tensor parallelism wait for their collectives in the middle of `forward` and `backward`,
where no timer of ours is.
"""

import dataclasses
import statistics
from collections.abc import Sequence

from ..probes.records import RankRecord, Span, Step
from .traces import Trace

LABEL = "traced"
_COMPUTE = ("forward", "backward")
# The most that the profiler is taken to slow compute down.
_PROFILER_SLOWDOWN = 2.0


def needs_trace(record: RankRecord) -> bool:
    # On CPU, FSDP's collectives hold up the training thread, where the timers see them.
    model = record.model
    return model is not None and (
        model.tensor_parallel
        or model.parallelism == "tensor"
        or (model.parallelism == "fsdp" and record.device != "cpu")
    )


def with_traced_comms(record: RankRecord, trace: Trace | None) -> RankRecord:
    if not (needs_trace(record) and trace and trace.record.steps and record.steps):
        return record
    traced = trace.record.steps
    unseen_ms = _mean_ms(traced, "comm") - _mean_ms(record.steps, "comm")
    # Ranks may wait far longer under the profiler. What they computed there bounds the cut.
    room_ms = _mean_ms(record.steps, *_COMPUTE) - _mean_ms(traced, *_COMPUTE) / _PROFILER_SLOWDOWN
    unseen_ms = max(0.0, min(unseen_ms, room_ms))
    return dataclasses.replace(
        record,
        steps=[_carved(step, unseen_ms) for step in record.steps],
        groups={**record.groups, LABEL: list(range(record.world_size))},
    )


def _mean_ms(steps: Sequence[Step], *phases: str) -> float:
    return statistics.fmean(sum(s.ms for s in step.spans if s.phase in phases) for step in steps)


def _carved(step: Step, comm_ms: float) -> Step:
    computing = [i for i, span in enumerate(step.spans) if span.phase in _COMPUTE]
    compute_ms = sum(step.spans[index].ms for index in computing)
    if not compute_ms:
        return step
    comm_ms = min(comm_ms, compute_ms)
    spans = list(step.spans)
    for index in computing:
        span = spans[index]
        field = "host_ms" if span.device_ms is None else "device_ms"
        spans[index] = dataclasses.replace(span, **{field: span.ms * (1 - comm_ms / compute_ms)})  # type: ignore[arg-type]
    on_device = spans[computing[-1]].device_ms is not None
    host_ms, device_ms = (0.0, comm_ms) if on_device else (comm_ms, None)
    spans.insert(computing[-1] + 1, Span("comm", host_ms, device_ms, LABEL, LABEL))
    return dataclasses.replace(step, spans=spans)
