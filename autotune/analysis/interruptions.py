"""Sets apart the steps that also hold an evaluation pass or the start of an epoch."""

import statistics
from collections.abc import Sequence
from typing import Literal

from ..probes.records import MOST_STEPS, RankRecord
from ..reports.summary import Interruption
from .alignment import Row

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
        if len(hits) <= MOST_STEPS * len(ordinary):
            apart[kind] += hits
            ordinary = [row for row, ranks in marked if not ranks]
    step_ms = statistics.fmean(row.ms for row in ordinary)
    usual_ms = statistics.fmean(_loading_ms(row, records) for row in ordinary)
    extras: dict[Kind, list[tuple[float, list[int]]]] = {
        "evaluation": [],
        "epoch_restart": [(row.ms - step_ms, ranks) for row, ranks in apart["epoch_restart"]],
    }
    # Most scripts evaluate between epochs, so that one step holds both.
    restarts = sum(any(_restarts(row, r) for r in records) for row in rows)
    restarts_apart = restarts <= MOST_STEPS * len(rows)
    for row, ranks in apart["evaluation"]:
        restart_ms = 0.0
        if restarts_apart and (restarting := [r.rank for r in records if _restarts(row, r)]):
            restart_ms = _loading_ms(row, records) - usual_ms
            extras["epoch_restart"].append((restart_ms, restarting))
        extras["evaluation"].append((row.ms - step_ms - restart_ms, ranks))
    return ordinary, [
        Interruption(
            kind=kind,
            count=len(hits),
            mean_ms=max(0.0, statistics.fmean(ms for ms, _ in hits)),
            ranks=sorted({rank for _, ranks in hits for rank in ranks}),
            checkpoint_ms=sum(_saving_ms(row) for row, _ in apart[kind]) / len(hits),
        )
        for kind, hits in extras.items()
        if hits
    ]


def _loading_ms(row: Row, records: Sequence[RankRecord]) -> float:
    """The wait for training batches, on the rank that waits longest."""

    def own_ms(record: RankRecord) -> float:
        training = {str(index) for index, loader in enumerate(record.loaders) if loader.trains}
        fetches = (piece for piece in row.pieces[record.rank] if piece.phase == "data")
        return sum(piece.ms for piece in fetches if piece.label in training)

    return max(map(own_ms, records))


def _saving_ms(row: Row) -> float:
    by_rank = row.pieces.values()
    return max(sum(piece.ms for piece in own if piece.phase == "checkpoint") for own in by_rank)


def _infers(row: Row, record: RankRecord) -> bool:
    return any(piece.phase == "inference" for piece in row.pieces[record.rank])


def _evaluates_a_loader(row: Row, record: RankRecord) -> bool:
    idle = {str(index) for index, loader in enumerate(record.loaders) if not loader.trains}
    fetches = (piece.label for piece in row.pieces[record.rank] if piece.phase == "data")
    return any(label in idle for label in fetches) and _infers(row, record)


def _restarts(row: Row, record: RankRecord) -> bool:
    restarts = row.steps[record.rank].restarts
    return any(index < len(record.loaders) and record.loaders[index].trains for index in restarts)
