"""Plays the measured steps of all ranks again with a fix in place, to predict what it gains.

Ranks still wait for each other in every collective, so a second bottleneck caps the promise.
"""

from collections import deque
from collections.abc import Callable, Sequence

from .alignment import Meeting, Piece, Row

# A piece's new time, not counting any wait, or None if it no longer happens at all.
Edit = Callable[[Piece], float | None]


def unchanged(piece: Piece) -> float:
    return piece.own_ms


def without(*phases: str) -> Edit:
    return lambda piece: 0.0 if piece.phase in phases else piece.own_ms


def replay(rows: Sequence[Row], edit: Edit) -> float:
    """The mean step time."""
    pending = {
        rank: deque((piece, ms) for row in rows for piece in row.pieces[rank]
                    if (ms := edit(piece)) is not None)
        for rank in rows[0].pieces
    }  # fmt: skip
    clocks = dict.fromkeys(pending, 0.0)
    waiting: dict[Meeting, list[int]] = {}
    ready = deque(pending)

    def release(meeting: Meeting) -> None:
        ranks = waiting.pop(meeting)
        start = max(clocks[rank] for rank in ranks)
        for rank in ranks:
            clocks[rank] = start + pending[rank].popleft()[1]
        ready.extend(ranks)

    while ready or waiting:
        if not ready:
            # Collectives that overlap may end in another order on each rank.
            release(next(iter(waiting)))
        rank = ready.popleft()
        queue = pending[rank]
        while queue and queue[0][0].meeting is None:
            clocks[rank] += queue.popleft()[1]
        if queue and (meeting := queue[0][0].meeting):
            waiting.setdefault(meeting, []).append(rank)
            if len(waiting[meeting]) == len(meeting.pieces):
                release(meeting)
    return max(clocks.values()) / len(rows)
