"""`small_collectives`: their number costs the time, and not their bytes."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ...probes.records import GRADIENT_SYNC
from ...reports.summary import Finding
from ...reports.units import format_bytes
from ..alignment import Piece
from ..imbalance import imbalance_of
from ..job import Job
from .wording import of_a_step

_MANY = 6
# Up to this size a collective takes hardly longer than an empty one.
_SMALL_BYTES = 256 << 10
_WORTH_REPORTING = 0.04
_NOT_THE_SCRIPTS = (GRADIENT_SYNC, "ddp_buffers", "wait", "send", "recv")


class _Site(NamedTuple):
    """One operation's calls from one line, if that is known, per step."""

    label: str
    calls: float
    bytes: float
    ms: float
    where: str | None = None


def small_collectives(job: Job) -> tuple[Finding | None, set[str]]:
    """With the labels of the spans that it explains, which `communication` then leaves out."""
    sites = _sites(job)
    labels, saved_ms = _merging(job, sites)
    if not labels:
        return None, labels
    # Each call makes the ranks wait for the latest. One that is always late would be so anyway.
    imbalance, cost_ms = imbalance_of(job), saved_ms
    if not (imbalance and imbalance.pattern == "persistent"):
        pieces = [piece for piece in job.pieces("comm") if piece.label in labels]
        cost_ms = max(sum(piece.ms for piece in pieces) / len(job.rows) / len(job.ranks), saved_ms)
    calls = sum(each.calls for each in sites)
    size = statistics.fmean([e.bytes / e.calls for e in sites], [e.calls for e in sites])
    top = sites[0]
    advice = "Stack the values into one tensor and send that once, or only every few steps."
    if job.model and job.model.parallelism == "none" and top.label == "all_reduce":
        advice = (
            "If they average gradients, wrap the model in DistributedDataParallel, which sends "
            f"them in a few buckets during the backward pass. Otherwise: {advice.lower()}"
        )
    elif top.label.endswith("barrier"):
        advice = "Remove them: the gradients' all-reduce keeps the ranks in step."
    each = f" of {format_bytes(size)} each" if size else ""
    at = f" at {top.where}" if top.where else ""
    finding = Finding(
        kind="small_collectives",
        severity="warning",
        ranks=job.ranks,
        cause="comm_transfer",
        cost_ms=cost_ms,
        predicted_speedup=job.speedup_from(saved_ms),
        message=(
            f"{calls:.0f} collectives a step{each}, mostly `{top.label}`{at}, "
            f"take {of_a_step(job, cost_ms)}."
        ),
        where=list(dict.fromkeys(site.where for site in sites if site.where)),
        advice=advice,
        evidence={"collective": top.label, "calls_per_step": calls, "bytes_per_call": size},
    )
    return finding, labels


def _merging(job: Job, sites: list[_Site]) -> tuple[set[str], float]:
    """Their labels, or none if merging them is not worth it, and what that would save."""
    labels = {each.label for each in sites} | {"wait"}
    if sum(each.calls for each in sites) < _MANY or job.records[0].world_size == 1:
        return set(), 0.0
    saved_ms = job.cost_ms(lambda p: None if _is_spare(p, labels) else p.own_ms)
    return (labels if job.share(saved_ms) >= _WORTH_REPORTING else set()), saved_ms


def _is_spare(piece: Piece, labels: set[str]) -> bool:
    return piece.phase == "comm" and piece.label in labels and not piece.last


def _sites(job: Job) -> list[_Site]:
    """Of the operations whose calls are small on average. The costliest first."""
    sites = [each for each in _all_sites(job) if each.label not in _NOT_THE_SCRIPTS]

    def is_small(label: str) -> bool:
        own = [each for each in sites if each.label == label]
        return sum(each.bytes for each in own) <= _SMALL_BYTES * sum(each.calls for each in own)

    return sorted((each for each in sites if is_small(each.label)), key=lambda each: -each.ms)


def _all_sites(job: Job) -> Iterator[_Site]:
    """Without sampled steps, as in a search, the calls are the timers' and have no lines."""
    record, steps = job.lines.record, len(job.rows)
    if record.sampled.steps:
        for each in record.sampled.lines:
            if each.phase == "comm":
                yield _Site(each.label, each.calls, each.bytes, each.ms, each.place.where)
        return
    pieces = [piece for piece in job.pieces("comm") if piece.rank == record.rank]
    for label, size in record.collective_bytes.items():
        if times := [piece.ms for piece in pieces if piece.label == label]:
            calls = len(times) / steps
            yield _Site(label, calls, calls * size, sum(times) / steps)
