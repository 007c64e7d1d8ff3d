"""Which ranks are late, in which part of the step, and whether always or by turns."""

import statistics
from collections.abc import Callable, Collection, Iterable, Mapping

from ..probes.records import LoaderRecord
from ..remedies.batch_splits import MOST_GROWTH, apportion
from ..reports.summary import Imbalance, Part
from .alignment import Piece
from .job import Job
from .replay import Edit

# The parts in which a rank works by itself.
OWN: tuple[Part, ...] = ("data", "forward", "backward", "optimizer", "checkpoint", "gc", "other")
# Those that grow with the batch.
PER_SAMPLE: tuple[Part, ...] = ("forward", "backward")

_NOTICEABLE = 0.05
_MOSTLY, _RARELY = 0.7, 0.1

# Picks, from all ranks' times, that of a rank which is not slow.
Norm = Callable[[Iterable[float]], float]


def imbalance_of(job: Job) -> Imbalance | None:
    if len(job.ranks) < 2:
        return None
    cost_ms = statistics.fmean(budget["comm_wait"] for budget in job.budgets.values())
    shares = late_shares(job, OWN, min if most_are_late(job, OWN) else statistics.median_low)
    imbalance = Imbalance(cost_ms=cost_ms, late_share=list(shares.values()), pattern="none")
    if job.share(cost_ms) >= _NOTICEABLE:
        late_steps = sum(shares.values()) or 1.0
        persistent = max(shares.values()) >= _MOSTLY * min(late_steps, 1.0)
        imbalance.pattern = "persistent" if persistent else "rotating"
        imbalance.cause = most_uneven(job, OWN)
    return imbalance


def most_are_late(job: Job, parts: Collection[Part]) -> bool:
    """Whether the same few ranks keep waiting for all others. The median rank is then no norm."""
    shares = late_shares(job, parts, min).values()
    late = sum(share >= _MOSTLY for share in shares)
    early = sum(share <= _RARELY for share in shares)
    return late > early > 0 and late + early == len(shares)


def late_shares(
    job: Job, parts: Collection[Part], norm: Norm = statistics.median_low
) -> dict[int, float]:
    """For each rank, the share of the steps in which it was noticeably behind the others."""
    late = dict.fromkeys(job.ranks, 0)
    for row in job.rows:
        own = {rank: sum(row.budgets[rank][part] for part in parts) for rank in job.ranks}
        typical, latest = norm(own.values()), max(own.values())
        margin = max(_NOTICEABLE * job.step_ms, (latest - typical) / 2)
        for rank, ms in own.items():
            late[rank] += ms - typical >= margin
    return {rank: count / len(job.rows) for rank, count in late.items()}


def most_uneven(job: Job, parts: Collection[Part]) -> Part:
    def spread(part: Part) -> float:
        columns = ([budget[part] for budget in row.budgets.values()] for row in job.rows)
        return sum(max(column) - statistics.fmean(column) for column in columns)

    return max(parts, key=spread)


def excess_ms(
    job: Job, parts: Collection[Part], norm: Norm = statistics.median_low
) -> dict[int, dict[Part, float]]:
    """How much longer each rank takes over each part than a rank that is not slow at it."""
    typical = {part: norm(each[part] for each in job.budgets.values()) for part in parts}
    return {
        rank: {part: budget[part] - typical[part] for part in parts}
        for rank, budget in job.budgets.items()
    }


def levelled(job: Job, excess: Mapping[int, Mapping[Part, float]]) -> Edit:
    """Take each of these excesses away."""

    def edit(piece: Piece) -> float:
        extra = excess[piece.rank].get(piece.part, 0.0) if piece.rank in excess else 0.0
        if extra <= 0:
            return piece.own_ms
        return piece.own_ms * (1 - extra / job.budgets[piece.rank][piece.part])

    return edit


def evened(job: Job, parts: Collection[Part]) -> Edit:
    """In each step, all ranks take their mean time over these parts."""
    budgets = {next(iter(row.pieces.values()))[0].step: row.budgets for row in job.rows}
    means = {
        (step, part): statistics.fmean(budget[part] for budget in by_rank.values())
        for step, by_rank in budgets.items()
        for part in parts
    }

    def edit(piece: Piece) -> float:
        own = budgets[piece.step][piece.rank][piece.part]
        if piece.part not in parts or not own:
            return piece.own_ms
        return piece.own_ms * means[piece.step, piece.part] / own

    return edit


def has_samples_to_move(job: Job) -> bool:
    """Whether balancing could gain anything. The knob says whether it is safe."""
    return any(each.trains and _batch_size(job, each) > 1 for each in job.records[0].loaders)


def _batch_size(job: Job, loader: LoaderRecord) -> int:
    """A loader with a batch sampler may not know it."""
    samples = job.rows[0].steps[job.ranks[0]].samples or 0
    return loader.batch_size or samples // job.micro_batches or 1


def by_speed(job: Job) -> Edit:
    """Each rank has the share of the global batch that suits its pace."""
    loader = next(each for each in job.records[0].loaders if each.trains)
    parts = PER_SAMPLE if loader.num_workers else ("data", *PER_SAMPLE)
    batch = _batch_size(job, loader)
    paces = [sum(job.budgets[rank][part] for part in parts) for rank in job.ranks]
    sizes = apportion(paces, batch, [MOST_GROWTH * batch] * len(paces))
    factors = {rank: size / batch for rank, size in zip(job.ranks, sizes, strict=True)}
    return lambda piece: piece.own_ms * (factors[piece.rank] if piece.part in parts else 1)
