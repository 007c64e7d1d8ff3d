"""What the report's views show beyond the means: single steps, operators, memory over a step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..reports.rank_outline import telling_ranks
from ..reports.summary import Lane, MemoryCurve, Operator, Part, Summary, Timeline
from .alignment import Row, part_of
from .job import Job
from .traces.model import Cost

MAX_LANES = 16
MAX_OPERATORS = 20
# The slowest step is worth a timeline of its own from this multiple of the median one.
_OUTLIER = 1.25


def add_closeups(summary: Summary, job: Job) -> None:
    ranks = [rank.rank for rank in telling_ranks(summary, MAX_LANES)]
    by_time = sorted(range(len(job.rows)), key=lambda step: job.rows[step].ms)
    median, slowest = by_time[(len(by_time) - 1) // 2], by_time[-1]
    steps = (
        [median] if job.rows[slowest].ms <= _OUTLIER * job.rows[median].ms else [median, slowest]
    )
    summary.timelines = [_timeline(step, job.rows[step], ranks) for step in steps]
    summary.operators = _costliest({rank: trace.operators for rank, trace in job.traces.items()})
    summary.kernels = _costliest({rank: trace.kernels for rank, trace in job.traces.items()})
    summary.memory_curve = _memory_curve(job)


def _timeline(step: int, row: Row, ranks: list[int]) -> Timeline:
    """The ranks have no common clock, but they leave a collective together."""
    shared = [
        piece.meeting
        for piece in row.pieces[ranks[0]]
        if piece.meeting and len(piece.meeting.pieces) == len(row.pieces) > 1
    ]
    anchor = max(shared, key=lambda meeting: sum(p.ms for p in meeting.pieces), default=None)
    left_at_ms = dict.fromkeys(ranks, 0.0)
    stretches: dict[int, list[tuple[Part, float]]] = {rank: [] for rank in ranks}
    for rank, own in stretches.items():
        for piece in row.pieces[rank]:
            own += [("comm_wait", piece.ms - piece.own_ms), (piece.part, piece.own_ms)]
            if anchor and piece.meeting is anchor:
                left_at_ms[rank] = sum(ms for _, ms in own)
    latest_ms = max(left_at_ms.values())
    lanes = [
        Lane(rank=rank, start_ms=round(latest_ms - left_at_ms[rank], 3), parts_ms=_joined(own))
        for rank, own in stretches.items()
    ]
    return Timeline(step=step, aligned=anchor is not None, lanes=lanes)


def _joined(stretches: Iterable[tuple[Part, float]]) -> list[tuple[Part, float]]:
    joined: list[tuple[Part, float]] = []
    for part, ms in stretches:
        if joined and joined[-1][0] == part:
            joined[-1] = part, joined[-1][1] + ms
        elif ms > 0:
            joined.append((part, ms))
    return [(part, round(ms, 3)) for part, ms in joined]


def _costliest(by_rank: Mapping[int, Mapping[str, Cost]]) -> list[Operator]:
    found: defaultdict[str, dict[int, Cost]] = defaultdict(dict)
    for rank, costs in by_rank.items():
        for name, cost in costs.items():
            found[name][rank] = cost
    operators = []
    for name, ranks in found.items():
        most_ms, rank = max((cost.ms, rank) for rank, cost in ranks.items())
        operators.append(
            Operator(
                name=name,
                calls=sum(cost.calls for cost in ranks.values()) / len(by_rank),
                ms=sum(cost.ms for cost in ranks.values()) / len(by_rank),
                most_ms=most_ms,
                most_on_rank=rank,
            )
        )
    return sorted(operators, key=lambda operator: -operator.ms)[:MAX_OPERATORS]


def _memory_curve(job: Job) -> MemoryCurve | None:
    """That of the rank with the highest peak."""
    peaks = {rank: memory.peak_bytes or 0 for rank, memory in job.memory.items() if memory}
    for record in sorted(job.records, key=lambda record: -peaks.get(record.rank, 0)):
        trace, measured = job.traces.get(record.rank), record.memory
        if not (trace and trace.memory_levels and measured):
            continue
        levels = trace.memory_levels
        base = 0 if trace.device_use else measured.census_bytes
        if base is None:
            continue
        rest = [base + size for size in levels.total]
        sizes: dict[str, list[int]] = {}
        for name, claims in {
            "parameters": [measured.parameter_bytes or 0] * len(rest),
            "optimizer": [measured.optimizer_bytes or 0] * len(rest),
            "gradients": levels.from_backward,
            "activations": levels.from_forward,
        }.items():
            sizes[name] = [max(0, min(pair)) for pair in zip(claims, rest, strict=True)]
            rest = [left - size for left, size in zip(rest, sizes[name], strict=True)]
        sizes["other"] = rest
        return MemoryCurve(
            rank=record.rank,
            times_ms=[round(ms, 3) for ms in levels.times_ms],
            bytes={name: series for name, series in sizes.items() if any(series)},
            parts_ms=_joined((part_of(phase), ms) for phase, ms in levels.phases),
        )
    return None
