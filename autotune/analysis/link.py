"""The job's link: what it is, what it can do, and what the job gets out of it."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..probes.records import GRADIENT_SYNC, LinkTiming
from ..remedies.buckets import all_reduce_ms, best_cap, exposed_ms
from ..reports.summary import Link, LinkPoint, Network
from .alignment import Piece
from .collectives import bus_factor
from .job import Job

# A smaller gain is within the error of the prediction.
_NOTABLE = 0.02


class BetterBuckets(NamedTuple):
    cap_mb: float
    # The share of each exposed all-reduce that it leaves.
    left: float

    def edit(self, piece: Piece) -> float:
        return piece.own_ms * (self.left if piece.label == GRADIENT_SYNC else 1.0)


def network_of(job: Job) -> Network | None:
    known = [record.network for record in job.records if record.network]
    if not known:
        return None
    speeds = {
        name: min(each.interfaces_mbit[name] for each in known)
        for name in known[0].interfaces_mbit
        if all(name in each.interfaces_mbit for each in known)
    }
    return Network(
        backend=known[0].backend,
        hosts=len({record.host for record in job.records}),
        infiniband=all(each.infiniband for each in known),
        interfaces=sorted(speeds, key=lambda name: (-speeds[name], name)),
        variables=known[0].variables,
    )


def link_of(job: Job) -> Link | None:
    record = job.records[0]
    if not (record.link and record.network):
        return None
    size = len(record.network.ranks)

    def gb_per_s(moved: float, ms: float) -> float:
        return moved * bus_factor("all_reduce", size) / ms / 1e6

    points = [
        LinkPoint(bytes=each.bytes, ms=each.ms, bus_gb_per_s=gb_per_s(each.bytes, each.ms))
        for each in record.link
    ]
    link = Link(group_size=size, points=points, peak_bus_gb_per_s=_peak(points))
    own = [
        each
        for each in job.collectives.get(record.rank, [])
        # Unless its ranks pair up, a collective's time includes waiting.
        if (each.name, each.group_size) == ("all_reduce", size) and each.total_transfer_ms
    ]
    if (largest := max(own, key=lambda each: each.bytes or 0, default=None)) and largest.bytes:
        idle_ms = sum(each.count * all_reduce_ms(record.link, each.bytes) for each in largest.sizes)
        link.achieved_bus_gb_per_s = largest.bus_gb_per_s
        link.possible_bus_gb_per_s = gb_per_s(largest.bytes, idle_ms)
    if better := better_buckets(job):
        link.bucket_cap_mb, link.bucket_gain_ms = better.cap_mb, job.cost_ms(better.edit)
    return link


def better_buckets(job: Job) -> BetterBuckets | None:
    record, model = job.records[0], job.model
    syncs = [piece.own_ms for piece in job.pieces("comm") if piece.label == GRADIENT_SYNC]
    # A hook sends other bytes than the buckets hold, and several models have several passes.
    if not (model and syncs and record.link) or model.comm_hook or len(model.optimizers) > 1:
        return None
    if not model.bucket_sizes_bytes or sum(model.bucket_sizes_bytes) != sum(
        model.gradient_sizes_bytes
    ):
        return None
    timings: Sequence[LinkTiming] = record.link
    backward_ms, shares = job.typical("backward") / job.micro_batches, _shares_cores(job)
    own_ms = exposed_ms(model.bucket_sizes_bytes, timings, backward_ms, shares)
    cap, best_ms = best_cap(model.gradient_sizes_bytes, timings, backward_ms, shares)
    # The lesser of two promises: the predicted milliseconds, and that share of the measured ones.
    better = BetterBuckets(cap, 1 - (own_ms - best_ms) / max(own_ms, statistics.fmean(syncs)))
    return better if job.share(job.cost_ms(better.edit)) >= _NOTABLE else None


def _peak(points: Sequence[LinkPoint]) -> float:
    """Of the two largest messages: a link that is rate-limited lets a short burst through."""
    return max(point.bus_gb_per_s for point in points[-2:])


def _shares_cores(job: Job) -> bool:
    record = job.records[0]
    neighbours = Counter(each.host for each in job.records)[record.host]
    return record.device == "cpu" and (record.cpus or 0) < neighbours * ((record.threads or 1) + 1)
