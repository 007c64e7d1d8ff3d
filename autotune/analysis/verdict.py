"""The verdict, what was checked of a job with no finding, and what could not be observed."""

import statistics
from collections.abc import Iterator, Sequence

from ..reports.summary import Finding, Part, RankSummary
from ..reports.units import format_count, format_ms
from .findings.idle_device import idle_with_work_queued
from .findings.pauses import saves
from .findings.settings import core_wait_share
from .inference import inference_remark
from .job import Job
from .traced_comms import needs_trace

_LARGE = 0.2
_WORTH_NAMING = 0.02
_FEW_STEPS, _STEPS_TO_SEE_A_TREND = 5, 18
_MODULES_NAMED = 3
_COMPUTE: tuple[Part, ...] = ("forward", "backward", "optimizer")
_NOT_COMPUTE: dict[str, tuple[Part, ...]] = {
    "exposed communication": ("comm_transfer", "comm_wait"),
    "waiting for data": ("data",),
    "saving checkpoints": ("checkpoint",),
    "garbage collection": ("gc",),
    "other code": ("other",),
}


def verdict_on(job: Job, ranks: Sequence[RankSummary], findings: Sequence[Finding]) -> str:
    remark = inference_remark(job)
    sentences = (findings[0].message, remark) if findings else (remark, _doubt(job, ranks))
    if any(sentences):
        return " ".join(filter(None, sentences))
    computing, step = _share(job, *_COMPUTE), format_ms(job.step_ms)
    return f"No bottleneck found: {computing:.0%} of each {step} step is the model's own compute."


def _doubt(job: Job, ranks: Sequence[RankSummary]) -> str | None:
    """Why a job with no finding cannot be called healthy."""
    if queued := idle_with_work_queued(job):
        return queued
    step = f"each {format_ms(job.step_ms)} step"
    worst = max(ranks, key=lambda rank: rank.budget_ms["other"] or 0)
    other = job.share(worst.budget_ms["other"] or 0)
    transfer, wait = _share(job, "comm_transfer"), _share(job, "comm_wait")
    if other >= max(_LARGE, transfer + wait):
        line = job.lines.costliest("other") if job.lines.record.rank == worst.rank else None
        where = f", most of all at {line.where}" if line else ""
        return f"{other:.0%} of {step} is spent outside the model, optimizer and loader{where}."
    if transfer + wait >= _LARGE:
        return (
            f"{transfer + wait:.0%} of {step} is exposed communication: {transfer:.0%} is "
            f"transfer, and {wait:.0%} is waiting for a later rank."
        )
    computing = _share(job, *_COMPUTE)
    if 1 - computing >= _LARGE:
        shares = sorted((_share(job, *parts), name) for name, parts in _NOT_COMPUTE.items())
        named = [f"{name} {share:.0%}" for share, name in shares[::-1] if share >= _WORTH_NAMING]
        return f"{1 - computing:.0%} of {step} is not the model's compute: {', '.join(named)}."
    on_gpu = job.records[0].device.startswith("cuda")
    if on_gpu and not any(trace.device_use for trace in job.traces.values()):
        return f"Nothing stands out in {step}, but no kernel was traced, so the GPU may be idling."
    if needs_trace(job.records[0]) and not job.traces:
        return f"Nothing stands out in {step}, but without a trace its communication is not known."
    if (waiting := max(core_wait_share(job, record) for record in job.records)) >= _LARGE:
        return (
            f"Training waits for a core in {waiting:.0%} of {step}: other programs are using them."
        )
    if not (job.imported or job.lines.of("forward", "backward")):
        return f"{computing:.0%} of {step} is the model's own compute, which was not looked into."
    return None


def checks_on(job: Job) -> Iterator[str]:
    """For a job with no finding: what was looked at, where its compute goes, and what was not."""
    shares = (f"{name} {_share(job, *parts):.0%}" for name, parts in _NOT_COMPUTE.items())
    yield f"Of a step: {', '.join(shares)}."
    sampled = job.lines.record.sampled
    faults = {
        "leaks": len(job.rows) >= _STEPS_TO_SEE_A_TREND,
        "slowing steps": len(job.rows) >= _STEPS_TO_SEE_A_TREND,
        "late ranks": len(job.ranks) > 1,
        "duplicate data": len(job.ranks) > 1 and job.records[0].loaders,
        "costly lines": sampled.lines,
        "padding": sampled.tokens,
        "wasted gradients": sampled.steps,
        "debugging aids": sampled.steps,
    }
    if looked_for := [name for name, seen in faults.items() if seen]:
        yield f"Checked for {', '.join(looked_for)}."
    optimizer = _share(job, "optimizer")
    if modules := job.lines.modules()[:_MODULES_NAMED]:
        costs = (
            f"{f'`{each.name}`' if each.name else 'code outside any module'} "
            f"{job.share(each.forward_ms + each.backward_ms):.0%}"
            for each in modules
        )
        yield f"The compute goes to {', '.join(costs)}, and the optimizer {optimizer:.0%}."
    kinds = {each.kind for each in job.interruptions}
    restarts = any(step.restarts for row in job.all_rows for step in row.steps.values())
    events = {
        "a save": saves(job),
        "an evaluation": "evaluation" in kinds,
        "an epoch's end": restarts,
    }
    if unseen := [name for name, seen in events.items() if not seen]:
        yield f"Not seen in these {format_count(len(job.all_rows), 'step')}: {', '.join(unseen)}."


def _share(job: Job, *parts: Part) -> float:
    """On the average rank."""
    budgets = job.budgets.values()
    return job.share(statistics.fmean(sum(each[part] for part in parts) for each in budgets))


def notes_on(job: Job) -> Iterator[str]:
    for record in job.records:
        yield from record.notes
    if job.imported:
        return
    first, steps = job.records[0], len(job.all_rows)
    if len(job.ranks) < first.world_size:
        yield f"Only {len(job.ranks)} of {first.world_size} ranks left a record."
    if any(record.cut_short for record in job.records):
        rough = " Take the figures as rough." if steps < _FEW_STEPS else ""
        yield (
            f"The script ended after {format_count(first.updates, 'update')}, "
            f"so only {format_count(steps, 'step')} could be timed.{rough}"
        )
    if not job.traces:
        yield "No step was traced, so hidden communication and CPU tensor memory are not known."
    if not any(record.loaders for record in job.records):
        yield "No DataLoader was seen, so any time spent loading data is part of `other`."
    if needs_trace(first):
        yield (
            "Communication inside forward and backward is taken from the traced steps."
            if job.traces
            else "Without a trace, communication inside forward and backward counts as compute."
        )
    if first.device.partition(":")[0] not in ("cpu", "cuda"):
        yield f"Times are the host's: we have no clock for {first.device}, which may lag behind it."
    if len(saved := saves(job)) == 1:
        yield (
            f"One checkpoint was saved while timing, in {format_ms(max(p.ms for p in saved[0]))}. "
            "Use more --steps to see what saving costs in the long run."
        )
