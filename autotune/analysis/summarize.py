"""Turns the ranks' records and traces into `summary.json`."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import msgspec

from ..probes.records import RankRecord
from ..reports.summary import PARTS, Environment, Part, RankSummary, Refusal, Setup, Spread, Summary
from .closeups import add_closeups
from .findings import diagnose
from .imbalance import imbalance_of
from .job import Job
from .link import link_of, network_of
from .loaders import describe_loaders
from .peaks import mfu, peak_tflops
from .shared_batches import give_the_model_the_same, sharing_samples, slice_each_batch
from .traces import Trace
from .verdict import checks_on, notes_on, verdict_on


def summarize(
    records: Sequence[RankRecord],
    traces: Mapping[int, Trace],
    environment: Environment,
    notes: Sequence[str] = (),
    refusals: Sequence[Refusal] = (),
) -> Summary:
    """No finding proposes a value that is among `refusals`."""
    job = Job(records, traces, refusals)
    first = job.records[0]
    findings = diagnose(job)
    ranks = [_rank(job, record) for record in job.records]
    global_batch = _global_batch(job)
    compiling_ms = [r.startup_compile_ms for r in job.records if r.startup_compile_ms is not None]
    known = {
        name: getattr(first, name)
        for name in ("torch", "backend", "device_name", "cpus", "threads")
        if getattr(environment, name) is None
    }
    known |= {"frameworks": first.frameworks, "custom_trainer_loss": first.custom_trainer_loss}
    summary = Summary(
        verdict=verdict_on(job, ranks, findings),
        world_size=first.world_size,
        steps=len(job.all_rows),
        warmup_steps=None if job.imported else first.warmup_steps,
        step_ms=job.step_ms,
        end_to_end_step_ms=statistics.fmean(row.ms for row in job.all_rows),
        compile_ms=max(compiling_ms, default=None),
        global_batch=global_batch,
        samples_per_s=global_batch * 1e3 / job.step_ms if global_batch else None,
        environment=msgspec.structs.replace(environment, **known),
        setup=_setup(job),
        network=network_of(job),
        link=link_of(job),
        ranks=ranks,
        imbalance=imbalance_of(job),
        interruptions=job.interruptions,
        findings=findings,
        notes=list(dict.fromkeys([*notes, *notes_on(job)])),
    )
    add_closeups(summary, job)
    _add_lines(summary, job)
    summary.checked = [] if findings or job.imported else list(checks_on(job))
    return summary


def _add_lines(summary: Summary, job: Job) -> None:
    table, record = job.lines, job.lines.record
    summary.hot_spots, summary.loading = table.hot_spots(), table.loading()
    summary.modules = table.modules()
    summary.hot_spots_rank = record.rank if table.charges else None
    summary.flops_per_step = sum(table.flops.values()) or None
    summary.peak_tflops = peak_tflops(record.device_name, table.flops, record.tf32)
    summary.mfu = mfu(summary.flops_per_step, job.step_ms, summary.peak_tflops)
    # Tokens are counted as they go into the model, so only slices taken inside it count twice.
    ranks = _ranks_with_samples_of_their_own(
        job, lambda group: slice_each_batch(group) and give_the_model_the_same(group)
    )
    counts = [r.sampled.tokens for r in job.records if r.rank in ranks and r.sampled.tokens]
    if counts:
        real = sum(each.real for each in counts)
        summary.tokens_per_s = real * 1e3 / job.step_ms
        summary.padding_share = 1 - real / sum(each.padded for each in counts)


def _rank(job: Job, record: RankRecord) -> RankSummary:
    rank, trace = record.rank, job.traces.get(record.rank)
    budget, observed = job.budgets[rank], _observed(job, record)
    series = {"step": [sum(row.budgets[rank].values()) for row in job.rows]}
    series.update({part: job.series(rank, part) for part in PARTS if part in observed})
    collectives = job.collectives.get(rank, [])
    exposed_ms = budget["comm_transfer"] + budget["comm_wait"]
    # The exposed time comes from the timers, and only the hidden time from the slower trace.
    hidden_ms = sum(each.hidden_ms or 0 for each in collectives)
    return RankSummary(
        rank=rank,
        host=record.host or None,
        device=record.device,
        device_uuid=record.device_uuid,
        step_ms=sum(budget.values()),
        budget_ms={part: budget[part] if part in observed else None for part in PARTS},
        spread_ms={name: _spread(values) for name, values in series.items()},
        series_ms={name: [round(ms, 3) for ms in values] for name, values in series.items()},
        host_ms=_host_ms(job, rank),
        comm_total_ms=exposed_ms + hidden_ms if trace or record.world_size == 1 else None,
        collectives=collectives,
        loaders=describe_loaders(job, record),
        memory=job.memory[rank],
        trace=trace.totals if trace else None,
    )


def _observed(job: Job, record: RankRecord) -> set[Part]:
    pieces = [piece for row in job.all_rows for piece in row.pieces[record.rank]]
    observed: set[Part] = {"comm_transfer", "other", *(piece.part for piece in pieces)}
    if not job.imported:
        observed |= {"checkpoint", "gc"}
    if any(piece.meeting for piece in pieces) or all(piece.phase != "comm" for piece in pieces):
        observed.add("comm_wait")
    return observed


def _spread(values: Sequence[float]) -> Spread:
    ordered = sorted(values)
    return Spread(
        median=statistics.median(ordered), p95=ordered[math.ceil(0.95 * len(ordered)) - 1]
    )


def _host_ms(job: Job, rank: int) -> dict[str, float] | None:
    spans = [span for row in job.rows for span in row.steps[rank].spans]
    if all(span.device_ms is None for span in spans):
        return None
    host: defaultdict[str, float] = defaultdict(float)
    for span in spans:
        host["forward" if span.phase == "inference" else span.phase] += span.host_ms / len(job.rows)
    return dict(host)


def _ranks_with_samples_of_their_own(
    job: Job, counts_once: Callable[[Sequence[RankRecord]], bool]
) -> list[int]:
    """None at all where that is not known. `counts_once` judges ranks that load the same."""
    if len(job.ranks) < job.records[0].world_size:
        return []
    if job.model and (job.model.tensor_parallel or job.model.parallelism == "tensor"):
        # Ranks that split one model share their samples, which only their loaders can show.
        fed = [[each.content_digests for each in r.loaders if each.trains] for r in job.records]
        if not all(fed):
            return []
        return list(dict(zip(map(repr, fed), job.ranks, strict=True)).values())
    repeats = {
        r.rank for group in sharing_samples(job.records) if counts_once(group) for r in group[1:]
    }
    return [rank for rank in job.ranks if rank not in repeats]


def _global_batch(job: Job) -> int | None:
    # A search rejects a trial with another global batch, and a trial may not see the slices.
    ranks = _ranks_with_samples_of_their_own(
        job, lambda group: group[0].thorough and slice_each_batch(group)
    )
    totals = [sum(row.steps[rank].samples or 0 for rank in ranks) for row in job.rows]
    return statistics.median_high(totals) or None


def _setup(job: Job) -> Setup | None:
    if job.model is None:
        return None
    counted = {"micro_batches": job.micro_batches, "gradient_syncs": job.gradient_syncs}
    return msgspec.convert({**dataclasses.asdict(job.model), **counted}, Setup)
