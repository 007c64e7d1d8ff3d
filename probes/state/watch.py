"""Compares a dataset again and again, as often as a hundredth of the time allows."""

import time
from operator import is_not
from weakref import WeakSet

from .snapshot import Snapshot, Uncomparable, take

SHARE_OF_TIME = 0.01
# A comparison this cheap is made at every chance, until a process has spent the allowance on such.
_CHEAP_S, _ALLOWANCE_S = 0.002, 1.0

# While it has a member, as under `verify`, there is a comparison for each batch, at any cost.
THOROUGH: WeakSet[object] = WeakSet()
_cheap_spent_s = 0.0


class Watch:
    """Raises `Uncomparable` as it is made. Later, what cannot be compared counts as changed."""

    def __init__(self, roots: object, portable: bool = False) -> None:
        self._roots, self._portable = roots, portable
        self.snapshot: Snapshot = take(roots, portable)
        # The chances that were let pass since the last comparison, and before it.
        self.unchecked = self.late = 0
        # Whether `snapshot` is out of date, because a later one could not be taken.
        self.lost = False
        self._cost_s = self.snapshot.cpu_s
        self._compared_at = time.monotonic()
        self._glances = True

    def changed(self, surely: bool = False, handles: bool = True, in_batch: bool = False) -> bool:
        """Since the last comparison. False too if it is not yet time for one, unless `surely`."""
        touched = self._was_assigned_to()
        if not (surely or touched or (THOROUGH and not in_batch) or self._is_due()):
            self.unchecked += 1
            return False
        before, self.late, self.unchecked = self.snapshot, self.unchecked, 0
        try:
            self.snapshot = take(self._roots, self._portable)
        except Uncomparable:
            self.lost = True
            return True
        finally:
            self._compared_at = time.monotonic()
        self._cost_s = min(self.snapshot.cpu_s, before.cpu_s)
        if self.snapshot.content != before.content:
            # An assignment is noticed at the first chance after it.
            self.late *= not touched
            return True
        # A script that assigns the same value in each step must not have it compared each time.
        self._glances &= not touched
        return handles and not self.snapshot.has_handles_of(before)

    def _was_assigned_to(self) -> bool:
        return self._glances and any(
            len(now) != len(then) or any(map(is_not, now.values(), then.values()))
            for now, then in self.snapshot.attributes
        )

    def _is_due(self) -> bool:
        global _cheap_spent_s
        if self._cost_s <= SHARE_OF_TIME * (time.monotonic() - self._compared_at):
            return True
        if self._cost_s > _CHEAP_S or _cheap_spent_s > _ALLOWANCE_S:
            return False
        _cheap_spent_s += self._cost_s
        return True
