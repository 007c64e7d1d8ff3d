"""Lines up the ranks' steps, and tells transfer from waiting in their collectives."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..probes.records import Phase, RankRecord, Step
from ..reports.summary import PARTS, Part

# Their two sides do not end together, so the shorter one says nothing about the other.
_POINT_TO_POINT = ("send", "recv")


def part_of(phase: Phase) -> Part:
    if phase == "comm":
        return "comm_transfer"
    return "forward" if phase == "inference" else phase


@dataclass(slots=True, eq=False)
class Meeting:
    """One collective, in which its ranks wait for each other."""

    pieces: list["Piece"] = field(default_factory=list)
    # That of the last rank to arrive, which did not wait. This needs no common clock.
    transfer_ms: float = 0.0


@dataclass(slots=True, eq=False)
class Piece:
    """A span in its place among all ranks' spans."""

    rank: int
    step: int
    phase: Phase
    label: str
    ms: float
    meeting: Meeting | None = None
    # False if this rank runs the same collective again later in the step.
    last: bool = True

    @property
    def part(self) -> Part:
        return part_of(self.phase)

    @property
    def own_ms(self) -> float:
        """Without the wait for other ranks."""
        return self.meeting.transfer_ms if self.meeting else self.ms


@dataclass
class Row:
    """One step on every rank. The mappings are keyed by rank."""

    steps: dict[int, Step]
    pieces: dict[int, list[Piece]]
    budgets: dict[int, dict[Part, float]]

    @property
    def ms(self) -> float:
        return statistics.fmean(sum(budget.values()) for budget in self.budgets.values())


def align(records: Sequence[RankRecord]) -> list[Row]:
    """The steps that all ranks have timed."""
    first = max(record.warmup_steps for record in records)
    own_steps = [record.steps[first - record.warmup_steps :] for record in records]
    return [
        _row(index, records, steps) for index, steps in enumerate(zip(*own_steps, strict=False))
    ]


def _row(index: int, records: Sequence[RankRecord], steps: Sequence[Step]) -> Row:
    pieces: dict[int, list[Piece]] = {}
    meetings: defaultdict[tuple[object, ...], Meeting] = defaultdict(Meeting)
    members: dict[tuple[object, ...], list[int]] = {}
    for record, step in zip(records, steps, strict=True):
        own = pieces[record.rank] = []
        seen: Counter[tuple[str, str]] = Counter()
        latest: dict[tuple[str, str], Piece] = {}
        for span in step.spans:
            own.append(piece := Piece(record.rank, index, span.phase, span.label, span.ms))
            if span.phase != "comm":
                continue
            name = (span.group, span.label)
            if name in latest:
                latest[name].last = False
            latest[name] = piece
            seen[name] += 1
            if (group := record.groups.get(span.group)) and span.label not in _POINT_TO_POINT:
                # Sibling groups may share a name, but never their first member.
                key: tuple[object, ...] = (*name, group[0], seen[name])
                meetings[key].pieces.append(piece)
                members[key] = group
    for key, meeting in meetings.items():
        expected = sum(rank in pieces for rank in members[key])
        if len(meeting.pieces) == expected and (expected > 1 or len(members[key]) == 1):
            meeting.transfer_ms = min(piece.ms for piece in meeting.pieces)
            for piece in meeting.pieces:
                piece.meeting = meeting
    by_rank = {record.rank: step for record, step in zip(records, steps, strict=True)}
    return Row(by_rank, pieces, {rank: _budget(own) for rank, own in pieces.items()})


def _budget(pieces: Sequence[Piece]) -> dict[Part, float]:
    budget = dict.fromkeys(PARTS, 0.0)
    for piece in pieces:
        budget[piece.part] += piece.own_ms
        budget["comm_wait"] += piece.ms - piece.own_ms
    return budget
