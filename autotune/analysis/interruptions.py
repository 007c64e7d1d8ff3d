"""Sets apart the steps that also hold an evaluation pass or the start of an epoch."""

import statistics
from collections.abc import Sequence
from typing import Literal

from ..probes.records import RankRecord
from ..reports.summary import Interruption
from .alignment import Row

# What happens in more of the steps than this is part of a step: a teacher model, a tiny epoch.
_MOST = 0.6

Kind = Literal["evaluation", "epoch_restart"]


def set_apart(
    rows: Sequence[Row], records: Sequence[RankRecord]
) -> tuple[list[Row], list[Interruption]]:
    """Return the ordinary steps, and what the others held."""
    ordinary = list(rows)
    apart: dict[Kind, list[tuple[Row, list[int]]]] = {"evaluation": [], "epoch_restart": []}
    tests = (_evaluates_a_loader, _infers, _restarts)
    kinds: tuple[Kind, ...] = ("evaluation", "evaluation", "epoch_restart")
    for kind, test in zip(kinds, tests, strict=True):
        marked = [(row, [r.rank for r in records if test(row, r)]) for row in ordinary]
        hits = [(row, ranks) for row, ranks in marked if ranks]
        if len(hits) <= _MOST * len(ordinary):
            apart[kind] += hits
            ordinary = [row for row, ranks in marked if not ranks]
    step_ms = statistics.fmean(row.ms for row in ordinary)
    return ordinary, [
        Interruption(
            kind=kind,
            count=len(hits),
            mean_ms=max(0.0, statistics.fmean(row.ms for row, _ in hits) - step_ms),
            ranks=sorted({rank for _, ranks in hits for rank in ranks}),
        )
        for kind, hits in apart.items()
        if hits
    ]


def _infers(row: Row, record: RankRecord) -> bool:
    return any(piece.phase == "inference" for piece in row.pieces[record.rank])


def _evaluates_a_loader(row: Row, record: RankRecord) -> bool:
    idle = {str(index) for index, loader in enumerate(record.loaders) if not loader.trains}
    fetches = (piece.label for piece in row.pieces[record.rank] if piece.phase == "data")
    return any(label in idle for label in fetches) and _infers(row, record)


def _restarts(row: Row, record: RankRecord) -> bool:
    restarts = row.steps[record.rank].restarts
    return any(index < len(record.loaders) and record.loaders[index].trains for index in restarts)
