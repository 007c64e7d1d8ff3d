"""Sets of moments in time, as sorted disjoint intervals."""

from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


class Intervals(Struct, frozen=True):
    start: Array
    end: Array

    @classmethod
    def union(cls, start: ArrayLike, end: ArrayLike) -> Self:
        starts, ends = np.asarray(start, dtype=float), np.asarray(end, dtype=float)
        filled = ends > starts
        starts, ends = starts[filled], ends[filled]
        if not len(starts):
            return cls(starts, ends)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        apart = starts[1:] > reach[:-1]
        return cls(starts[np.append(True, apart)], reach[np.append(apart, True)])

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: Array) -> Self:
        return type(self)(self.start[which], self.end[which])

    def __or__(self, other: Self) -> Self:
        return self.union(np.append(self.start, other.start), np.append(self.end, other.end))

    def __invert__(self) -> Self:
        return self.union(np.append(-np.inf, self.end), np.append(self.start, np.inf))

    def __and__(self, other: Self) -> Self:
        return ~(~self | ~other)

    def __sub__(self, other: Self) -> Self:
        return ~(~self | other)

    @property
    def length(self) -> float:
        return float((self.end - self.start).sum())

    def index(self, times: Array) -> Array:
        """For each time, the interval that holds it, or -1."""
        found = np.searchsorted(self.start, times, side="right") - 1
        return np.where(times < np.append(self.end, -np.inf)[found], found, -1)

    def holds(self, times: Array) -> Array:
        return self.index(times) >= 0

    def before(self, times: Array) -> Array:
        """For each time, the length of the set up to it."""
        if not len(self):
            return np.zeros(len(times))
        found = np.maximum(np.searchsorted(self.start, times, side="right") - 1, 0)
        lengths = self.end - self.start
        earlier = np.cumsum(lengths) - lengths
        return np.asarray(earlier[found] + np.clip(times - self.start[found], 0, lengths[found]))

    def within(self, start: Array, end: Array) -> Array:
        return np.asarray(np.maximum(self.before(end) - self.before(start), 0))


def count_between(times: Array, start: Array, end: Array) -> Array:
    """How many of `times` lie in each of the ranges from `start` up to `end`."""
    ordered = np.sort(times)
    return np.asarray(np.searchsorted(ordered, end) - np.searchsorted(ordered, start))


def distinct(values: Array) -> Array:
    """As `np.unique`, whose first call spends 20 ms on imports."""
    ordered = np.sort(values)
    return ordered[np.diff(ordered, prepend=-np.inf) > 0]
