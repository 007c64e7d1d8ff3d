"""Who gets which samples of a global batch. Every rank works this out alike. Needs no torch."""

import heapq
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# For each rank, the places of its samples in the global batch. Place `p` is rank `p % ranks`'s own.
Split = list[list[int]]

# A rank's batch is at most this many times the plain one.
MOST_GROWTH = 2

# A new split must have been better, by this share and this time, in each of the last steps.
_STEPS = 4
_TO_START, _TO_ADJUST, _LEAST_MS = 0.10, 0.03, 0.5
_STEPS_TO_FIT, _FEWEST_TO_FIT, _FITS_BETTER = 9, 3, 0.02


def fewest_rows(batch: int) -> int:
    """Not 1 where that can be avoided, since `squeeze()` then drops the batch's dimension."""
    return 2 if batch > 2 else 1


def apportion(paces: Sequence[float], batch: int, limits: Sequence[int]) -> list[int]:
    """The batch sizes with which the last rank ends soonest, given each one's time per sample."""
    sizes = [fewest_rows(batch)] * len(paces)
    ends = [((sizes[rank] + 1) * pace, rank) for rank, pace in enumerate(paces)]
    heapq.heapify(ends)
    left = batch * len(paces) - sum(sizes)
    while left:
        _, rank = heapq.heappop(ends)
        if sizes[rank] < max(limits[rank], batch):
            sizes[rank] += 1
            left -= 1
            heapq.heappush(ends, ((sizes[rank] + 1) * paces[rank], rank))
    return sizes


def plain(total: int, ranks: int) -> Split:
    return [list(range(rank, total, ranks)) for rank in range(ranks)]


def resized(sizes: Sequence[int]) -> Split:
    """Each rank keeps as many of its own samples as it can."""
    own = plain(sum(sizes), len(sizes))
    spare = [place for places, size in zip(own, sizes, strict=True) for place in places[size:]]
    return [
        places[:size] + [spare.pop() for _ in range(size - len(places))]
        for places, size in zip(own, sizes, strict=True)
    ]


class BySpeed:
    """Gives slow ranks fewer samples, and does not chase noise."""

    def __init__(self, batch: int, ranks: int) -> None:
        self._batch = batch
        self._even = self.sizes = [batch] * ranks
        self._paces: deque[list[float]] = deque(maxlen=_STEPS)

    def observe(self, ms: Sequence[float], sizes: Sequence[int], limits: Sequence[int]) -> None:
        """Take in how long each rank worked on a batch of these sizes."""
        self._paces.append([max(t, 1e-6) / size for t, size in zip(ms, sizes, strict=True)])
        too_large = any(size > most for size, most in zip(self.sizes, limits, strict=True))
        if len(self._paces) < _STEPS:
            return
        paces = [statistics.median(column) for column in zip(*self._paces, strict=True)]
        moved = self.sizes != self._even
        if not moved and max(paces) * (1 - _TO_START) < min(paces):
            return
        best = apportion(paces, self._batch, limits)
        if moved and _end(paces, self._even) * (1 - _TO_ADJUST) <= _end(paces, best):
            self.sizes = self._even
        elif too_large or self._always_gains(best, _TO_ADJUST if moved else _TO_START):
            self.sizes = best

    def _always_gains(self, sizes: list[int], share: float) -> bool:
        ends = ((_end(paces, self.sizes), _end(paces, sizes)) for paces in self._paces)
        return all(now - then >= max(share * now, _LEAST_MS) for now, then in ends)


def _end(paces: Sequence[float], sizes: Sequence[int]) -> float:
    return max(pace * size for pace, size in zip(paces, sizes, strict=True))


class Extent(NamedTuple):
    """A sample's length without any padding that it is stored with, and with it."""

    tokens: int
    width: int


def _tokens(samples: Sequence[Extent]) -> int:
    return sum(sample.tokens for sample in samples)


def _area(samples: Sequence[Extent]) -> int:
    return len(samples) * max(sample.width for sample in samples)


class ByTokens:
    """Evens out the real tokens or the padded batches, whichever the ranks' times follow."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.pays_for_padding = False
        # For each step: by how much padded sizes explained the times better than tokens did.
        self._leads: deque[float] = deque(maxlen=_STEPS_TO_FIT)
        # The largest padded batch that the plain run has had to hold so far.
        self._held = 0

    def observe(self, ms: Sequence[float], batches: Sequence[Sequence[Extent]]) -> None:
        self._leads.append(_misfit(ms, map(_tokens, batches)) - _misfit(ms, map(_area, batches)))
        lead = statistics.median(self._leads)
        if len(self._leads) >= _FEWEST_TO_FIT and abs(lead) > _FITS_BETTER:
            self.pays_for_padding = lead > 0

    def split(self, samples: Sequence[Extent], limits: Sequence[int]) -> Split:
        """`limits` are the rows that each rank has memory for, at the greatest width so far."""
        own, batch = plain(len(samples), self._ranks), len(samples) // self._ranks
        self._held = max(self._held, batch * max(sample.width for sample in samples))
        if self.pays_for_padding:
            cost, found = _area, _by_area(samples, self._ranks)
        else:
            room = [self._held * max(limit, batch) // batch for limit in limits]
            cost, found = _tokens, _by_tokens(samples, room)

        def end(split: Split) -> int:
            return max(cost([samples[place] for place in places]) for places in split)

        return found if end(found) < end(own) else own


def _misfit(ms: Sequence[float], work: Iterable[int]) -> float:
    """How far apart the ranks' times per unit of work are, as a share."""
    logs = [math.log(max(t, 1e-6) / max(units, 1)) for t, units in zip(ms, work, strict=True)]
    middle = statistics.fmean(logs)
    return statistics.fmean(abs(each - middle) for each in logs)


def _by_tokens(samples: Sequence[Extent], room: Sequence[int]) -> Split:
    """The longest sample first, to the rank with the least work whose padded batch still fits."""
    ranks = len(room)
    fewest = fewest_rows(len(samples) // ranks)
    split: Split = [[] for _ in room]
    widths, owed = [0] * ranks, fewest * ranks
    loads = [(0, rank) for rank in range(ranks)]
    order = sorted(range(len(samples)), key=lambda place: samples[place], reverse=True)
    for done, place in enumerate(order):
        sample, skipped = samples[place], []
        while True:
            load, rank = heapq.heappop(loads)
            rows, width = len(split[rank]), max(widths[rank], sample.width)
            if rows < fewest or (owed < len(order) - done and (rows + 1) * width <= room[rank]):
                break
            skipped.append((load, rank))
        owed -= rows < fewest
        split[rank].append(place)
        widths[rank] = width
        for entry in (*skipped, (load + sample.tokens, rank)):
            heapq.heappush(loads, entry)
    return split


def _by_area(samples: Sequence[Extent], ranks: int) -> Split:
    """Samples of like width go together: few long ones, or many short ones."""
    order = sorted(range(len(samples)), key=lambda place: samples[place].width, reverse=True)
    fewest = fewest_rows(len(samples) // ranks)

    def cut(area: int) -> Split:
        split, start = [], 0
        for later in reversed(range(ranks)):
            rows = max(area // max(samples[order[start]].width, 1), fewest)
            end = min(start + rows, len(order) - later * fewest)
            split.append(order[start:end])
            start = end
        return split

    low, high = 0, len(samples) // ranks * max(samples[order[0]].width, 1)
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if sum(map(len, cut(middle))) == len(order) else (middle + 1, high)
        )
    return cut(low)
