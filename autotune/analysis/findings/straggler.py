"""`straggler`: the other ranks wait for one that is late, always or by turns."""

import statistics
from collections.abc import Iterator

from ...reports.summary import Finding, Part
from ...reports.units import format_ms, format_ranks
from ..imbalance import (
    PER_SAMPLE,
    Norm,
    by_speed,
    evened,
    excess_ms,
    has_samples_to_move,
    late_shares,
    levelled,
    most_are_late,
    most_uneven,
)
from ..job import Job
from ..replay import Edit
from . import dataloader
from .dataloader import Remedy
from .proposals import Proposal, propose
from .wording import capitalised, of_a_step

_WORTH_REPORTING = 0.10
# Ranks never take quite the same time, so lateness by turns must be larger to mean something.
_WORTH_REPORTING_BY_TURNS = 0.12
_STEPS_TO_SEE_TURNS = 8
# Balancing that wins back less of the cost than this is no remedy.
_WORTH_TRYING = 0.25
_HABIT_STEPS, _HABIT_SHARE = 4, 0.25
# Saving and garbage collection have findings of their own.
_COMPUTING: tuple[Part, ...] = ("forward", "backward", "optimizer", "other")

_DOING: dict[Part, str] = {
    "data": "loading data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer step",
    "other": "in the script's own code between phases",
}
_SLOW_DEVICE = (
    "Look for a device that is slower, throttled or shared, or for larger samples on a late rank."
)

_Evidence = dict[str, float | str | None]


def find(job: Job) -> Iterator[Finding]:
    if len(job.ranks) < 2:
        return
    parts = _COMPUTING if dataloader.stalls_everywhere(job) else ("data", *_COMPUTING)
    finding = _persistent(job, parts, statistics.median_low)
    if finding is None and (finding := _by_turns(job, parts)) and most_are_late(job, parts):
        finding = _persistent(job, parts, min) or finding
    if finding:
        yield finding


def _persistent(job: Job, parts: tuple[Part, ...], norm: Norm) -> Finding | None:
    excess = excess_ms(job, parts, norm)
    totals = {rank: sum(by_part.values()) for rank, by_part in excess.items()}
    worst = max(totals.values())
    if job.share(worst) < _WORTH_REPORTING:
        return None
    shares = late_shares(job, parts, norm)
    # A few long hiccups raise a rank's mean too. A straggler is late more often than all others.
    latest = excess[max(totals, key=totals.__getitem__)]
    cause = max(parts, key=latest.__getitem__)
    ranks = [rank for rank, by_part in excess.items() if by_part[cause] >= latest[cause] / 2]
    others = [share for rank, share in shares.items() if rank not in ranks]
    late_share = statistics.fmean(shares[rank] for rank in ranks)
    late_steps = late_share * len(job.rows)
    if late_share <= 3 * max(others, default=0) or late_steps < min(3, len(job.rows)):
        return None
    cost_ms = job.cost_ms(levelled(job, {rank: excess[rank] for rank in ranks}))
    if job.share(cost_ms) < _WORTH_REPORTING:
        return None
    extra_ms = statistics.fmean(excess[rank][cause] for rank in ranks)
    fix = Remedy(_SLOW_DEVICE, job.speedup_from(cost_ms))
    if cause == "data":
        fix = dataloader.remedy(job, ranks, cost_ms)
    elif cause == "other":
        fix.advice = "Look at what the script does on that rank alone, such as logging."
    elif cause in PER_SAMPLE and has_samples_to_move(job):
        advice = f"{_SLOW_DEVICE} Until then, a late rank can be given fewer samples of each batch."
        fix.proposals = _balanced(job, "speed", advice, by_speed(job), cost_ms)
    one = len(ranks) == 1
    message = (
        f"{capitalised(format_ranks(ranks))} {'spends' if one else 'spend'} "
        f"{format_ms(extra_ms)} longer {_DOING[cause]}"
        f" than the others, which wait for {'it' if one else 'them'}"
    )
    evidence: _Evidence = {
        "pattern": "persistent",
        "late_share": late_share,
        "excess_ms": extra_ms,
        "others_ms": norm(budget[cause] for budget in job.budgets.values()),
    }
    return _finding(job, ranks, cause, cost_ms, message, fix, evidence)


def _balanced(job: Job, by: str, advice: str, edit: Edit, cost_ms: float) -> list[Proposal]:
    saved_ms = job.cost_ms(edit)
    if saved_ms < _WORTH_TRYING * cost_ms:
        return []
    return [Proposal("balance", by, advice, job.speedup_from(saved_ms))]


def _finding(
    job: Job,
    ranks: list[int],
    cause: Part,
    cost_ms: float,
    message: str,
    fix: Remedy,
    evidence: _Evidence,
) -> Finding:
    finding = Finding(
        kind="straggler",
        severity="warning",
        ranks=ranks,
        cause=cause,
        cost_ms=cost_ms,
        predicted_speedup=fix.speedup,
        message=f"{message}: {of_a_step(job, cost_ms)}.",
        advice=fix.advice,
        evidence=evidence | fix.evidence,
    )
    return propose(job, finding, *fix.proposals)


def _is_a_habit(job: Job, parts: tuple[Part, ...]) -> bool:
    """Whether many steps wait long, and not just a few hiccups."""
    waits = []
    for row in job.rows:
        own = [sum(budget[part] for part in parts) for budget in row.budgets.values()]
        waits.append(max(own) - statistics.fmean(own))
    long = sum(job.share(ms) >= _WORTH_REPORTING_BY_TURNS for ms in waits)
    return long >= max(_HABIT_STEPS, _HABIT_SHARE * len(waits))


def _by_turns(job: Job, parts: tuple[Part, ...]) -> Finding | None:
    if len(job.rows) < _STEPS_TO_SEE_TURNS:
        return None
    cost_ms = job.cost_ms(evened(job, parts))
    shares = late_shares(job, parts)
    if job.share(cost_ms) < _WORTH_REPORTING_BY_TURNS or not _is_a_habit(job, parts):
        return None
    cause = most_uneven(job, parts)
    fix = Remedy(
        "If samples differ in size, such as sequence length, batch them so that each rank gets "
        "about the same work. If not, look for other load on the machines.",
        job.speedup_from(cost_ms),
    )
    ranks = [rank for rank, share in shares.items() if share]
    if cause == "data":
        fix = dataloader.remedy(job, ranks, cost_ms)
    elif cause in PER_SAMPLE and has_samples_to_move(job):
        fix.proposals = _balanced(job, "tokens", fix.advice, evened(job, PER_SAMPLE), cost_ms)
    message = f"The ranks take turns at being late {_DOING[cause]}, and wait for each other"
    evidence: _Evidence = {"pattern": "rotating", "late_share": max(shares.values())}
    return _finding(job, ranks, cause, cost_ms, message, fix, evidence)
