"""How much of a run goes to passes without gradients, which the budget hides or leaves out."""

import itertools
import statistics
from collections.abc import Sequence

from .alignment import Piece
from .job import Job

_WORTH_SAYING = 0.2
_TRAINING = ("forward", "backward", "optimizer")


def inference_remark(job: Job) -> str | None:
    """One step with an evaluation says nothing of how often that comes."""
    rows = [row for row in job.all_rows if any(map(_count_passes, row.pieces.values()))]
    spent_ms = sum(statistics.fmean(map(_inference_ms, row.pieces.values())) for row in rows)
    whole_ms = sum(row.ms for row in job.all_rows)
    if len(rows) < 2 or spent_ms <= _WORTH_SAYING * whole_ms:
        return None
    passes = statistics.median_high(max(map(_count_passes, row.pieces.values())) for row in rows)
    steps = len(job.all_rows)
    when = "every step" if len(rows) == steps else f"each of {len(rows)} steps out of {steps}"
    return (
        "Passes without gradients (generation, a frozen model or evaluation) take "
        f"{spent_ms / whole_ms:.0%} of the time: {passes} in {when}."
    )


def _count_passes(pieces: Sequence[Piece]) -> int:
    """A collection or a collective cuts a pass in two."""
    phases = (piece.phase for piece in pieces if piece.phase not in ("gc", "comm"))
    return sum(phase == "inference" for phase, _ in itertools.groupby(phases))


def _inference_ms(pieces: Sequence[Piece]) -> float:
    """With what lies between two such passes, as the sampling of a token does."""
    total = 0.0
    for _, grouped in itertools.groupby(pieces, lambda piece: piece.phase in _TRAINING):
        stretch = list(grouped)
        if found := [at for at, piece in enumerate(stretch) if piece.phase == "inference"]:
            total += sum(piece.ms for piece in stretch[found[0] : found[-1] + 1])
    return total
