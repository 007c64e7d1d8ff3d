"""The time that a search has."""

import math
import time
from dataclasses import dataclass, field

# To end the last launch and write the result.
_WRAP_UP_S, _WRAP_UP_SHARE = 2.0, 0.1
# In first estimates: up to where runners-up and a narrower interval are worth their time, more
# trials and pairs, and more rounds for a gain that is in doubt.
_EARLY, _ON_TIME, _LATE = 0.85, 1.05, 1.25


class OutOfTime(Exception):
    """`--timeout` has been reached. No launch is left running."""


@dataclass
class Budget:
    timeout_s: float | None = None
    began: float = field(default_factory=lambda: time.monotonic())
    # Whether something has been left out for lack of time.
    ran_out: bool = False
    # The first estimate of the whole search, once there is a baseline.
    estimate_s: float | None = None

    def spent_s(self) -> float:
        return time.monotonic() - self.began

    def left_s(self) -> float:
        if self.timeout_s is None:
            return math.inf
        return self.timeout_s - min(_WRAP_UP_S, _WRAP_UP_SHARE * self.timeout_s) - self.spent_s()

    def spare_s(self, needed_s: float) -> float:
        """What the first estimate leaves for repeats, beside the work that is still needed."""
        if self.estimate_s is None:
            return math.inf
        return _ON_TIME * self.estimate_s - self.spent_s() - needed_s

    def is_early(self, needed_s: float = 0.0) -> bool:
        return self.spent_s() + needed_s < _EARLY * (self.estimate_s or 0)

    def is_late(self, needed_s: float) -> bool:
        return self.spent_s() + needed_s > _LATE * (self.estimate_s or math.inf)

    def allows(self, seconds: float) -> bool:
        self.ran_out |= self.left_s() <= seconds
        return self.left_s() > seconds

    def require(self, seconds: float = 0.0) -> None:
        if not self.allows(seconds):
            raise OutOfTime
