"""What some pairs of blocks say of a speed-up, given how far blocks differ by chance."""

import math
import statistics
from dataclasses import dataclass

from .space import MIN_GAIN

# A ratio beyond this needs no second pair, unless the noise is as large.
CLEAR_GAIN = 1.25
# The log odds that end a comparison: for what we expect, and against it.
_TO_BEAR_OUT, _TO_OVERTURN = 1.2, 2.0
# Log odds of 20 to 1.
TO_BE_SURE = 3.0
# An open comparison always gets the first number of pairs, and none gets more than the second.
USUAL_PAIRS, _MOST_PAIRS = 4, 36
# A ratio counts for at most this many standard deviations of a block from the median ratio.
_STRAY_RATIO = 2.0


@dataclass(frozen=True)
class Speedups:
    ratios: list[float]
    # The standard deviation of one block, in logs.
    noise: float
    # Halfway between no gain and one that must not be missed.
    margin: float = MIN_GAIN
    # Whether only the parts of the step that the change acts on were compared.
    by_parts: bool = False

    @property
    def typical(self) -> float:
        """Their geometric mean, with stray ones drawn in towards the median. 1 without any."""
        logs = list(map(math.log, self.ratios or [1.0]))
        middle, most = statistics.median(logs), _STRAY_RATIO * self.noise
        return math.exp(statistics.fmean(min(max(x, middle - most), middle + most) for x in logs))

    @property
    def log_odds(self) -> float:
        """For a gain of twice the margin, against none."""
        lead = len(self.ratios) * math.log(self.typical / self.margin)
        return lead * math.log(self.margin) / self.noise**2

    @property
    def error(self) -> float:
        """The standard error of `typical`, in logs."""
        return self.noise * math.sqrt(2 / len(self.ratios))

    @property
    def is_clear(self) -> bool:
        return self.typical >= CLEAR_GAIN and not self.is_open(gains=False)

    def is_open(self, gains: bool) -> bool:
        """Wald's sequential test. We expect `gains`."""
        return -_TO_OVERTURN < self.log_odds * (1 if gains else -1) < _TO_BEAR_OUT

    def doubt(self, thorough: bool) -> float:
        """How far the log odds are from being sure. 0 if more pairs are not called for.

        Unless it is `thorough`, they are only while an open comparison lacks its usual pairs.
        """
        pairs = len(self.ratios)
        wanted = pairs < _MOST_PAIRS if thorough else pairs < USUAL_PAIRS and self.is_open(False)
        return max(TO_BE_SURE - abs(self.log_odds), 0) if pairs and wanted else 0


def pairs_for_a_tie(noise: float, margin: float) -> float:
    """How many it takes to show that a change makes no difference."""
    return _TO_BEAR_OUT * (noise / math.log(margin)) ** 2
