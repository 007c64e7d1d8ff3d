"""`checkpoint_stall` and `gc_pause`: a rank stops now and then, and all wait for it."""

import re
import statistics
from collections.abc import Iterator

from ...probes.records import FULL_COLLECTION, SAVE_TO_PATH
from ...remedies.garbage import ALIGNED_EVERY
from ...reports.summary import Finding
from ...reports.units import format_ms
from ..alignment import Piece
from ..job import Job
from ..replay import without
from .proposals import Proposal, propose
from .wording import of_a_step, on

_WORTH_REPORTING = 0.05
# One pause in a short measurement says nothing about how often they come.
_SAVES_TO_SEE_A_RATE = 2
_COLLECTIONS_TO_SEE_A_RATE = 3
_LONG_COLLECTION_MS = 2.0
# A snapshot is a copy into fresh pages, which is slower than a copy as such.
_SNAPSHOT_BYTES_PER_MS = 2e6
# A background write that wins back less of the stall than this is no remedy.
_WORTH_TRYING = 0.25


def find(job: Job) -> Iterator[Finding]:
    for finding in (_checkpoints(job), _collections(job)):
        if finding:
            yield finding


def saves(job: Job) -> list[list[Piece]]:
    """For each timed step that saves, its checkpoint pieces. Saves often follow an evaluation."""
    by_step = (
        [piece for own in row.pieces.values() for piece in own if piece.phase == "checkpoint"]
        for row in job.all_rows
    )
    return [pieces for pieces in by_step if pieces]


def _checkpoints(job: Job) -> Finding | None:
    steps = saves(job)
    if len(steps) < _SAVES_TO_SEE_A_RATE:
        return None
    longest = {pieces[0].step: _longest_rank_ms(pieces) for pieces in steps}
    ordinary = {piece.step for piece in job.pieces("checkpoint")}
    apart_ms = sum(ms for step, ms in longest.items() if step not in ordinary) / len(job.all_rows)
    within_ms = job.cost_ms(without("checkpoint"))
    cost_ms = within_ms + apart_ms
    if job.share(cost_ms) < _WORTH_REPORTING:
        return None
    ranks = sorted({piece.rank for pieces in steps for piece in pieces})
    save_ms = statistics.fmean(longest.values())
    every = (max(longest) - min(longest)) / (len(longest) - 1)
    snapshot_ms = _saved_bytes(job, ranks) / _SNAPSHOT_BYTES_PER_MS
    # A save waits for the write before it, which has had the steps in between to finish.
    between_ms = every * (job.step_ms - within_ms)
    movable_ms = statistics.fmean(_longest_rank_ms(_to_paths(pieces)) for pieces in steps)
    won = max(min(movable_ms - snapshot_ms, between_ms) / save_ms, 0)

    def speedup(share: float) -> float:
        """If that share of each save is won back."""
        left_ms = job.step_ms / job.speedup_from(share * within_ms) + (1 - share) * apart_ms
        return (job.step_ms + apart_ms) / left_ms

    finding = Finding(
        kind="checkpoint_stall",
        severity="warning",
        ranks=ranks,
        cause="checkpoint",
        cost_ms=cost_ms,
        predicted_speedup=speedup(1.0),
        message=(
            f"Saving a checkpoint{on(job, ranks)} stops training for {format_ms(save_ms)} every "
            f"{every:.3g} steps: {of_a_step(job, cost_ms)}."
        ),
        advice="Save less often, or use torch.distributed.checkpoint.async_save.",
        evidence={"save_ms": save_ms, "saves": len(steps), "every_steps": every},
    )
    if won >= _WORTH_TRYING:
        advice = (
            "Write it in the background; `search --knobs async_checkpoint` tries that. Or save "
            "less often."
        )
        propose(job, finding, Proposal("async_checkpoint", True, advice, speedup(won)))
    return finding


def _saved_bytes(job: Job, ranks: list[int]) -> int:
    """A guess: the weights and the optimizer's state, which is twice their size under Adam."""
    memories = filter(None, (job.memory[rank] for rank in ranks))
    sizes = [(each.parameter_bytes or 0) + (each.optimizer_bytes or 0) for each in memories]
    return max(sizes, default=0) or 3 * sum(job.model.gradient_sizes_bytes if job.model else ())


def _to_paths(pieces: list[Piece]) -> list[Piece]:
    """The saves that `async_checkpoint` can move. Those of a trace have no label, and count."""
    return [piece for piece in pieces if piece.label in (SAVE_TO_PATH, "")]


def _longest_rank_ms(pieces: list[Piece]) -> float:
    totals: dict[int, float] = {}
    for piece in pieces:
        totals[piece.rank] = totals.get(piece.rank, 0.0) + piece.ms
    return max(totals.values(), default=0.0)


def _collections(job: Job) -> Finding | None:
    pauses = [piece for piece in job.pieces("gc") if piece.ms >= _LONG_COLLECTION_MS]
    if len({piece.step for piece in pauses}) < _COLLECTIONS_TO_SEE_A_RATE:
        return None
    cost_ms = job.cost_ms(without("gc"))
    if job.share(cost_ms) < _WORTH_REPORTING:
        return None
    ranks = sorted({piece.rank for piece in pauses})
    longest_ms = max(piece.ms for piece in pauses)
    full_ms = job.cost_ms(lambda piece: 0.0 if piece.label == FULL_COLLECTION else piece.own_ms)
    saved_ms = full_ms - longest_ms / ALIGNED_EVERY
    finding = Finding(
        kind="gc_pause",
        severity="warning",
        ranks=ranks,
        cause="gc",
        cost_ms=cost_ms,
        predicted_speedup=job.speedup_from(cost_ms),
        message=(
            f"Python's garbage collector stops training{on(job, ranks)} for up to "
            f"{format_ms(longest_ms)} at a time: {of_a_step(job, cost_ms)}."
        ),
        advice="Create fewer Python objects per step, or raise `gc.set_threshold`.",
        evidence={"pauses": len(pauses), "longest_ms": longest_ms},
    )
    line = job.lines.costliest("gc")
    if line and re.search(r"\bcollect\(", line.code):
        finding.message = (
            f"The script runs Python's garbage collector itself, at {line.where}: "
            f"{of_a_step(job, cost_ms)}."
        )
        finding.advice = (
            "Remove the call, or make it every few hundred steps. A tensor is freed as soon as "
            "nothing refers to it."
        )
    elif saved_ms >= cost_ms / 2:
        advice = "Make full collections rare, and run them at the same step on all ranks."
        propose(job, finding, Proposal("align_gc", True, advice, job.speedup_from(saved_ms)))
    return finding
