"""`redundant_gradient_sync` and `communication_bound`: time in transfers, not in waiting."""

import statistics
from collections.abc import Iterator

from ...probes.records import GRADIENT_SYNC
from ...remedies.buckets import bucket_layout, time_left
from ...reports.summary import Finding
from ...reports.units import format_bytes, format_ms
from ..alignment import Piece
from ..job import Job
from ..link import BetterBuckets, better_buckets
from .backend import blocking_collective, blocking_ms, is_blocking, should_use_nccl, slow_backend
from .proposals import Proposal, propose
from .small_collectives import small_collectives
from .wording import of_a_step

_REDUNDANT_WORTH_REPORTING = 0.05
_BOUND = 0.25
_WORTH_REBUCKETING = 0.05
# All-reduces that keep more of their time with half the bytes are mostly latency.
_MOSTLY_LATENCY = 0.75
# On CPU, casting gradients and adding halves costs about as much as a link this fast.
_CPU_CAST_BYTES_PER_MS = 300_000


def find(job: Job) -> Iterator[Finding]:
    redundant = _redundant(job)
    if redundant:
        yield redundant
    deferred = redundant is not None
    mergeable, small = small_collectives(job)
    if mergeable:
        yield mergeable
    if should_use_nccl(job):
        yield slow_backend(job, _transfers_ms(job, small, deferred))
        return
    blocking = None if mergeable else blocking_collective(job)
    # Where overlap would leave the job bound by those same calls, their cause is the link.
    if blocking and job.share(blocking_ms(job) - (blocking.cost_ms or 0)) >= _BOUND:
        blocking = None
    if blocking:
        yield blocking
    if bound := _bound(job, _transfers_ms(job, small, deferred, overlapped=blocking is not None)):
        yield bound


def _is_redundant(piece: Piece) -> bool:
    return piece.label == GRADIENT_SYNC and not piece.last


def _redundant(job: Job) -> Finding | None:
    syncs = job.gradient_syncs
    # With several optimizers, each backward pass may feed an update of its own.
    if min(syncs, job.micro_batches) < 2 or (job.model and len(job.model.optimizers) > 1):
        return None
    cost_ms = job.cost_ms(lambda piece: None if _is_redundant(piece) else piece.own_ms)
    if job.share(cost_ms) < _REDUNDANT_WORTH_REPORTING:
        return None
    finding = Finding(
        kind="redundant_gradient_sync",
        severity="warning",
        ranks=job.ranks,
        cause="comm_transfer",
        cost_ms=cost_ms,
        predicted_speedup=job.speedup_from(cost_ms),
        message=(
            f"Gradients are all-reduced {syncs} times per update where once would do: "
            f"{of_a_step(job, cost_ms)}."
        ),
        advice="Run every micro-batch but the last, forward and backward, under `no_sync()`.",
        evidence={"syncs_per_update": syncs, "micro_batches": job.micro_batches},
    )
    return propose(job, finding, Proposal("defer_gradient_sync", True))


def _is_split(job: Job) -> bool:
    """Where nothing pairs up, as in one rank's trace, transfer cannot be told from waiting."""
    return any(piece.meeting for piece in job.pieces("comm"))


def _transfers_ms(job: Job, small: set[str], deferred: bool, overlapped: bool = False) -> float:
    """Without those that another finding has."""
    split = _is_split(job)

    def counts(piece: Piece) -> bool:
        if piece.phase != "comm" or (deferred and _is_redundant(piece)):
            return False
        if piece.label in small or (overlapped and is_blocking(job, piece)):
            return False
        return piece.meeting is not None or not split

    return job.cost_ms(lambda piece: 0.0 if counts(piece) else piece.own_ms)


def _bound(job: Job, cost_ms: float) -> Finding | None:
    if job.share(cost_ms) < _BOUND or job.records[0].world_size == 1:
        return None
    finding = Finding(
        kind="communication_bound",
        severity="warning",
        ranks=job.ranks,
        cause="comm_transfer",
        cost_ms=cost_ms,
        predicted_speedup=job.speedup_from(cost_ms),
        message=f"Transfers that compute does not hide take {of_a_step(job, cost_ms)}.",
        advice="Do more work per all-reduce with a larger batch, or use a faster link.",
    )
    if calls := job.collectives.get(job.ranks[0]):
        largest = max(calls, key=lambda call: call.exposed_ms or 0)
        finding.evidence = {
            "collective": largest.name,
            "bytes_per_step": largest.bytes,
            "bus_gb_per_s": largest.bus_gb_per_s,
        }
    if not _is_split(job):
        finding.message = (
            f"Communication that compute does not hide takes {of_a_step(job, cost_ms)}."
        )
        finding.advice = (
            "Part of it may be waiting for a late rank: that takes the traces of all ranks to see."
        )
        return finding
    better = better_buckets(job)
    if better and job.share(job.cost_ms(better.edit)) >= _WORTH_REBUCKETING:
        _propose_buckets(job, finding, better)
    if not (better and finding.config):
        _propose_compression(job, finding)
    # What rounds gradients is proposed only if the exact remedy leaves the job bound.
    elif cost_ms - job.cost_ms(better.edit) >= _BOUND * job.predict(better.edit):
        _propose_compression(job, finding, better)
    return finding


def _propose_buckets(job: Job, finding: Finding, better: BetterBuckets) -> None:
    advice = (
        f"On this link, buckets of {better.cap_mb:g} MiB should leave "
        f"{format_ms(job.cost_ms(better.edit))} less of it outside the backward pass."
    )
    speedup = job.speedup(better.edit)
    propose(job, finding, Proposal("bucket_cap_mb", better.cap_mb, advice, speedup))


def _propose_compression(job: Job, finding: Finding, better: BetterBuckets | None = None) -> None:
    """`better` are the buckets that the finding's config has so far."""
    model = job.model
    syncs = [piece.own_ms for piece in job.pieces("comm") if piece.label == GRADIENT_SYNC]
    if not (model and syncs) or model.parameter_dtype != "float32":
        return
    size, exposed_ms = sum(model.gradient_sizes_bytes), statistics.fmean(syncs)
    on_cpu = job.records[0].device == "cpu"
    if on_cpu and size > _CPU_CAST_BYTES_PER_MS * exposed_ms:
        return
    buckets, left = model.bucket_sizes_bytes, 1.0
    if better:
        buckets, left = bucket_layout(model.gradient_sizes_bytes, better.cap_mb), better.left
    kept = time_left(buckets or [size], 0.5, job.records[0].link)
    if kept > _MOSTLY_LATENCY:
        return
    hidden = sum(call.hidden_ms or 0 for call in job.collectives.get(job.ranks[0], []))
    hidden_ms = min(hidden, job.typical("backward")) / max(job.gradient_syncs, 1)

    def halved(piece: Piece) -> float:
        if piece.label != GRADIENT_SYNC:
            return piece.own_ms
        return max((piece.own_ms + hidden_ms) * kept - hidden_ms, 0.0) * left

    earlier = f"{finding.advice} " if finding.config else ""
    advice = (
        f"{earlier}Each all-reduce sends {format_bytes(size)} of gradients and holds the step up "
        f"for {format_ms(exposed_ms)}. Sending them as bf16 halves the bytes, and rounds them."
    )
    propose(job, finding, Proposal("gradient_compression", "bf16", advice, job.speedup(halved)))
