"""The time that a search has."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

# To end the last launch and write the result.
_WRAP_UP_S, _WRAP_UP_SHARE = 2.0, 0.1
# In first estimates: up to where runners-up and a narrower interval are worth their time, more
# trials and pairs, and more rounds for a gain that is in doubt.
_EARLY, _ON_TIME, _LATE = 0.85, 1.05, 1.25
# Up to where even an unlikely gain is worth ruling out.
_VERY_EARLY = 0.8
# Of the time that is left, for one run's reading of a stream. Other runs are still to come.
_READING_SHARE = 0.2


class OutOfTime(Exception):
    """`--timeout`, or the time reserved before it, has been reached. No launch is left running."""


@dataclass
class Budget:
    timeout_s: float | None = None
    began: float = field(default_factory=lambda: time.monotonic())
    # Whether something has been left out for lack of time.
    ran_out: bool = False
    # The first estimate of the whole search, once there is a baseline.
    estimate_s: float | None = None
    # What the running trial must leave, and how long each of its blocks may take regardless.
    reserved_s: float = 0.0
    _patience_s: float = 0.0

    def spent_s(self) -> float:
        return time.monotonic() - self.began

    def left_s(self) -> float:
        if self.timeout_s is None:
            return math.inf
        return self.timeout_s - min(_WRAP_UP_S, _WRAP_UP_SHARE * self.timeout_s) - self.spent_s()

    @contextlib.contextmanager
    def reserving(self, seconds: float, patience_s: float) -> Iterator[None]:
        self.reserved_s, self._patience_s = seconds, patience_s
        try:
            yield
        finally:
            self.reserved_s = 0.0

    def block_limit_s(self, startup_s: float = 0.0) -> float:
        """How long a block may run, with the start-up that comes before it."""
        left_s = self.left_s()
        return min(left_s, max(left_s - self.reserved_s, self._patience_s + startup_s))

    def reading_s(self, wanted_s: float) -> float:
        """How long a stream's epoch may be read."""
        return min(wanted_s, max(_READING_SHARE * self.left_s(), 0))

    def spare_s(self, needed_s: float) -> float:
        """What the first estimate leaves for repeats, beside the work that is still needed."""
        if self.estimate_s is None:
            return math.inf
        return _ON_TIME * self.estimate_s - self.spent_s() - needed_s

    def is_early(self, needed_s: float = 0.0) -> bool:
        return self.spent_s() + needed_s < _EARLY * (self.estimate_s or 0)

    def is_very_early(self) -> bool:
        return self.spent_s() < _VERY_EARLY * (self.estimate_s or 0)

    def is_late(self, needed_s: float) -> bool:
        return self.spent_s() + needed_s > _LATE * (self.estimate_s or math.inf)

    def allows(self, seconds: float) -> bool:
        self.ran_out |= self.left_s() <= seconds
        return self.left_s() > seconds

    def require(self, seconds: float = 0.0) -> None:
        if not self.allows(seconds):
            raise OutOfTime
